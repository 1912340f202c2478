"""The HTTP server of `fanfold serve`: the dashboard, its export as one file, and the gateway's API."""
