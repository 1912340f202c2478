"""A repository's files may narrow rights, never widen them, until the user has trusted what they ask for.

`keys`, `roles` and `paths` say what a file requests. `record` holds the user's answer, and decides.
All of it does blocking I/O.
"""
