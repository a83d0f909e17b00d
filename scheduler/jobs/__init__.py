"""Start, monitor and stop job processes. The shim imports this package, so this file stays empty."""
