"""The code of a project's workflow: its script, and the modules that it imports from beside it."""

import ast
import os
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any

from fanfold.trust.record import UNCONFINED, Request, digest_of

_DYNAMIC = {"importlib", "__import__", "runpy", "pkgutil"}


@dataclass(frozen=True, slots=True)
class Code:
    modules: set[str]
    requests: list[Request]


def code_of(script: Path) -> Code:
    """Found without running it. A package is included whole, and the folder too if imports are dynamic."""
    folder = script.parent
    beside: dict[str, list[Path]] = {}
    for entry in sorted([*folder.iterdir(), *folder.glob("__pycache__/*")]):
        if (name := entry.name.partition(".")[0]) and name != "__pycache__":
            beside.setdefault(name.casefold(), []).append(entry)
    modules: set[str] = set()
    files, requests = [script], []
    for file in files:
        data = file.read_bytes()
        digest = digest_of(data)
        requests.append(Request(str(file), "workflow", f"sha256:{digest[:12]}", UNCONFINED, digest))
        names = set(_imported(data)) if file.suffix == ".py" else set()
        for name in sorted((beside.keys() if names & _DYNAMIC else names & beside.keys()) - modules):
            modules.add(name)
            files += [each for entry in beside[name] for each in _importable(entry) if each != script]
    return Code(modules, requests)


def _imported(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # It cannot run either.
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name.partition(".")[0].casefold() for alias in names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0].casefold()
            case ast.Name(id="__import__"):
                yield "__import__"
        # A function as a worker runs in another interpreter, where `allow_imports` does not hold.
        if any(not isinstance(worker, ast.Constant) for worker in _workers(node)):
            yield "__import__"


def _workers(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.keyword(arg="worker", value=value):
            yield value
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            yield from (
                value for key, value in pairs if isinstance(key, ast.Constant) and key.value == "worker"
            )


def _importable(entry: Path) -> list[Path]:
    """Links are followed, as an import follows them."""
    paths, seen = [entry], set[str]()
    for folder, inner, names in os.walk(entry, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            inner.clear()
            continue
        seen.add(real)
        inner.sort()
        paths += [Path(folder, name) for name in sorted(names)]
    return [path for path in paths if path.name.endswith(tuple(all_suffixes())) and path.is_file()]


class _OnlyTrusted:
    """An import finder for trusted modules only: a library's optional import must not load other files."""

    def __init__(self, finder: Any) -> None:
        self._finder = finder
        self.modules: set[str] = set()

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return self._finder.find_spec(name, target) if name.casefold() in self.modules else None

    def invalidate_caches(self) -> None:
        self._finder.invalidate_caches()


def allow_imports(folder: Path, modules: Iterable[str]) -> None:
    """Let `modules`, and no others, be imported from `folder`."""
    finder = pkgutil.get_importer(str(folder))
    if not isinstance(finder, _OnlyTrusted):
        finder = sys.path_importer_cache[str(folder)] = _OnlyTrusted(finder)
    finder.modules.update(modules)
