"""A stand-in for the Claude and ChatGPT subscription services, which the real agent CLIs log in to.

It is an HTTPS proxy on loopback that answers for the vendors' hosts itself, and passes model calls on to a
`ScriptedModel`. It is as strict as the services: tokens expire, a refresh token works once, and using one
twice ends the login.
"""

import asyncio
import base64
import json
import secrets
import socket
import ssl
import threading
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qsl

import aiohttp
import pytest
import trustme
from aiohttp import web

from fanfold.testing import ScriptedModel

HOSTS = (
    *("api.anthropic.com", "platform.claude.com", "claude.ai", "console.anthropic.com"),
    *("chatgpt.com", "auth.openai.com", "api.openai.com"),
)


class Account:
    """One user's login and plan. A test sets the public fields as it goes."""

    def __init__(self, home):
        self.home = home
        self.lifetime = 8 * 3600
        """Seconds that a new access token is good for."""
        self.resets_at = None
        """Until this time the plan is spent. With `math.inf` it is spent, and no reset is told."""
        self.claim = "five_hour"
        self.overage = False
        """Past the plan, calls are answered and billed."""
        self.status = None
        """Every model call gets this HTTP status, as in an outage."""
        self.refusal = None
        """Every model call gets this `(status, body, headers)`."""
        self.renewal_status = None
        """Every renewal gets this HTTP status."""
        self.at_renewal = lambda point: None
        """Called in a thread when a renewal is "received", and again when the token is "spent"."""
        self.renewals = self.reuses = self.expired_calls = self.limited_calls = self.billed_calls = 0
        self._expiry = {}
        self.refresh_token = None
        self._spent = set()

    def log_in(self, expires_in=8 * 3600):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(self._login(self._issue(expires_in))))
        self.file.chmod(0o600)

    def expire(self):
        """Refuse every access token so far, whatever its own date says."""
        self._expiry.clear()

    @property
    def logged_in(self):
        """Whether the saved login can still be renewed."""
        return bool(self.refresh_token) and self.refresh_token in self.file.read_text()

    def _issue(self, lifetime):
        expiry = time.time() + lifetime
        access, self.refresh_token = self._access_token(expiry), f"refresh-{secrets.token_hex(16)}"
        self._expiry[access] = expiry
        return {"access_token": access, "refresh_token": self.refresh_token, "expires_in": lifetime}

    async def renew(self, http):
        text = await http.text()
        token = (json.loads(text) if text.startswith("{") else dict(parse_qsl(text))).get("refresh_token")
        await asyncio.to_thread(self.at_renewal, "received")
        if self.renewal_status:
            return web.Response(status=self.renewal_status)
        if token in self._spent:
            self.reuses += 1
            self.refresh_token = None
        if not token or token != self.refresh_token:
            return self._refuse_renewal()
        self._spent.add(token)
        self.renewals += 1
        tokens = self._issue(self.lifetime)
        await asyncio.to_thread(self.at_renewal, "spent")
        return web.json_response(self._renewed(tokens))

    def admit(self, http):
        """The refusal of a model call, or else the headers of its answer."""
        if (refusal := self._turn_away(http)) is not None:
            return refusal
        if self.refusal:
            status, body, headers = self.refusal
            return web.json_response(body, status=status, headers=headers)
        if not (self.resets_at and time.time() < self.resets_at):
            return {}
        reset = int(self.resets_at) + 1 if self.resets_at < 2**40 else None
        if self.overage:
            self.billed_calls += 1
            return self._overage_headers(reset)
        self.limited_calls += 1
        return self._refuse_call(reset)

    def _turn_away(self, http):
        if self.status:
            return web.Response(status=self.status, text="upstream connect error")
        if self._expiry.get(http.headers.get("Authorization", "").removeprefix("Bearer "), 0) < time.time():
            self.expired_calls += 1
            return self._error(401, "authentication_error", "OAuth token has expired.", code="token_expired")
        return None

    def _error(self, status, kind, message, headers=None, **more):
        body = {"type": "error", "error": {"type": kind, "message": message, **more}}
        return web.json_response(body, status=status, headers=headers)


class ClaudeAccount(Account):
    @property
    def file(self):
        return self.home / ".claude/.credentials.json"

    def _access_token(self, expiry):
        return f"sk-ant-oat01-{secrets.token_hex(24)}"

    def _login(self, tokens):
        login = {
            "accessToken": tokens["access_token"],
            "refreshToken": tokens["refresh_token"],
            "expiresAt": int((time.time() + tokens["expires_in"]) * 1000),
            "scopes": ["user:inference", "user:profile", "user:mcp_servers"],
            "subscriptionType": "max",
        }
        return {"claudeAiOauth": login}

    def _renewed(self, tokens):
        return tokens | {"token_type": "Bearer", "scope": "user:inference user:profile user:mcp_servers"}

    def _refuse_renewal(self):
        return web.json_response({"error": "invalid_grant", "error_description": "Not found"}, status=400)

    def _limit_headers(self, reset, **more):
        said = {"status": "rejected", "representative-claim": self.claim, "reset": reset, **more}
        return {f"anthropic-ratelimit-unified-{name}": str(value) for name, value in said.items() if value}

    def _overage_headers(self, reset):
        return self._limit_headers(reset, **{"overage-status": "allowed", "overage-in-use": "true"})

    def _refuse_call(self, reset):
        words = "This request would exceed your account's rate limit. Please try again later."
        return self._error(429, "rate_limit_error", words, self._limit_headers(reset))


class ChatGPTAccount(Account):
    ID = "00000000-0000-4000-8000-000000000001"

    @property
    def file(self):
        return self.home / ".codex/auth.json"

    def workspaces(self, http):
        routing = {"workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"}
        listed = {"accounts": [{"id": self.ID, "plan_type": "pro", "structure": "personal", **routing}]}
        refusal = self._turn_away(http)
        return web.json_response(listed) if refusal is None else refusal

    def _access_token(self, expiry):
        claims = {
            "exp": int(expiry),
            "jti": secrets.token_hex(8),
            "email": "tester@example.com",
            "https://api.openai.com/auth": {"chatgpt_plan_type": "pro", "chatgpt_account_id": self.ID},
        }
        parts = (json.dumps({"alg": "none"}), json.dumps(claims), "unsigned")
        return ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)

    def _login(self, tokens):
        kept = {name: value for name, value in self._renewed(tokens).items() if name.endswith("_token")}
        return {
            "auth_mode": "chatgpt",
            "last_refresh": datetime.now(UTC).isoformat(),
            "tokens": kept | {"account_id": self.ID},
        }

    def _renewed(self, tokens):
        return tokens | {"id_token": tokens["access_token"]}

    def _refuse_renewal(self):
        return self._error(401, "invalid_request_error", "Already used.", code="refresh_token_reused")

    def _limit_headers(self, reset):
        said = {"used-percent": 100, "window-minutes": 300, "reset-at": reset}
        return {f"x-codex-primary-{name}": str(value) for name, value in said.items() if value}

    def _overage_headers(self, reset):
        credits = {"has-credits": "True", "unlimited": "False", "balance": "250"}
        return self._limit_headers(reset) | {f"x-codex-credits-{name}": v for name, v in credits.items()}

    def _refuse_call(self, reset):
        words, headers = "The usage limit has been reached", self._limit_headers(reset)
        return self._error(429, "usage_limit_reached", words, headers, plan_type="pro", resets_at=reset)


class Subscription:
    """`claude` and `codex` are the two accounts. `asked` has the method, host and path of every request."""

    def __init__(self, model, home):
        self.model = model
        self.claude, self.codex = ClaudeAccount(home), ChatGPTAccount(home)
        self.asked = []
        self.routes = {}
        """More answers, as an aiohttp handler for the end of a path."""
        self.reachable = True
        """If not, connections are dropped, as when the network is down."""
        self._connections = set()
        self._authority = trustme.CA(key_type=trustme.KeyType.ECDSA)
        self._certificate = home / "stand-in-ca.pem"

    def __getitem__(self, program):
        return getattr(self, program)

    def __enter__(self):
        self._authority.cert_pem.write_to_path(self._certificate)
        proxy, site = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        self._site = site.getsockname()
        self.env = {
            "HTTPS_PROXY": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "NO_PROXY": "127.0.0.1,localhost",
            "NODE_EXTRA_CA_CERTS": str(self._certificate),
            "CODEX_CA_CERTIFICATE": str(self._certificate),
        }
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[proxy, site], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, *listeners):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(*listeners))

    async def _serve(self, proxy, site):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._authority.issue_cert(*HOSTS, key_type=trustme.KeyType.ECDSA).configure_cert(context)
        app = web.Application(client_max_size=2**25)
        app.router.add_route("*", "/{path:.*}", self._answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, site, ssl_context=context).start()
        server = await asyncio.start_server(self._tunnel, sock=proxy)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as self._client:
            await self._closing.wait()
        server.close()
        await runner.cleanup()

    async def _tunnel(self, reader, writer):
        async def copy(source, target):
            with suppress(OSError):
                while (data := await source.read(2**16)) and self.reachable:
                    target.write(data)
                    await target.drain()
            target.close()

        with suppress(OSError, EOFError, asyncio.CancelledError):
            await reader.readuntil(b"\r\n\r\n")
            if self.reachable:
                inner_reader, inner_writer = await asyncio.open_connection(*self._site)
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))
        writer.close()

    async def _answer(self, http):
        self.asked.append((http.method, http.host, http.path))
        account = self.codex if http.host.endswith(("chatgpt.com", "openai.com")) else self.claude
        for end, handler in self.routes.items():
            if http.path.endswith(end):
                return await handler(http)
        if http.path.endswith("/oauth/token"):
            return await account.renew(http)
        if http.path.endswith("/accounts/check"):
            return self.codex.workspaces(http)
        if http.path.endswith("/responses") and http.method == "GET":
            return web.Response(status=426)  # Codex then leaves WebSockets for HTTP at once.
        if not http.path.endswith(("/v1/messages", "/responses")):
            return web.Response(status=404)
        if isinstance(headers := account.admit(http), web.Response):
            return headers
        url = f"{self.model.url}/v1/{http.path.rpartition('/')[2]}"
        given = {"User-Agent": http.headers.get("User-Agent", ""), "Content-Type": "application/json"}
        async with self._client.post(url, data=await http.read(), headers=given) as reply:
            body = await reply.read()
        return web.Response(status=reply.status, body=body, content_type=reply.content_type, headers=headers)


@pytest.fixture
def subscribed(agent_env):
    """`subscribed(script)` starts the services and logs both CLIs in. Its `environment` is a whole one.

    That holds no key and no base URL, and the CLIs have their default settings.
    """
    with ExitStack() as stack:

        def start(script, **options):
            model = stack.enter_context(ScriptedModel(script, **options))
            ours = (*model.env, "DISABLE_ERROR_REPORTING", "DISABLE_TELEMETRY")
            env = {name: value for name, value in agent_env(model).items() if name not in ours}
            home = Path(env["HOME"])
            (home / ".codex/config.toml").unlink()
            service = stack.enter_context(Subscription(model, home))
            service.environment = env | service.env
            service.claude.log_in()
            service.codex.log_in()
            return service

        yield start
