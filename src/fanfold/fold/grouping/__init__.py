"""Finds the edits that a change repeats, the ones that it does not, and the places that it missed."""
