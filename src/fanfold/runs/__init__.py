"""Whole runs: running one in the foreground or background, steering it, applying it and cleaning up."""
