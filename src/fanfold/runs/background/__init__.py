"""Runs that outlive their caller: it starts a supervisor, which starts and restarts the coordinator.

Each process sends the next its request over a private socket, so that no task or option appears among a
process's arguments or in a file.
"""
