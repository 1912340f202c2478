"""The native worker's tools, and the guard that checks every worker's tool calls against its role."""
