"""Mounts copy-on-write overlays in namespaces of its own, and becomes bubblewrap, which binds them.

Usage: `python -I -S overlay.py [COUNT UPPER LOWER...]... -- PROGRAM [ARGUMENT]...`. COUNT is the number of
LOWER folders, topmost first. Each overlay is mounted on the folder that holds its UPPER.
This runs for every place: it imports little.
"""

# ruff: noqa: PTH102, PTH120, PTH123 (pathlib is slow to import)

import ctypes
import os
import sys

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def unshare() -> None:
    uid, gid = os.getuid(), os.getgid()
    checked(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "a user namespace")
    for name, text in {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def mount(upper: str, lower: list[str]) -> None:
    target = os.path.dirname(upper)
    os.mkdir(work := f"{target}/work")
    # By descriptor, since a comma or a colon in a path would end the option.
    opened = [f"/proc/self/fd/{os.open(path, os.O_PATH | os.O_DIRECTORY)}" for path in (upper, work, *lower)]
    # Without `volatile`, unmounting waits for everything on the disk to be written.
    options = f"userxattr,volatile,upperdir={opened[0]},workdir={opened[1]},lowerdir={':'.join(opened[2:])}"
    checked(libc.mount(b"overlay", os.fsencode(target), b"overlay", 0, options.encode()), lower[-1])


def main(words: list[str]) -> None:
    try:
        unshare()
        while words[0] != "--":
            end = 2 + int(words[0])
            mount(words[1], words[2:end])
            del words[:end]
        os.execv(words[1], words[1:])
    except OSError as error:
        sys.exit(f"overlay: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
