"""A program that shows one folder at another as a Mac's disk would: it keeps case, and ignores it."""

import os
import sys
from pathlib import Path

import mfusepy


def passed_to(function):
    return lambda self, path, *arguments: function(self.find(path), *arguments) or 0


class Caseless(mfusepy.Operations):
    use_ns = True

    def __init__(self, store):
        self.store = store

    def find(self, path):
        found = self.store
        for name in filter(None, path.split("/")):
            beside = found.iterdir() if found.is_dir() else ()
            found = next((other for other in beside if other.name.lower() == name.lower()), found / name)
        return found

    mkdir, rmdir, unlink, chmod, readlink = map(
        passed_to, (os.mkdir, os.rmdir, os.unlink, os.chmod, os.readlink)
    )

    def getattr(self, path, fh=None):
        status = self.find(path).lstat()
        times = {f"st_{kind}time": getattr(status, f"st_{kind}time_ns") for kind in "amc"}
        return times | {f"st_{key}": getattr(status, f"st_{key}") for key in ("ino", "mode", "nlink", "size")}

    def readdir(self, path, fh):
        return [(each.name, self.getattr(f"{path}/{each.name}"), 0) for each in self.find(path).iterdir()]

    def rename(self, old, new):
        source, target = self.find(old), self.find(new)
        source.rename(target.with_name(Path(new).name) if source == target else target)
        return 0

    def symlink(self, path, target):
        self.find(path).symlink_to(target)
        return 0

    def utimens(self, path, times=None):
        os.utime(self.find(path), ns=times, follow_symlinks=False)
        return 0

    def truncate(self, path, length, fh=None):
        os.truncate(self.find(path), length)
        return 0

    def open(self, path, flags):
        return os.open(self.find(path), flags)

    def create(self, path, mode, fi=None):
        return os.open(self.find(path), os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        os.close(fh)
        return 0


if __name__ == "__main__":
    store, mount = sys.argv[1:]
    options = dict.fromkeys(("foreground", "nothreads", "use_ino"), True)
    options |= dict.fromkeys(("entry_timeout", "attr_timeout", "negative_timeout"), 0)
    mfusepy.FUSE(Caseless(Path(store)), mount, **options)
