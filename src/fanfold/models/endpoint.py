"""Finding a model's URL and API key from its name and the environment."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fanfold.core.errors import UsageError
from fanfold.models import is_native

_HOW = "Use anthropic:ID, openai:ID, or openai-chat:ID for any Chat Completions server."
_VENDORS = {
    "anthropic": ("https://api.anthropic.com", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
    "openai": ("https://api.openai.com/v1", ("OPENAI_API_KEY",)),
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    api: str
    model: str
    host: str
    billing: str
    url: str = field(repr=False)
    variable: str | None = None
    """The environment variable that holds the key."""
    key: str = field(default="", repr=False)


def locate(name: str | None) -> Endpoint:
    """Raises `UsageError` if no call could work."""
    if not name:
        raise UsageError("bad_model", f"The native worker needs --model. {_HOW}")
    api, _, model = name.partition(":")
    if not is_native(name) or not model or model != model.strip() or not model.isprintable():
        raise UsageError("bad_model", f"The native worker cannot use the model {name!r}. {_HOW}")
    vendor = api.removesuffix("-chat")
    default, key_variables = _VENDORS[vendor]
    url_variable = f"{vendor.upper()}_BASE_URL"
    url = _setting(url_variable) or default
    host = _host(url, url_variable)
    elsewhere = host != urlsplit(default).netloc

    variable = next(filter(_setting, key_variables), None)
    if not variable:
        if api == "openai-chat" and elsewhere:
            return Endpoint(api, model, host, f"no key, at {host}", url)
        local = f", or {url_variable} for a server that needs none" if api == "openai-chat" else ""
        raise UsageError("credentials", f"The model {name} needs a key. Set {key_variables[0]}{local}.")
    key = _setting(variable)
    if not (key.isascii() and key.isprintable()):
        raise UsageError("credentials", f"{variable} holds a character that no key has. Set it again.")
    billing = f"API key in {variable}" + (f", at {host}" if elsewhere else "")
    return Endpoint(api, model, host, billing, url, variable, key)


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _host(url: str, variable: str) -> str:
    """Host and port alone, as the rest of a URL may hold a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return parts.netloc.rpartition("@")[2]
    except ValueError:
        pass
    raise UsageError("bad_base_url", f"{variable} must be a URL such as http://localhost:8080/v1.")
