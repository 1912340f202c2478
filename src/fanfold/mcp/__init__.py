"""`fanfold mcp`: an MCP server that lets another agent, the host, start and steer runs."""
