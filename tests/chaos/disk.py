"""A small file system that really fills up. It needs a mount namespace of one's own."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Disk:
    path: Path

    @contextmanager
    def mounted(self):
        self.path.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=16m,nr_inodes=2000", "soak", self.path], check=True
        )
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self, kind, spare):
        """Take all but `spare` of the free `blocks` or `inodes`."""
        ballast, room = self.path / "ballast", os.statvfs(self.path)
        with suppress(OSError):  # Others write meanwhile, and may take the last of it.
            ballast.mkdir()
            if kind == "blocks":
                (ballast / "blocks").write_bytes(bytes(max(room.f_bavail - spare, 0) * room.f_frsize))
            else:
                for number in range(room.f_favail - spare - 1):
                    os.mknod(f"{ballast}/{number}")

    def free(self):
        shutil.rmtree(self.path / "ballast", ignore_errors=True)
