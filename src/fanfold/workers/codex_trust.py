"""Codex runs a hook only if its digest is marked as trusted. Its app server tells the digests."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from fanfold.core.path_view import seen_folder
from fanfold.core.protocols import Place
from fanfold.core.values import Json
from fanfold.isolation.stdio import open_stdio

_SECONDS = 120.0


async def listed_hooks(place: Place, argv: Sequence[str], env: Mapping[str, str | None]) -> list[Json]:
    """Every hook that Codex finds in the place's folder, or none if it will not say."""
    client = {"clientInfo": {"name": "fanfold", "version": "1"}}
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS), open_stdio(place, argv, env, lambda _: None) as server:
            server.send(json.dumps({"id": 1, "method": "initialize", "params": client}))
            asked = {"cwds": [str(seen_folder(place))]}
            server.send(json.dumps({"id": 2, "method": "hooks/list", "params": asked}))
            while line := await server.receive():
                with suppress(ValueError):
                    match json.loads(line):
                        case {"id": 2, "result": {"data": [{"hooks": list(hooks)}]}}:
                            return hooks
                        case {"id": _, "error": _}:
                            break
    return []


def hook_states(hooks: Sequence[Json], *, ours: int, alone: bool) -> Json | None:
    """The setting that trusts the hooks on the command line, for this process only. None if any is missing.

    No other hook gains any trust. With `alone`, the others are turned off.
    """
    given = [hook for hook in hooks if hook.get("source") == "sessionFlags"]
    if len(given) != ours:
        return None
    others = {hook["key"]: {"enabled": False} for hook in hooks if alone}
    return others | {hook["key"]: {"enabled": True, "trusted_hash": hook["currentHash"]} for hook in given}
