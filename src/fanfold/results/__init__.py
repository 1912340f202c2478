"""Reading the single results of a check: its tests, and the findings of its linters."""
