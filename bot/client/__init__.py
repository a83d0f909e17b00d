"""The client of the REST API. It imports only the standard library, to keep the CLI quick to start."""
