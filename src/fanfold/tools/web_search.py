"""WebSearch, through a SearXNG server or the model's provider."""

import json
from collections.abc import Awaitable, Callable, Sequence

from pydantic import BaseModel, Field
from yarl import URL

from fanfold.core import awake
from fanfold.core.errors import UsageError
from fanfold.core.model import ModelError, Reply, Request, Source, UserMessage
from fanfold.core.protocols import Place
from fanfold.core.text import one_line
from fanfold.tools.tool import Tool, ToolError, tool
from fanfold.tools.web_download import get

SECONDS = 30
RESULTS = 10
DIGEST_CHARS = 8_000

_SYSTEM = "Search the web for the user's query, then report in brief what the results say, with their URLs."

Engine = Callable[[str], Awaitable[str]]


class SearchArguments(BaseModel):
    query: str = Field(min_length=1, max_length=1_000)


def web_search(engine: Engine) -> Tool:
    @tool("WebSearch", "Search the web.", SearchArguments, "reads")
    async def search(arguments: SearchArguments, _: Place) -> str:
        return await engine(arguments.query)

    return search


def provider(call: Callable[[Request], Awaitable[Reply]]) -> Engine:
    """Each search is a separate model call: inside the agent's own calls, the guard could not check it."""

    async def search(query: str) -> str:
        try:
            reply = await call(Request([_SYSTEM], (), [UserMessage(query)], search=True))
        except ModelError as error:
            raise ToolError(f"The provider's search failed. {error.message}") from None
        # Without sources, the text is only the model's guess.
        return f"{_listed(reply.sources)}\n\n{reply.text[:DIGEST_CHARS] if reply.sources else ''}".rstrip()

    return search


def searxng(address: str) -> Engine:
    """The user named this server, so it may be a private one. Raises `UsageError`."""
    try:
        server = URL(address)
    except ValueError:
        server = URL()
    if server.scheme not in ("http", "https") or not server.host:
        raise UsageError("bad_searxng", "--searxng must be a URL such as http://localhost:8888.")
    path = server.path.rstrip("/").removesuffix("/search") + "/search"
    endpoint = server.with_path(path, keep_query=True)

    async def search(query: str) -> str:
        try:
            async with awake.timeout(SECONDS):
                page = await get(endpoint.update_query(q=query, format="json"), lambda _: True)
        except TimeoutError:
            raise ToolError(f"The search was stopped after {SECONDS} s.") from None
        if page.status != 200:
            advice = " Its settings must list json under search.formats." if page.status == 403 else ""
            raise ToolError(f"The SearXNG server answered HTTP {page.status}.{advice}")
        try:
            found = [hit for hit in json.loads(page.body)["results"] if hit.get("url")]
            return _listed([Source(h["url"], h.get("title") or "", h.get("content") or "") for h in found])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ToolError(f"{server.host} did not answer as a SearXNG server does.") from None

    return search


def _listed(sources: Sequence[Source]) -> str:
    first: dict[str, Source] = {}
    for source in sources:
        first.setdefault(source.url, source)
    entries = (
        "\n".join(
            filter(None, [one_line(each.title), one_line(each.url, 1_000), one_line(each.excerpt, 500)])
        )
        for each in list(first.values())[:RESULTS]
    )
    return "\n\n".join(entries) or "No results."
