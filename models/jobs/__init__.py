"""The rules of jobs. `scheduler.jobs` executes them."""
