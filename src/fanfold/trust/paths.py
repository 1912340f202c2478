"""Paths outside the checkout that its tracked build files and symlinks name."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fanfold.core.role import LADDER
from fanfold.isolation.secret_paths import well_known
from fanfold.roles.provenance import is_repository
from fanfold.store.home import home
from fanfold.store.runtime_folder import runtime_root
from fanfold.trees.git import Git
from fanfold.trust.record import Request, shown
from fanfold.trust.user_baseline import Baseline, is_unconfined

_BUILD_FILE = re.compile(
    r"(?:GNU|BSD)?[Mm]akefile(?:\.\w+)?|\.?[Jj]ustfile|Taskfile\.ya?ml|CMakeLists\.txt|CMakePresets\.json"
    r"|meson\.build|SConstruct|(?:package|deno|composer|[tj]sconfig.*)\.jsonc?|pnpm-workspace\.yaml"
    r"|(?:pyproject|uv|pixi|Cargo)\.toml|setup\.(?:py|cfg)|tox\.ini|Pipfile|(?:requirements|constraints).*\.(?:txt|in)"
    r"|go\.(?:mod|work)|pom\.xml|build\.xml|Gemfile|mix\.exs|pubspec\.yaml|Package\.swift|build\.zig\.zon"
    r"|cabal\.project|stack\.yaml|WORKSPACE|MODULE\.bazel|.*\.(?:mk|mak|make|cmake|gradle|kts|sbt|[cf]sproj|props)"
)
_BUILD_FOLDERS = {"requirements": (".txt", ".in"), ".cargo": (".toml",)}
_MOST_BYTES = 2**20
_MOST_FOLLOWED = 200
"""How many build files outside the checkout are read for further paths."""
_COMMENT = re.compile(r"\s*(?:#|//|<!--.*-->\s*$)")
# After `cd build`, `../src` is no longer outside.
_AFTER_DESCENDING = re.compile(r"""\b(?:cd|pushd)\s+["']?[\w$].*""")
_FOLDER_VARIABLE = re.compile(r"\$(?:\{[^{}]*+\}|\([^()]*+\)|\w++)(?=/\.\./)")
# Elsewhere `~` and $HOME mostly say where to install, which a build does not read.
_HOME = re.compile(
    r"""(\binclude[\s(]+["']?|\b(?:file|link):|\bpath\s*=\s*["']|=>\s*|^-[er]\s+)(?:~|\$[({]?HOME[)}]?)(?=/)"""
)
_WORD = re.compile(r"[\w.@+~/-]+")
_QUOTED = re.compile(r"""(["'])(?:file:|link:)?(\.{0,2}/[^"']*+)\1""")
_SYSTEM = tuple(map(Path, ("/proc", "/sys", "/dev")))
_TEMP = Path(os.path.realpath("/tmp"))


def named_paths(baseline: Baseline) -> dict[Path, Path]:
    """Each path that exists outside the checkout, with the tracked file that leads to it."""
    root = baseline.project
    if not is_repository(root) or baseline.run.cluster:  # A node has files of its own.
        return {}
    found: dict[Path, Path] = {}
    queue, followed = list(_tracked(root)), set[Path]()
    for origin, folder, texts in queue:
        for path in _outside(texts, folder, root):
            if path in found:
                continue
            found[path] = origin
            for file in _build_files(path) if len(followed) < _MOST_FOLLOWED else ():
                followed.add(file)
                named = _paths_in(file)
                # Make takes an included file's paths from the folder of the file that includes it.
                starts = [file.parent, origin.parent] if file == path else [file.parent]
                queue += [(origin, start, named) for start in starts]
    inner = {path for path in found if not found.keys().isdisjoint(path.parents) and path == path.resolve()}
    return {path: origin for path, origin in found.items() if path not in inner}


def path_requests(paths: Mapping[Path, Path], baseline: Baseline) -> dict[Path, Request]:
    """For those of `paths` that are the user's private files, and that the run cannot read already."""
    if not paths:
        return {}
    own = [baseline.resolved(each) for each in (*baseline.run.allow_read, *baseline.run.allow_write)]
    user = baseline.resolved("~")
    private = [user, home(), runtime_root(), *well_known(user, os.getuid(), os.environ)]
    if baseline.run.isolation not in (None, *LADDER[: LADDER.index("container")]):
        private = [Path("/")]  # A guest sees nothing of this machine but what it is given.
    private = [Path(os.path.realpath(each)) for each in private]
    requests = {}
    for path, file in paths.items():
        real = Path(os.path.realpath(path))
        guarded = any(real.is_relative_to(each) or each.is_relative_to(real) for each in private)
        # Programs keep their sockets in /tmp, and a project reaches its neighbours by a relative path.
        absolute = file.is_symlink() and file.readlink().is_absolute()
        stray = real.is_relative_to(_TEMP) and (absolute or not _has_no_socket(real))
        if (guarded or stray) and not any(map(real.is_relative_to, own)):
            requests[path] = Request(
                str(file),
                "path",
                shown(str(real)),
                "lets agents and checks read there",
                implied_by=tuple(shown(str(above)) for above in real.parents),
                from_any_file=True,
                needed=not is_unconfined(baseline.run.isolation),
            )
    return requests


def _tracked(root: Path) -> Iterator[tuple[Path, Path, list[str]]]:
    """Each link and build file that names a path: the file, its folder, and those paths."""
    git = Git(root)
    # A repository that git refuses is reported by the preflight, in git's own words.
    for entry in git.fields("ls-files", "-z", "--stage", "--recurse-submodules", ok=(0, 128)):
        name = entry.partition("\t")[2]
        if entry.startswith("120000"):
            with suppress(OSError):
                yield root / name, (root / name).parent, [str((root / name).readlink())]
        if _is_build_file(name) and (named := _paths_in(root / name)):
            yield root / name, (root / name).parent, named


def _is_build_file(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return bool(_BUILD_FILE.fullmatch(name)) or name.endswith(
        _BUILD_FOLDERS.get(folder.rpartition("/")[2], ())
    )


def _build_files(path: Path) -> list[Path]:
    try:
        files = sorted(path.iterdir()) if path.is_dir() else [path]
    except OSError:
        return []
    return [file for file in files if _is_build_file(str(file))]


def _paths_in(file: Path) -> list[str]:
    """The file's relative paths that have `../`, and paths in the home folder."""
    try:
        if not file.is_file():
            return []
        with file.open("rb") as stream:
            text = os.fsdecode(stream.read(_MOST_BYTES))
    except OSError:
        return []
    own = os.path.expanduser("~/")  # noqa: PTH111 (Path's raises for a user without one)
    signs, words = ("../", own, "~/", "HOME"), list[str]()
    if not any(sign in text for sign in signs):
        return []
    for line in text.replace("\0", "").splitlines():
        if any(sign in line for sign in signs) and not _COMMENT.match(line):
            line = _AFTER_DESCENDING.sub("", _FOLDER_VARIABLE.sub(" .", line))
            line = _HOME.sub(lambda match: match[1] + own[:-1], line)
            words += [re.sub(r"^-[A-Za-z](?=[./])|^//(?=/)", "", word) for word in _WORD.findall(line)]
            words += [quoted for _, quoted in _QUOTED.findall(line)]
    kept = (word for word in words if (word.startswith(own) if word.startswith("/") else "../" in word))
    return list(dict.fromkeys(kept))


def _outside(texts: Iterable[str], folder: Path, root: Path) -> Iterator[Path]:
    inside = f"{root}/"
    for text in texts:
        joined = os.path.normpath(f"{folder}/{text}" if text[0] != "/" else "/" + text.lstrip("/"))
        if joined.startswith(inside):
            continue
        # A tsconfig may leave out the suffix of the file that it extends.
        for path in filter(os.path.exists, (Path(joined), Path(f"{joined}.json"))):
            real = Path(os.path.realpath(path))
            related = any(root.is_relative_to(each) or each.is_relative_to(root) for each in (path, real))
            if not (
                related or any(each.is_relative_to(system) for each in (path, real) for system in _SYSTEM)
            ):
                yield path
            break


def _has_no_socket(path: Path) -> bool:
    """An ordinary file, or a folder with no socket directly in it."""
    try:
        if not path.is_dir():
            return path.is_file()
        return not any(stat.S_ISSOCK(each.lstat().st_mode) for each in path.iterdir())
    except OSError:
        return False
