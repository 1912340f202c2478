"""The secrets that lie among the tools and installs that commands are shown. It all blocks."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fanfold.core.credentials import without_credentials
from fanfold.core.secret_patterns import is_env_file
from fanfold.core.secrets import is_distinctive, is_secret

_PLACES = ("*", "etc/*", "*versions/*/*/etc/*", "installs/*/*/etc/*", ".git/config")
_ACTIVATION = ("bin/activate*", "bin/postactivate", "etc/conda/activate.d/*")
_CREDENTIALS = re.compile(
    r"\.?(?:[\w-]+[-_])?(?:credentials?|secrets?|token|auth|netrc|pypirc)(?:\.(?:json|toml|ya?ml|ini|txt))?"
)
_SETTINGS = re.compile(r"config|\.?(?:npm|yarn|conda)rc(?:\.yml)?|pip\.conf")
_SCRIPT = re.compile(r".*\.(?:sh|bash|zsh|fish|csh)|(?:post)?activate")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export |setenv |set -\w+ )?(\w+)[= ]["']?([^"'\n]*).*\n?""", re.MULTILINE
)
_LARGEST_BYTES = 2**18


def among(folders: Iterable[Path]) -> Iterator[Path]:
    """The files to hide in the usual places of `folders`. Programs and code stay."""
    for folder in folders:
        for file in _matches(folder, (*_PLACES, *_ACTIVATION, *(f"*/{each}" for each in _ACTIVATION))):
            name = file.name
            if is_env_file(name) or _CREDENTIALS.fullmatch(name):
                holds = file.is_file() and not os.access(file, os.X_OK)
            elif _SETTINGS.fullmatch(name):
                holds = public_settings(file) is not None
            else:
                holds = bool(_SCRIPT.fullmatch(name) and _public_script(file) is not None)
            if holds:
                yield file


def public_activation(environment: Path) -> dict[Path, bytes]:
    """The activation scripts to which the user has added a secret, each without it."""
    scripts = _matches(environment, _ACTIVATION)
    return {script: public for script in scripts if (public := _public_script(script)) is not None}


def public_layers(root: Path, environments: Iterable[str], folder: Path) -> dict[str, Path]:
    """For each of the `environments` in `root` that has such scripts, a layer of them in `folder`."""
    found = {}
    for path in (each for each in environments if not (root / each).is_symlink()):
        for script, public in public_activation(root / path).items():
            copy = folder / script.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(public)
            found[path] = folder / path
    return found


def public_settings(file: Path) -> bytes | None:
    """The file's text without its credentials, or None if it has none."""
    text = _text(file)
    return os.fsencode(public) if (public := without_credentials(text)) != text else None


def _public_script(file: Path) -> bytes | None:
    def kept(line: re.Match[str]) -> str:
        name, value = line[1], line[2].strip()
        is_literal = is_distinctive(value) and not value.startswith(("$", "`", "("))
        return "" if is_literal and is_secret(name, value) else line[0]

    text = "" if os.access(file, os.X_OK) and "activate" not in file.name else _text(file)
    return os.fsencode(public) if (public := _ASSIGNMENT.sub(kept, text)) != text else None


def _matches(folder: Path, patterns: Iterable[str]) -> Iterator[Path]:
    for pattern in patterns:
        with suppress(OSError):
            yield from folder.glob(pattern)


def _text(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _LARGEST_BYTES:
            return os.fsdecode(file.read_bytes())
    return ""
