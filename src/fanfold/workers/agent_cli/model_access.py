"""The secret variables that an agent CLI needs to reach its model, and that its commands should not see."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fanfold.core.protocols import Place
from fanfold.core.secrets import MODEL_KEYS, WITHOUT_MODEL_KEYS, is_secret

AWS = r"AWS_\w+"
AZURE = r"AZURE_(CLIENT|OPENAI|API|COGNITIVE)_\w+"
GOOGLE_CLOUD = "GOOGLE_APPLICATION_CREDENTIALS|GOOGLE_CLOUD_ACCESS_TOKEN"
OTHER_PROVIDERS = (
    "(AZURE_OPENAI|CEREBRAS|COHERE|CURSOR|DASHSCOPE|DEEPINFRA|DEEPSEEK|FIREWORKS|GROQ|KIMI|MINIMAX|MISTRAL"
    "|MOONSHOT|OPENROUTER|PERPLEXITY|TOGETHER|XAI|ZHIPU)_API_KEY"
)
_HIDE_KEYS = str(Path(__file__).with_name("hide-keys.sh"))
_PROXIES = "(?i:(https?|all)_proxy)"
_PRINT_VALUES = r"""for name; do eval "printf '%s\\000' \"\${$name-}\""; done"""


def secrets_named(*patterns: str) -> dict[str, str]:
    """The secret variables whose names match, and any proxy login. For model keys, see `drop_keys_except`."""
    wanted = re.compile("|".join((_PROXIES, *patterns)))
    return {
        name: value
        for name, value in os.environ.items()
        if wanted.fullmatch(name) and name not in MODEL_KEYS and is_secret(name, value)
    }


def exact_patterns(names: Iterable[str | None]) -> list[str]:
    return [re.escape(name) for name in names if name]


def hide_from_commands(names: Sequence[str], variable: str) -> dict[str, str | None]:
    """Variables that hide `names` from a CLI's commands. Its shell sources the file that `variable` names."""
    if not names:
        return {}
    users = os.environ.get(variable)
    return {
        variable: _HIDE_KEYS,
        "FANFOLD_HIDDEN": " ".join(names),
        "FANFOLD_USER_ENV_FILE": None if users == _HIDE_KEYS else users,
    }


async def shared_secrets(place: Place, env: Mapping[str, str | None]) -> dict[str, bool]:
    """Maps each secret in a CLI's `env` to whether all commands in `place` already get it, as with --env."""
    names = [
        name
        for name in dict.fromkeys((*MODEL_KEYS, *env))
        if name.isidentifier()
        and os.environ.get(name)
        and (name in MODEL_KEYS or is_secret(name, os.environ[name]))
    ]
    printed = bytearray()
    if names:
        argv = ["/bin/sh", "-c", _PRINT_VALUES, "sh", *names]
        await place.run(argv, stdout=printed.extend, stderr=lambda _: None, env=WITHOUT_MODEL_KEYS)
    seen = dict(zip(names, os.fsdecode(bytes(printed)).split("\0"), strict=False))
    return {name: seen.get(name) == os.environ[name] for name in names}
