"""What the built-in workflows have in common."""

import asyncio
import subprocess
from collections.abc import Mapping

from fanfold import UsageError
from fanfold.formats.prompts import Prompts

PATCH_CHARS = 100_000

prompt = Prompts(__file__)


def number(args: Mapping[str, str], key: str, default: int, most: int) -> int:
    text = str(args.get(key, default)).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= most):
        raise UsageError("bad_argument", f"--arg {key} must be a number from 1 to {most}, not {text!r}.")
    return int(text)


def listed(args: Mapping[str, str], key: str) -> list[str]:
    given = args.get(key, "")
    return [word.strip() for word in (given.split(",") if isinstance(given, str) else given) if word.strip()]


def cast(name: str) -> dict[str, str]:
    """The task keys for a worker or a model."""
    workers = ("claude", "codex", "gemini", "opencode", "acp", "native", "shell")
    return {"worker" if name.partition(":")[0] in workers else "model": name} if name else {}


def casts(args: Mapping[str, str]) -> list[dict[str, str]]:
    return [cast(name) for name in listed(args, "workers")] or [{}]


async def git(*arguments: str) -> str:
    argv = ["git", "--no-optional-locks", "-c", "color.ui=false", *arguments]
    done = await asyncio.to_thread(
        subprocess.run, argv, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        raise UsageError("bad_argument", f"git {arguments[0]} failed: {done.stderr.strip()[:500]}")
    return done.stdout.replace("\0", "")


async def patch(*revisions: str) -> str:
    return await git(
        "diff", "--no-ext-diff", "--no-textconv", "--no-color", "--end-of-options", *revisions, "--"
    )


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}\n[cut: {len(text) - most:,} more characters]"
