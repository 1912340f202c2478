"""The isolation levels: running commands with limits and confinement. Nothing here knows about workers."""
