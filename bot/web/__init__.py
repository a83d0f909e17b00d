"""The web interface. It reads through operations and writes through chat commands, so it has no business logic."""
