"""What Node packages in a borrowed `node_modules` need when a change touches them. It all blocks."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from fanfold.workspace.builds import Build, Step, is_in, may_be_input

_INSTALLS = {
    "pnpm-lock.yaml": "pnpm install --no-frozen-lockfile --prefer-offline --config.confirmModulesPurge=false",
    "yarn.lock": "YARN_ENABLE_IMMUTABLE_INSTALLS=false yarn install",
    "bun.lock": "bun install --no-save",
    "package-lock.json": "npm install --no-save --no-audit --no-fund --prefer-offline",
}
_SETTINGS = (*_INSTALLS, "npm-shrinkwrap.json", "pnpm-workspace.yaml")
_DEPENDENCIES = ("dependencies", "devDependencies", "peerDependencies", "optionalDependencies")
_INSTALLED_FROM = (*_DEPENDENCIES, "name", "bin", "workspaces", "overrides", "resolutions", "pnpm")
_ENTRY_POINTS = ("main", "module", "types", "typings", "exports", "bin", "browser", "imports")
_USUAL_OUTPUT = ("dist", "lib", "build", "out", "es", "esm", "cjs")
_SCRIPTS = ("build", "compile", "prepare", "prepack")
_FIXTURES = re.compile(r"(?:^|/)(?:tests?|__tests__|docs?|\.github)(?:/|$)")

Search = Callable[[Collection[str]], Iterable[tuple[str, str]]]


def _manifest(text: bytes | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text or "{}"), dict):
            return found
    return {}


def _script(manifest: Mapping[str, Any]) -> str | None:
    scripts = manifest.get("scripts")
    return next((name for name in _SCRIPTS if isinstance(scripts, dict) and name in scripts), None)


class NodePackages:
    """The packages of the checkout at `root` that have, or are linked from, one of the folders `installs`.

    `search` gives the files that hold any of some words, each with the word.
    """

    def __init__(
        self, root: Path, installs: Collection[str], untracked: Collection[str], search: Search
    ) -> None:
        self._root, self._search = root, search
        self._owners = {path.rpartition("/")[0] for path in installs}
        targets = {target for path in installs for target in _link_targets(root / path)}
        self.outside = [target for target in targets if not target.is_relative_to(root)]
        """Linked packages that are not in the checkout."""
        inside = {target.relative_to(root) for target in targets if target.is_relative_to(root)}
        self._linked = {"/".join(path.parts) for path in inside if "node_modules" not in path.parts}
        self._packages = {
            folder: _manifest(self._manifest_bytes(folder)) for folder in self._linked | self._owners
        }
        self._generated = {folder: self._outputs(folder, untracked) for folder in self._packages}
        self.builds, self.unbuildable = self._find_builds()

    def install_steps(self, changed: Collection[str], read: Callable[[str], bytes | None]) -> list[Step]:
        """The installs that a commit needs. `read` gives those of its files that are `changed`."""
        steps = {}
        for path in changed:
            folder, _, name = path.rpartition("/")
            if name == "package.json" and not self._is_fixture(folder):
                old, new = _manifest(self._manifest_bytes(folder)), _manifest(read(path))
                if all(old.get(key) == new.get(key) for key in _INSTALLED_FROM):
                    continue
            elif name not in _SETTINGS or folder not in self._owners:
                continue
            if (top := self._install_root(folder)) is not None:
                steps[top] = Step(top, _INSTALLS[self._lock(top) or "package-lock.json"])
        return list(steps.values())

    def new_builds(self, changed: Collection[str], read: Callable[[str], bytes | None]) -> list[Step]:
        """The builds of the packages that a commit adds beside packages that have builds."""
        beside = {build.step.folder.rpartition("/")[0] for build in self.builds if build.step.folder}
        added = {
            path.removesuffix("/package.json"): path for path in changed if path.endswith("/package.json")
        }
        return [
            self._run(folder, script)
            for folder, path in added.items()
            if folder not in self._packages and folder.rpartition("/")[0] in beside
            if (script := _script(_manifest(read(path))))
        ]

    def _manifest_bytes(self, folder: str) -> bytes | None:
        file = self._root / folder / "package.json"
        return file.read_bytes() if file.is_file() else None

    def _is_fixture(self, folder: str) -> bool:
        return folder not in self._packages and bool(_FIXTURES.search(folder))

    def _lock(self, folder: str) -> str | None:
        return next((name for name in _INSTALLS if (self._root / folder / name).exists()), None)

    def _install_root(self, folder: str) -> str | None:
        """The folder in which to run the installer for the package in `folder`."""
        around = sorted((owner for owner in self._owners if is_in(folder, owner)), key=len)
        return next(filter(self._lock, reversed(around)), around[0] if around else None)

    def _run(self, folder: str, script: str) -> Step:
        install = _INSTALLS.get(self._lock(self._install_root(folder) or "") or "", "npm")
        manager = next(word for word in install.split() if "=" not in word)
        return Step(folder, f"{manager if shutil.which(manager) else 'npm'} run {script}")

    def _outputs(self, folder: str, untracked: Collection[str]) -> tuple[str, ...]:
        """The untracked files that the package is imported from."""
        prefix, manifest = folder and f"{folder}/", self._packages[folder]
        named = re.findall(r'"(?:\./)?([^"]+)"', json.dumps([manifest.get(key) for key in _ENTRY_POINTS]))
        named += _USUAL_OUTPUT if folder in self._linked else ()
        inside = (path.removeprefix(prefix) for path in untracked if path.startswith(prefix))
        return tuple(
            prefix + path
            for path in inside
            if path != "node_modules" and any(is_in(name, path) or f"{name}.js" == path for name in named)
        )

    def _find_builds(self) -> tuple[list[Build], list[str]]:
        """The builds in the order in which they must run, and the generated files that none of them makes."""
        built = {folder: outputs for folder, outputs in self._generated.items() if outputs}
        scripts = {folder: script for folder in built if (script := _script(self._packages[folder]))}
        everything = tuple(path for outputs in built.values() for path in outputs)
        if len(scripts) < len(built) and (script := _script(self._packages.get("", {}))):
            return [Build(step=self._run("", script), reads=may_be_input, outputs=everything)], []
        declared = self._declared()
        needs = {folder: _transitive(folder, declared) for folder in scripts}
        used = self._used(declared) if scripts and len(self._linked) > 1 else declared
        try:
            order = [folder for folder in TopologicalSorter(needs).static_order() if folder in scripts]
        except CycleError:
            order = sorted(scripts, key=lambda folder: len(needs[folder]))
        builds = [
            Build(
                step=self._run(folder, scripts[folder]),
                reads=partial(self._reads, {folder, *_transitive(folder, used)}),
                outputs=built[folder],
                needs=tuple(needs[folder]),
            )
            for folder in order
        ]
        return builds, [path for folder in built.keys() - scripts.keys() for path in built[folder]]

    def _declared(self) -> dict[str, set[str]]:
        """For each package, the others that its manifest names."""
        by_name = {str(manifest.get("name")): at for at, manifest in self._packages.items()}
        return {
            folder: {
                by_name[name]
                for key in _DEPENDENCIES
                if isinstance(group := manifest.get(key), dict)
                for name in group
                if name in by_name
            }
            for folder, manifest in self._packages.items()
        }

    def _used(self, declared: Mapping[str, set[str]]) -> dict[str, set[str]]:
        """`declared`, plus the packages that each one's files name or a shared `tsconfig.json` aliases."""
        words: dict[str, set[str]] = defaultdict(set)
        for folder in filter(None, self._linked):
            name = self._packages[folder].get("name")
            quoted = (f"{quote}{name}{end}" for quote in "'\"" for end in (quote, "/"))
            for word in (*quoted, f"../{Path(folder).name}", f"{folder}/"):
                words[word].add(folder)
        used = {folder: set(others) for folder, others in declared.items()}
        for path, word in self._search(list(filter(str.isprintable, words))):
            owner = self._owner(path)
            is_shared = not owner and Path(path).name.startswith(("tsconfig", "jsconfig"))
            for user in used if is_shared else used.keys() & {owner}:
                used[user] |= words[word]
        return used

    def _owner(self, path: str) -> str:
        return max((folder for folder in self._packages if is_in(path, folder)), key=len, default="")

    def _reads(self, folders: Collection[str], path: str) -> bool:
        """A file outside every package, such as a shared `tsconfig.json`, may be read by all."""
        owner = self._owner(path)
        return owner in folders or (not owner and may_be_input(path))


def _transitive(folder: str, uses: Mapping[str, set[str]]) -> set[str]:
    """The packages that `folder` uses, directly or transitively."""
    found = [folder]
    for each in found:
        found += uses[each].difference(found)
    return set(found[1:])


def _link_targets(modules: Path) -> Iterator[Path]:
    for package in (*modules.glob("[!.@]*"), *modules.glob("@*/*")):
        if package.is_symlink() and (target := Path(os.path.realpath(package))).is_dir():
            yield target
