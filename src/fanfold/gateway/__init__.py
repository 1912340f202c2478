"""The gateway: a standing pool of agents behind chat, HTTP and a schedule."""
