"""One reader for each format. Each is an entry point of the group `fanfold.backlogs`."""
