"""`fanfold attach`: the live view of a run in another process, with keys to steer it."""
