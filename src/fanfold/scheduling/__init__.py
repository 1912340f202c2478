"""When an agent may start: concurrency lanes, machine load, budgets and the limits on delegation."""
