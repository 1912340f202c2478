"""What a channel needs before it signs in: its tokens and its SDK."""

import os
import re
from collections.abc import Callable
from typing import TypeVar

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import UsageError, needs_extra

T = TypeVar("T")


def take_tokens(*names: str) -> list[str]:
    """Take them out of the environment, so that no agent inherits them."""
    tokens = [os.environ.pop(name, "").strip() for name in names]
    for name, token in zip(names, tokens, strict=True):
        if not re.fullmatch(r"[!-~]+", token):
            fault = "holds a space or another character that no token has" if token else "is not set"
            raise UsageError(
                "credentials", f"{name} {fault}. docs/guides/gateway.md says where to get the token."
            )
    return tokens


async def load_sdk(extra: str, importer: Callable[[], T]) -> T:
    try:
        return await in_thread(importer)
    except ImportError as error:
        raise UsageError(
            "missing_extra", f"{error}. The {extra} channel needs {needs_extra(extra)}"
        ) from None
