"""Carrying an agent's link to other processes: its CLI over MCP, and `fanfold` typed in its shell."""
