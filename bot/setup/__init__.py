"""Setup and diagnostics of a board on this machine: the implementation of `init` and `doctor`."""
