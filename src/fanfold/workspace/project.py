"""What a run's trees borrow from the user's checkout, and what brings that up to date. It all blocks.

Every tree starts from the same things: the user's installs, and what the base built. What an agent or a
check adds to them is dropped, so that it decides no other verdict.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path

from fanfold.core.protocols import Guarantee
from fanfold.core.settings import Settings
from fanfold.trees import checkout, disk, mirror
from fanfold.trees.listing import Listing, list_tree
from fanfold.trees.mirror import Original
from fanfold.trees.repository import Repository
from fanfold.trees.working_files import FileTime
from fanfold.workspace import (
    build_folders,
    builds,
    cmake,
    layers,
    python,
    python_requirements,
    secret_files,
    setup_command,
    toolchains,
)
from fanfold.workspace.build_folders import BuildFolder, SourceTimes
from fanfold.workspace.builds import Build, Step
from fanfold.workspace.inventory import OTHER_INSTALLS, Inventory
from fanfold.workspace.node import NodePackages
from fanfold.workspace.other_checkouts import counterpart
from fanfold.workspace.python import Environment

_DEFINES_TARGETS = re.compile(
    r"(?:.*/)?(?:CMakeLists\.txt|meson(?:\.build|\.options|_options\.txt)|[^/]+\.cmake)"
)
_LARGEST_COPY = 2 * 10**9  # A larger build folder is built again in less time than it is copied.


@dataclass(frozen=True, slots=True)
class Mode:
    """What an isolation can do with a tree."""

    confined: bool = False
    mounts: bool = False
    """The tree is at the checkout's path."""
    overlays: bool = False
    guest: bool = False

    def under(self, guarantee: Guarantee) -> "Mode":
        """As much of this as an isolation can do."""
        mounts, guest = self.mounts and guarantee.mounts, guarantee.guest
        return Mode(guarantee.confines_writes, mounts, self.overlays and mounts and not guest, guest)


@dataclass(slots=True)
class Choices:
    """What trying the base has shown. A resume and `apply` go by it too."""

    overlays: bool = True
    installs: bool = True
    without: list[str] = field(default_factory=list)
    """Build folders, and the folders of packages, that are left out."""
    setup: str | None = None
    """Inferred from a lock file."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What one tree gets at one commit."""

    copies: Mapping[str, Original]
    overlays: Mapping[str, Sequence[Path]]
    """By path in the tree, the folders to show there."""
    times: FileTime | None
    setup: str | None
    steps: Sequence[Step]
    has_builds: bool
    """Whether the project has generated files that fanfold builds."""


class Project:
    """One for a run. `state` is the project's own folder, and `scratch` the run's."""

    def __init__(self, repo: Repository, settings: Settings, state: Path, scratch: Path) -> None:
        self.repo, self.root = repo, repo.root
        self._head = cache(repo.head)
        self.check, self.setup = check, setup = settings.check, settings.setup
        self.inventory = inventory = Inventory(repo, self._within(settings.allow_read))
        self.can_be_mounted = not Path.home().resolve().is_relative_to(self.root) and all(
            map(inventory.is_untracked, self._within(settings.allow_write))
        )
        """A mount would hide the home folder in the checkout, or the part that the user lets agents write."""
        remade = setup_command.makes(setup or "")
        self.installs = {path: kind for path, kind in inventory.installs.items() if kind not in remade}
        # fanfold's own environment is borrowed in any case, since its programs run in the sandbox.
        own = Path(toolchains.__file__)
        self.installs |= {
            p: kind for p, kind in inventory.installs.items() if own.is_relative_to(self.root / p)
        }
        venvs = [path for path, kind in self.installs.items() if kind == "python"]
        self.environments = [] if "python" in remade else python.environments(self.root, venvs, check or "")
        modules = [path for path in self.installs if Path(path).name == "node_modules"]
        self._node = NodePackages(
            self.root, modules, inventory.untracked, lambda words: repo.find_words(words, ":!*.md")
        )
        self._generated = python.generated_files(self.root, inventory.ignored) if self.environments else []
        self._builds_itself = bool(setup and not setup_command.only_installs(setup))
        found = inventory.build_folders if check and not self._builds_itself else []
        self.users_builds = build_folders.in_use(found, self.root, check or "")
        self._base_builds: dict[BuildFolder, Path] = {}
        """Those that the base's check made, each with the root that it saw."""
        self._base_layer = scratch / "base"
        self._base_output: dict[str, Original] | None = None
        self._base: str | None = None
        self._times = SourceTimes(self.root)
        self._newest = time.time_ns()
        self._originals = cache(self._find_originals)
        self._dirty = cache(lambda: checkout.dirty_files(repo))
        self._cmake_defaults = cache(lambda folder: cmake.defaults(folder, self._cmake_files()))
        self._public = secret_files.public_layers(self.root, venvs, scratch / "public")
        self._choices_file = (
            state / f"choices-{hashlib.sha256(ascii((check, setup)).encode()).hexdigest()[:16]}"
        )
        self.choices = (
            Choices(**json.loads(self._choices_file.read_text()))
            if self._choices_file.exists()
            else Choices()
        )

    @property
    def tools(self) -> list[Path]:
        """What the installs lead to, which may be outside the checkout."""
        linked = [(self.root / path).resolve() for path in self.installs]
        prefixes = [path for each in self.environments for path in toolchains.python_environment(each.prefix)]
        return [*linked, *prefixes]

    @property
    def linked_sources(self) -> list[Path]:
        """Other projects that the user has installed from their folders."""
        editable = [path for each in self.environments for path in each.import_paths]
        return [path for path in (*editable, *self._node.outside) if not path.is_relative_to(self.root)]

    @property
    def linked_elsewhere(self) -> list[Path]:
        """The project's packages that its installs take from another checkout, and not from the tree."""
        stuck = [path for each in self.environments[:1] for path in each.stuck_elsewhere]
        return stuck + [path for path in self._node.outside if counterpart(path, self.root)]

    @property
    def generated(self) -> list[str]:
        """The files that the user's builds have left in installed or linked packages."""
        outputs = (path for build in self._node.builds for path in build.outputs)
        return [*self._generated, *outputs, *self._node.unbuildable]

    @property
    def unbuildable(self) -> list[str]:
        """Those of them that no known build makes, and that a check therefore lacks."""
        if self._builds_itself:
            return []
        built = {path for build in self._builds(self.root, Mode()) for path in build.outputs}
        return [*(path for path in self._generated if path not in built), *self._node.unbuildable]

    def optional_build(self, command: str) -> str | None:
        """The folder of the build that `command` runs, if a check that needs its output would fail without
        it, rather than skip its tests."""
        steps = [build.step for build in self._node.builds if build.step.folder not in self.choices.without]
        return max((step.folder for step in steps if step.is_run_by(command)), key=len, default=None)

    def save_choices(self) -> None:
        if self.choices == Choices():
            self._choices_file.unlink(missing_ok=True)
        else:
            disk.save(self._choices_file, asdict(self.choices))

    def fingerprint(self) -> list[object]:
        """It changes when the user installs something."""
        folders = [self.root / path for path in self.installs]
        folders += [site for each in self.environments for site in each.prefix.glob("lib/python*/*-packages")]
        return [(str(folder), folder.stat().st_mtime_ns) for folder in folders if folder.exists()]

    def plan(self, commit: str, tree: Path, mode: Mode, *, for_check: bool) -> Plan:
        listing = list_tree(self.repo, self.repo.tree_of(commit))
        seen, moved = (self.root, None) if mode.mounts else (tree, (str(self.root), str(tree)))
        copies: dict[str, Original] = {}
        overlays: dict[str, Sequence[Path]] = {}

        def borrow(path: str, *sources: Path) -> None:
            above = [self._public[path]] if path in self._public else []
            if mode.overlays and self.choices.overlays and not sources[-1].is_symlink():
                overlays[path] = [*above, *sources]
            else:
                for source in (sources[-1], *above):
                    found = self._originals(source, path, moved).items()
                    copies.update(
                        (name, one) for name, one in found if one.stamp != mirror.FOLDER or name not in copies
                    )

        installs = [path for path in self.installs if self.choices.installs and self._fits(path, listing)]
        for path in installs:
            borrow(path, self.root / path)
        # A program that the user has built may be of other sources, so only agents get those on PATH.
        for path in (*self.inventory.files, *(() if for_check else self.inventory.programs)):
            if self._fits(path, listing):
                copies |= self._originals(self.root / path, path, moved)

        changed = (
            self._changed_from_checkout(commit)
            if installs or self.environments or self.users_builds or self._base_builds
            else {}
        )
        steps = list(self._install_steps(changed, seen, mode)) if self.choices.installs else []
        wanted = self._builds(seen, mode) if self.choices.installs else []
        due = self._due(wanted, commit, for_check=for_check)
        copies |= self._generated_files(wanted, due, for_check=for_check)
        steps += [build.step for build in due]
        if wanted and for_check:
            steps += self._node.new_builds(changed, partial(self._read, changed))

        folders, configure = [], []
        for folder, sources, made_in in self._build_folders(listing):
            if folder.tool == "cmake" and not mode.mounts:
                start, defaults = Path(self.repo.prefix), self._cmake_defaults(sources[-1])
                configure += [cmake.configure_again(sources[-1], folder.path, made_in, start, defaults)]
            elif (mode.mounts or folder.tool == "cargo") and (mode.overlays or self._is_small(sources[-1])):
                borrow(folder.path, *sources)
                targets = any(map(_DEFINES_TARGETS.fullmatch, changed))
                defaults = self._cmake_defaults(sources[-1]) if targets and folder.tool == "cmake" else []
                steps += [folder.step(targets_changed=targets, defaults=defaults)] if for_check else []
            else:
                continue
            folders.append(folder)
        reused = any(folder.tool != "cmake" or mode.mounts for folder in folders)
        return Plan(
            copies=copies,
            overlays=overlays,
            times=(self._times if mode.mounts else self._after_the_build) if reused else None,
            setup=" && ".join(filter(None, [self.setup, self.choices.setup, *configure])) or None,
            steps=steps,
            has_builds=bool(wanted),
        )

    def forget_base(self) -> None:
        self._base = self._base_output = None

    def drop_base_builds(self) -> None:
        self.choices.without += [folder.path for folder in self._base_builds]

    def keep_generated(self, commit: str, tree: Path, made: Iterable[str]) -> None:
        """Take `made`, which the builds have just left in `tree` at the base, for other trees."""
        folder = disk.empty_folder(self._base_layer / "generated")
        for path in made:
            for name, original in mirror.originals(tree / path, path).items():
                if original.stamp != mirror.FOLDER:
                    disk.copy(Path(original.path), folder / name)
        found = mirror.originals(folder, "").items()
        self._base_output = {path: original for path, original in found if original.stamp != mirror.FOLDER}
        self._base = commit

    def keep_builds(self, commit: str, tree: Path, mode: Mode, layer: Path, new: Iterable[str]) -> bool:
        """Take the build folders as the base's check has left them. Returns whether the user lacks one."""
        if self._builds_itself:
            return False
        for folder in self.users_builds:
            path = self.root / folder.path
            layers.merge(layers.within(layer, path), layers.within(self._base_layer, path))
        found = [each for each in build_folders.find(tree, new) if each.path not in self.choices.without]
        for folder in found:
            layers.merge(tree / folder.path, layers.within(self._base_layer, self.root / folder.path))
            self._base_builds[folder] = self.root if mode.mounts else tree
        self._times.built_from = list_tree(self.repo, self.repo.tree_of(commit)).files
        self._newest = time.time_ns()
        return bool(found)

    def _cmake_files(self) -> list[Path]:
        names = self.repo.git.fields("ls-files", "-z", "--recurse-submodules", "*CMakeLists.txt", "*.cmake")
        return [self.root / name for name in names]

    def _within(self, paths: Iterable[str]) -> list[str]:
        """Those of the paths in an option that are in the checkout."""
        start = self.root / self.repo.prefix
        real = ((start / Path(path).expanduser()).resolve() for path in paths)
        return [
            "/".join(path.relative_to(self.root).parts) for path in real if path.is_relative_to(self.root)
        ]

    def _fits(self, path: str, listing: Listing) -> bool:
        """Whether the commit tracks nothing at `path`, and still has the folder that it was found in."""
        top = next((each for each in self.inventory.untracked if builds.is_in(path, each)), path)
        above = [str(parent) for parent in Path(path).parents]
        if path in listing.files or path in listing.folders or any(each in listing.files for each in above):
            return False
        return top.rpartition("/")[0] in listing.folders

    def _find_originals(self, source: Path, name: str, moved: tuple[str, str] | None) -> dict[str, Original]:
        if not moved:
            return mirror.originals(source, name)
        return {
            path: one._replace(moved=moved) if python.names_paths(path) or _leads_far(one.path) else one
            for path, one in self._originals(source, name, None).items()
        }

    def _is_small(self, folder: Path) -> bool:
        sizes = (one.stamp.split() for one in self._originals(folder, "-", None).values())
        return mirror.CLONES_ARE_FREE or sum(int(stamp[1]) for stamp in sizes if stamp[1:]) < _LARGEST_COPY

    def _changed_from_checkout(self, commit: str) -> dict[str, str]:
        """The paths at which `commit` may differ from the user's files, each with its name for `cat-file`."""
        paths = [*(each.path for each in self.repo.differences(self._head(), commit)), *self._dirty()]
        return {path: f"{commit}:{path}" for path in paths}

    def _read(self, changed: Mapping[str, str], path: str) -> bytes | None:
        done = self.repo.git.run("cat-file", "blob", changed[path], ok=(0, 128))
        return None if done.returncode else done.stdout

    def _install_steps(self, changed: Mapping[str, str], seen: Path, mode: Mode) -> Iterator[Step]:
        read = partial(self._read, changed)
        yield from self._node.install_steps(changed, read)
        for environment in self.environments[:1]:
            yield from python_requirements.steps(
                environment, self.root, changed, read, self._pip(environment, seen, mode)
            )
        for path in self.installs:
            folder, _, name = path.rpartition("/")
            for manifest, command in OTHER_INSTALLS.get(name, ()):
                stem = f"{folder}/{manifest}".lstrip("/").partition(".")[0]
                if (self.root / folder / manifest).exists() and any(
                    p.partition(".")[0] == stem for p in changed
                ):
                    yield Step(folder, command)

    def _pip(self, environment: Environment, seen: Path, mode: Mode) -> Callable[[str], str | None]:
        prefix = environment.prefix
        if prefix.is_relative_to(self.root):
            return partial(environment.pip, seen / prefix.relative_to(self.root), writable=True)
        return partial(environment.pip, prefix, writable=mode.overlays and environment.is_separate)

    def _builds(self, seen: Path, mode: Mode) -> list[Build]:
        found: dict[Path, Build | None] = {}
        for environment in self.environments:
            pip = str(self._pip(environment, seen, mode)("install"))
            for package in environment.packages:
                if package.source.is_relative_to(self.root) and package.source not in found:
                    folder = "/".join(package.source.relative_to(self.root).parts)
                    found[package.source] = python.build_of(package, folder, self._generated, pip)
        node = (build for build in self._node.builds if build.step.folder not in self.choices.without)
        return [
            build for build in (*node, *found.values()) if build and (build.always or not self._builds_itself)
        ]

    def _due(self, wanted: Sequence[Build], commit: str, *, for_check: bool) -> list[Build]:
        if self._base is None:
            return [build for build in wanted if for_check or build.always]
        changed = [each.path for each in self.repo.differences(self._base, commit)] if wanted else []
        return builds.outdated(wanted, changed)

    def _generated_files(
        self, wanted: Sequence[Build], due: Sequence[Build], *, for_check: bool
    ) -> dict[str, Original]:
        """A check gets only what was built from the base. The user's own may be of other sources."""
        if self._base_output is None:
            own = () if for_check or self._builds_itself else self.generated
            return {
                name: one
                for path in own
                for name, one in self._originals(self.root / path, path, None).items()
            }
        rebuilt = {build.step.folder for build in due}
        return {
            path: one
            for path, one in self._base_output.items()
            if builds.maker_of(path, wanted) not in rebuilt
        }

    def _build_folders(self, listing: Listing) -> Iterator[tuple[BuildFolder, list[Path], Path]]:
        """Each with its layers, and the root that the lowest was made in."""
        for folder in dict.fromkeys([*self.users_builds, *self._base_builds]):
            if folder.path not in self.choices.without and self._fits(folder.path, listing):
                own = self.root / folder.path
                sources = layers.having([self._base_layer], own)
                if folder in self._base_builds:
                    yield folder, sources, self._base_builds[folder]
                else:
                    yield folder, [*sources, own], self.root

    def _after_the_build(self, path: str, entry: str, file: Path) -> int:
        """For a build that was made elsewhere, and may hold that path. Only its dependencies are reused."""
        written = file.lstat().st_mtime_ns
        return written if written > self._newest else time.time_ns()


def _leads_far(path: str) -> bool:
    return os.path.islink(path) and os.readlink(path).startswith("/")  # noqa: PTH114, PTH115
