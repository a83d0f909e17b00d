"""Git operations on a project's repository, and recovery from a killed git process."""
