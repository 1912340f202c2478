"""A Python function as a worker. The fork server imports this package, so it imports nothing."""
