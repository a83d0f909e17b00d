"""A reader for each format. None executes, fetches or evaluates anything in its input."""
