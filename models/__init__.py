"""The store and all rules about state. This package makes no network requests and starts no processes."""
