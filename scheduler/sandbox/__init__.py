"""Sandboxing with bubblewrap. `Sandbox.build_wrapper` returns the arguments to prepend to a command."""
