"""Members, their authentication, and their invitation and removal."""
