"""The chat services that the gateway speaks to."""
