"""Plans: parsing from a file, validation against the repository, and storage."""
