"""Running `git` and `gh` with the user's own credentials, settings and hooks."""

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fanfold.core.cancellation import in_thread
from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError
from fanfold.core.secrets import Redactor
from fanfold.core.text import Capture, ending, inert
from fanfold.isolation.process import ProcessIsolation

T = TypeVar("T")

_SECONDS = 600
_OUTPUT_BYTES = 64 * 2**20
_ENV = {"GIT_TERMINAL_PROMPT": "0", "GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}
_NO_TERMINAL = {"GH_FORCE_TTY": "", "CLICOLOR_FORCE": "0"}


async def run(root: Path, *argv: str, stdin: str = "", env: dict[str, str] | None = None) -> str:
    """The command's output. Raises `FanfoldError` if it fails."""
    output, errors = Capture(_OUTPUT_BYTES), Capture(4_000)
    name = " ".join(argv[: 3 if argv[0] == "gh" else 2])
    try:
        async with ProcessIsolation().open(root, root) as place, asyncio.timeout(_SECONDS):
            code = await place.run(
                argv,
                stdout=output.write,
                stderr=errors.write,
                stdin=stdin.encode(errors="replace"),
                env=_ENV | _NO_TERMINAL | (env or {}),
            )
    except TimeoutError:
        raise FanfoldError(Code.PR_FAILED, f"`{name}` did not end in {_SECONDS} s.") from None
    if code:
        raise FanfoldError(
            Code.PR_FAILED, f"`{name}` failed: {ending(inert(Redactor()(errors.text())), 1_000)}"
        )
    return output.text().strip()


@dataclass(frozen=True, slots=True)
class GitHub:
    """A repository there. What is not known of it is left for `gh` to work out from the remotes."""

    root: Path
    host: str = ""
    owner: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}"

    def of_pull(self, url: str) -> "tuple[GitHub, str]":
        """The repository of a pull request on this host, and its number."""
        if not (found := re.search(r"/([\w.-]+)/([\w.-]+)/pull/(\d+)$", url)):
            raise FanfoldError(Code.PR_FAILED, f"{url!r:.200} is no address of a pull request.")
        return replace(self, owner=found[1], name=found[2]), found[3]

    def is_same(self, other: "GitHub") -> bool:
        return str(self).lower() == str(other).lower()

    async def gh(self, *arguments: str, stdin: str = "") -> str:
        named = "/".join(filter(None, [self.host, self.owner, self.name]))
        # `gh api` takes no host from GH_REPO.
        env = {"GH_HOST": self.host if arguments[0] == "api" else "", "GH_REPO": named if self.name else ""}
        return await run(self.root, "gh", *arguments, stdin=stdin, env={k: v for k, v in env.items() if v})

    async def ask(self, kind: type[T], *arguments: str) -> list[T]:
        """The JSON values that `gh` prints, one for each page."""
        text = await self.gh(*arguments)
        try:
            return await in_thread(TypeAdapter(list[kind]).validate_python, _values(text))  # type: ignore[valid-type]
        except ValueError:
            raise FanfoldError(
                Code.PR_FAILED, f"`gh {' '.join(arguments[:2])}` gave a reply that cannot be read."
            ) from None

    def path(self, below: str = "") -> str:
        return f"repos/{self if self.name else '{owner}/{repo}'}{below}"

    async def get(self, kind: type[T], path: str) -> T | None:
        """None if GitHub does not say."""
        try:
            return next(iter(await self.ask(kind, "api", path)), None)
        except FanfoldError:
            return None

    async def pages(self, kind: type[T], below: str) -> list[T]:
        return await self.ask(kind, "api", self.path(below), "--paginate")

    async def items(self, kind: type[T], below: str) -> list[T]:
        return [item for page in await self.pages(list[kind], below) for item in page]  # type: ignore[valid-type]


def _values(text: str) -> Iterator[Any]:
    """Depending on its version, `gh` prints pages one after another or joins their lists."""
    decoder, space, at = json.JSONDecoder(), re.compile(r"\s*"), 0
    while at < len(text):
        value, at = decoder.raw_decode(text, at)
        yield value
        at = next(space.finditer(text, at)).end()
