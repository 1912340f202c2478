"""What the three APIs share: one streamed POST through an SDK, read into a `Reply`."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from typing import Any, ClassVar

import aiohttp
import httpx2

from fanfold.core.model import ModelError, Reply, Request, ToolCall
from fanfold.core.text import one_line
from fanfold.core.values import Json, Usage
from fanfold.models import prices
from fanfold.models.endpoint import Endpoint
from fanfold.models.failures import failure
from fanfold.models.sse import EventParser

STREAM_BYTES = 128 * 2**20

_MAX_TOKENS = 10**12
_BROKEN_CONNECTION = (httpx2.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Reader(ABC):
    """Gathers the events of one stream."""

    finished = False
    """Whether the event that ends a reply has come."""

    def searches(self) -> int:
        """How many web searches the provider bills for this reply."""
        return 0

    @abstractmethod
    def take(self, event: Json) -> None: ...

    @abstractmethod
    def reply(self) -> Reply:
        """Raises `ModelError` if the model stopped for a reason that ends the conversation."""

    @abstractmethod
    def tokens(self) -> tuple[int | None, int | None, int | None, int | None]:
        """As far as reported: all input, output, and the input read from and written to the cache."""


class StreamingModel(ABC):
    path: ClassVar[str]
    reader: ClassVar[type[Reader]]
    searches: ClassVar[bool] = True
    """Whether the API has a web search of its own."""

    def __init__(self, endpoint: Endpoint, client: Any, sdk_error: type[Exception]) -> None:
        self._endpoint = endpoint
        self._client = client
        self._sdk_error = sdk_error
        self._provider = prices.provider_at(endpoint.url)
        self._tools: tuple[object, bytes] = None, b""

    @property
    def priced(self) -> bool:
        return self._usage(1, 1, 0, 0).cost_usd is not None

    @property
    def window(self) -> int | None:
        """The context in tokens, if it is known."""
        return prices.context_window(self._endpoint.model, self._provider)

    @abstractmethod
    def _body(self, request: Request, origin: str) -> Json: ...

    def _bound_to(self, request: Request) -> list[object]:
        """What must be the same for a reply's reasoning to be accepted back."""
        return [self._endpoint.api, self._endpoint.model]

    async def reply(self, request: Request, alive: Callable[[], None]) -> Reply:
        origin = digest(self._bound_to(request))
        content = self._encode({"model": self._endpoint.model, "stream": True, **self._body(request, origin)})
        reader = self.reader()
        usage = Usage()
        try:
            try:
                try:
                    await self._stream(content, reader, alive)
                finally:
                    usage = self._usage(*reader.tokens(), searches=reader.searches())
                return replace(reader.reply(), usage=usage, origin=origin)
            except _WRONG_SHAPE as error:
                raise ModelError("unavailable", f"The reply could not be read: {error!r:.200}") from error
        except ModelError as error:
            raise self._explained(error, usage) from None

    async def aclose(self) -> None:
        await self._client.close()

    def _encode(self, body: Json) -> bytes:
        """Encode a request, reusing the encoded tools: they are large and seldom change."""
        if (tools := body.pop("tools", None)) != self._tools[0]:
            self._tools = tools, b"" if tools is None else b',"tools":' + _json(tools)
        return b"%b%b}" % (_json(body)[:-1], self._tools[1])

    async def _stream(self, content: bytes, reader: Reader, alive: Callable[[], None]) -> None:
        try:
            response = await self._client.post(
                self.path, content=content, cast_to=httpx2.Response, stream=True
            )
            try:
                await _read(response, reader, alive)
            finally:
                await response.aclose()
        except (self._sdk_error, *_BROKEN_CONNECTION) as error:
            if (answer := getattr(error, "response", None)) is not None and not answer.is_success:
                raise failure(getattr(error, "body", None), answer.status_code, answer.headers) from None
            if not reader.finished:
                cause = error.__cause__ or error
                words = one_line(str(cause)) or type(cause).__name__
                raise ModelError("unavailable", f"The connection failed: {words}") from None

    def _usage(self, *counts: int | None, searches: int = 0) -> Usage:
        taken, given, read, written = (min(max(int(count or 0), 0), _MAX_TOKENS) for count in counts)
        if not taken and not given:
            return Usage()
        cost = prices.price(
            self._endpoint.model,
            provider=self._provider,
            input_tokens=taken,
            output_tokens=given,
            cache_read_tokens=read,
            cache_write_tokens=written,
            searches=searches,
        )
        return Usage(taken, given, cost)

    def _explained(self, error: ModelError, usage: Usage) -> ModelError:
        endpoint = self._endpoint
        message = f"{endpoint.model} at {endpoint.host}: {error}"
        if len(endpoint.key) >= 12:  # Some servers quote the key. A shorter one is a placeholder.
            message = message.replace(endpoint.key, f"[{endpoint.variable}]")
        advice = {
            "credentials": f" Check {endpoint.variable or 'OPENAI_API_KEY'}.",
            "context_overflow": " Split the task, or use a model with a larger context.",
        }
        explained = ModelError(error.code, message + advice.get(error.code, ""), error.retry_after)
        explained.usage, explained.overloaded = usage, error.overloaded
        return explained


async def _read(response: httpx2.Response, reader: Reader, alive: Callable[[], None]) -> None:
    parser = EventParser()
    start = b""
    size = 0
    async for chunk in response.aiter_bytes():
        alive()
        start = start or chunk
        if (size := size + len(chunk)) > STREAM_BYTES:
            raise ModelError("bad_reply", f"The reply passed the limit of {STREAM_BYTES // 2**20} MiB.")
        for event in parser.feed(chunk):
            if event.get("error") or event.get("type") == "error":
                raise failure(event)
            reader.take(event)
    if reader.finished:
        return
    if start.lstrip().startswith((b"{", b"<")):
        words = one_line(start.decode(errors="replace"))
        raise ModelError("bad_reply", f"Expected a stream of events, so check the base URL. Got: {words}")
    raise ModelError("unavailable", "The stream ended before the reply did.")


def _json(value: object) -> bytes:
    # "replace" handles lone surrogates, which models do emit and no API accepts.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]


def tool_call(given_id: str | None, name: str | None, arguments: object, earlier: list[ToolCall]) -> ToolCall:
    """A call with a unique id, even if the server omitted or repeated one."""
    if not given_id or any(call.id == given_id for call in earlier):
        given_id = f"call_{secrets.token_hex(8)}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return ToolCall(str(given_id), str(name or "unnamed"), text)


def sendable_arguments(call: ToolCall) -> str:
    """Servers parse the arguments of earlier calls again, and refuse a request in which that fails."""
    return call.arguments if call.parsed() else "{}"
