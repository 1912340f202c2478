"""Running one attempt in a workspace, and running checks. Knows nothing of queues or other agents."""
