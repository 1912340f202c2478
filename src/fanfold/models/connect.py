"""Building a `Model` on its vendor's SDK."""

from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2

from fanfold.models import prices
from fanfold.models.anthropic_messages import MessagesModel
from fanfold.models.endpoint import Endpoint
from fanfold.models.openai_chat import ChatModel
from fanfold.models.openai_responses import ResponsesModel
from fanfold.models.streaming import StreamingModel

# The scheduler limits calls. To aiohttp 0 is no limit, where None would mean its default of 100.
_LIMITS = httpx2.Limits(max_connections=0)
# A reasoning model can be silent for minutes, and a thousand handshakes at once are slow.
_TIMEOUT = httpx2.Timeout(600, connect=30)


def connect(endpoint: Endpoint) -> StreamingModel:
    """Opens no connection yet. It imports an SDK, which takes seconds, so call it from a thread."""
    prices.load()
    # The SDKs would add each path after a base URL's query.
    query = dict(parse_qsl(urlsplit(endpoint.url).query))
    options: dict[str, Any] = {
        "base_url": endpoint.url.partition("?")[0],
        "default_query": query,
        "max_retries": 0,
        "timeout": _TIMEOUT,
    }
    if endpoint.api == "anthropic":
        import anthropic

        options["auth_token" if endpoint.variable == "ANTHROPIC_AUTH_TOKEN" else "api_key"] = endpoint.key
        http = anthropic.DefaultAioHttpClient(limits=_LIMITS)
        claude = anthropic.AsyncAnthropic(http_client=http, open_telemetry=False, **options)
        return MessagesModel(endpoint, claude, anthropic.APIError)

    import openai

    options["http_client"] = openai.DefaultAioHttpClient(limits=_LIMITS)
    key = endpoint.key or "none"  # The SDK insists on a key even for a server that wants none.
    client: openai.AsyncOpenAI
    if version := query.get("api-version"):
        # Azure's dated API takes a key in a header of its own, and only an Entra ID token as a bearer.
        options["azure_ad_token" if key.startswith("eyJ") else "api_key"] = key
        client = openai.AsyncAzureOpenAI(api_version=version, **options)
    else:
        client = openai.AsyncOpenAI(api_key=key, **options)
    return (ResponsesModel if endpoint.api == "openai" else ChatModel)(endpoint, client, openai.APIError)
