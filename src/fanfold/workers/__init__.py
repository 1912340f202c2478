"""Workers, which carry out an agent's task: the native loop, vendor CLIs, the shell and Python functions."""
