"""The git config that agents see: the repository's own, without credentials and with no way to push."""

import os
import re
from collections.abc import Iterable

from fanfold.core.secrets import Redactor
from fanfold.trees.repository import Repository
from fanfold.trees.working_files import CONVERSION_KEY, TREE_CONFIG

BRANCH = "refs/heads/fanfold-work"

Entry = tuple[str, str]

# Git prints the first and last parts of a key in lower case. Includes have been read already.
_PRIVATE_KEY = re.compile(
    r"""
      (?:credential|http|https|imap|sendemail|include|includeif)\..+
    | core\.(?:askpass|gitproxy|sshcommand) | remote\..+\.(?:pushurl|proxy)
    | (?!core\.).+\.[^.]*(?:token|secret|passw|passphrase|credential|cookie|header|auth(?!or)|key-?id)[^.]*
    | .+\.[^.]*(?:key|pass|pwd) | .+\.pat
    """,
    re.VERBOSE | re.DOTALL,
)
_PRIVATE_VALUE = re.compile(
    r"""
      \bauthorization\s*: | \bbearer\s+\S | (?:token|secret|password|passwd|api[_-]?key)\s*[=:]
    | --(?:token|password|user|api-key)\b | \s-u\s*\S+:\S | \bsshpass\b | \bpass: | -----BEGIN
    | \b(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-)[\w-]{16,}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_URL = re.compile(r"""(?<![\w+.-])([\w+.-]+)://(?:(\S*)@)?([^\s"'?#]*)(?:[?#][^\s"']*)?""")
# These describe the checkout's own `.git`, or would write to it.
_CHECKOUT_KEY = re.compile(r"(?:core|extensions|index|feature|maintenance)\..+|lfs\.storage", re.DOTALL)
_COPIED_KEY = re.compile(r"core\.(abbrev|excludesfile|ignorecase|precomposeunicode|quotepath|whitespace)")


def tree_config(repo: Repository) -> bytes:
    """The config file of a tree's private `.git`. It holds no path of the tree."""
    own = _public(repo.own_config("local", "worktree"))
    config = {
        **{k: v for k, v in repo.config.items() if CONVERSION_KEY.fullmatch(k) or _COPIED_KEY.fullmatch(k)},
        **TREE_CONFIG,
        **repo.identity,
        "core.repositoryFormatVersion": "0" if repo.object_format == "sha1" else "1",
        "core.bare": "false",
        "core.fsmonitor": "false",
        "core.logAllRefUpdates": "true",
        "core.safecrlf": "false",
        "commit.gpgSign": "false",
        "tag.gpgSign": "false",
        "gc.auto": "0",
        "maintenance.auto": "false",
        "submodule.active": ".",
    }
    if any(key == "core.hookspath" for key, _ in repo.own_config("system", "global")):
        config["core.hooksPath"] = ".git/hooks"
    if repo.object_format != "sha1":
        config["extensions.objectFormat"] = repo.object_format
    if repo.sparse_patterns() is not None:
        config["core.sparseCheckoutCone"] = repo.config.get("core.sparsecheckoutcone", "false")
    config["core.sparseCheckout"] = str(repo.sparse_patterns() is not None).lower()
    if promisor := repo.config.get("extensions.partialclone"):
        config[f"remote.{promisor}.promisor"] = "true"
    for name in ("remote", "merge"):
        if upstream := repo.config.get(f"branch.{repo.users_refs().branch}.{name}"):
            config[f"branch.{BRANCH.removeprefix('refs/heads/')}.{name}"] = upstream
    copied = (entry for entry in own if not _CHECKOUT_KEY.fullmatch(entry[0]))
    return _text([*copied, *_public(config.items())])


def _public(entries: Iterable[Entry]) -> list[Entry]:
    public, secrets = [], Redactor()
    for key, value in entries:
        text = _URL.sub(_without_login, value)
        if _PRIVATE_KEY.fullmatch(key) or _URL.sub(_without_login, key) != key:
            continue
        if _PRIVATE_VALUE.search(f"{key} {text}") or secrets.found_in(f"{key} {text}"):
            continue
        public.append((key, text))
        if remote := re.fullmatch(r"(remote\..+)\.url", key):
            public.append((f"{remote[1]}.pushurl", os.devnull))
    return public


def _without_login(url: re.Match[str]) -> str:
    """Drop the login and the query, which may hold a token. Only an ssh URL keeps its user name."""
    scheme, login, rest = url.groups("")
    user = login.partition(":")[0] if "ssh" in scheme else ""
    return f"{scheme}://{user}@{rest}" if user else f"{scheme}://{rest}"


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'


def _text(entries: Iterable[Entry]) -> bytes:
    lines, last = [], None
    for key, value in entries:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        heading = f"{section} {_quoted(subsection)}" if subsection else section
        if heading != last:
            lines.append(f"[{heading}]\n")
        # Tools that parse the file themselves expect quotes only where git would write them.
        plain = re.fullmatch(r'[^\s"\\#;]+( [^\s"\\#;]+)*', value)
        lines.append(f"\t{name} = {value if plain else _quoted(value)}\n")
        last = heading
    return os.fsencode("".join(lines))
