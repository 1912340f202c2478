"""The state folder: runs, their journals, outputs and mailboxes, and which project each belongs to."""
