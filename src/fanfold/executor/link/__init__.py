"""An agent's link to its run, served to other processes: its CLI over MCP, and `fanfold` in its shell."""
