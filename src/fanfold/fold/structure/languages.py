"""How a file is read, by its name, and whether a text of its kind is well formed."""

import json
import re
import tomllib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import PurePosixPath
from xml.etree.ElementTree import ParseError

import tree_sitter as ts
import yaml
from defusedxml import ElementTree

from fanfold.fold.structure import syntax
from fanfold.fold.structure.nodes import Node
from fanfold.fold.structure.outline import Style, outline

_GRAMMARS = {
    "python": ".py .pyi .bzl",
    "javascript": ".js .jsx .mjs .cjs",
    "typescript:language_typescript": ".ts .mts .cts",
    "typescript:language_tsx": ".tsx",
    "go": ".go",
    "rust": ".rs",
    "java": ".java",
    "c": ".c",
    "cpp": ".h .cc .cpp .cxx .hh .hpp",
    "c_sharp": ".cs",
    "ruby": ".rb .rake .gemspec gemfile rakefile",
    "php:language_php": ".php",
    "json": ".json .jsonc .eslintrc .prettierrc .babelrc",
    "yaml": ".yaml .yml",
    "toml": ".toml cargo.lock uv.lock poetry.lock pipfile",
}
_BY_NAME = {name: grammar for grammar, names in _GRAMMARS.items() for name in names.split()}
_LIST = re.compile(
    r"(?:requirements|constraints).*\.(?:txt|in)|\..*ignore|\.env.*|go\.mod|.*\.(?:ini|cfg|properties|editorconfig)"
)
_PROSE = re.compile(
    r"(?!cmakelists).*\.(?:md|mdx|markdown|rst|txt|adoc|org|log)"
    r"|readme|authors|contributors|credits|todo|thanks|bugs|faq"
    r"|(?:changes|changelog|history|news|(?:release[-_]?)?notes|releases)(?:[-_.][\d.x]*)?"
)
_DEEPEST_YAML = 100  # At a depth of about 250, the grammar's scanner overruns its buffer and crashes.


@dataclass(frozen=True, slots=True)
class Language:
    grammar: str | None
    style: Style
    is_valid: Callable[[bytes], bool]
    """Asks a stricter parser than the grammar, where Python has one."""

    @property
    def is_data(self) -> bool:
        return self.grammar in ("json", "yaml", "toml") or self.style == "list"

    def read(self, text: bytes) -> Node | None:
        """None if `text` does not parse."""
        if not self.grammar:
            return Node("text", text, read=partial(outline, text, self.style))
        if self.grammar == "yaml" and not self.is_valid(text):
            return None
        return syntax.read(text, _grammar(self.grammar))


def language_of(path: str) -> Language:
    name = PurePosixPath(path.lower())
    grammar = _BY_NAME.get(name.name) or _BY_NAME.get(name.suffix)
    is_list = _LIST.fullmatch(name.name) or (name.parent.name == "requirements" and name.suffix == ".txt")
    style: Style = (
        "code" if grammar else "list" if is_list else "prose" if _PROSE.fullmatch(name.name) else "code"
    )
    return Language(grammar, style, partial(_accepts, _STRICT.get(grammar or name.suffix, len)))


@cache
def _grammar(name: str) -> ts.Language:
    module, _, function = name.partition(":")
    return ts.Language(getattr(import_module(f"tree_sitter_{module}"), function or "language")())


def _accepts(parse: Callable[[bytes], object], text: bytes) -> bool:
    try:
        parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError, yaml.YAMLError, ParseError):
        return False
    return True


def _compile(text: bytes) -> None:
    with warnings.catch_warnings(action="ignore"):
        compile(text, "merged", "exec", dont_inherit=True)


def _parse_yaml(text: bytes) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST_YAML:
            raise ValueError("too deep")


_STRICT: dict[str, Callable[[bytes], object]] = {
    "python": _compile,
    "json": json.loads,
    "yaml": _parse_yaml,
    "toml": lambda text: tomllib.loads(text.decode()),
    ".xml": ElementTree.fromstring,
}
