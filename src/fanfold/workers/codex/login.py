"""Codex's ChatGPT login: where it is saved, how agents are kept from renewing it, and how it is renewed."""

import base64
import json
import subprocess
import threading
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from fanfold.core.values import Json, Reason
from fanfold.workers.agent_cli.login import RENEWAL_SECONDS, Login, Token
from fanfold.workers.codex.events import codex_home

_UNDATED_SECONDS = 8 * 86_400  # Codex renews a token with no date of its own after this long.
_QUIET_SECONDS = 1.0


class CodexLogin(Login):
    """An agent reads the saved login, also one that is replaced while it works."""

    program = "codex"
    log_in = "codex login"
    # No request can be sent to this URL. After a 401, Codex reports nothing but that, quoting it.
    env = {"CODEX_REFRESH_TOKEN_URL_OVERRIDE": "fanfold:unauthorized-until-renewed"}  # noqa: RUF012

    def folder(self) -> Path:
        return codex_home()

    def saved(self) -> Token | None:
        """None also for a login in the system's keyring, which is renewed once it has been refused."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            login = json.loads((codex_home() / "auth.json").read_bytes())
            if login["tokens"]["refresh_token"]:
                return Token(login["tokens"]["access_token"], _expiry(login))
        return None

    def may_be_unreadable(self) -> bool:
        with suppress(OSError, ValueError):
            config = tomllib.loads((codex_home() / "config.toml").read_text("utf-8"))
            return config.get("cli_auth_credentials_store") in ("keyring", "auto")
        return False

    def renew(self, stale: Token | None) -> Reason | None:
        with self._app_server() as ask:
            # It renews a token that is due as it starts, and would renew that again if told to.
            answer = ask("account/read", {"refreshToken": False})
            if self.saved() == stale:
                answer = ask("account/read", {"refreshToken": True})
            # A short-lived token is renewed by each request of its start. None may be cut off.
            last = stale
            while (saved := self.saved()) and saved != last and saved.expires_at < time.time() + self.margin:
                last = saved
                time.sleep(_QUIET_SECONDS)
        if saved != stale:
            return None
        match answer:
            case {"result": {"account": None}}:
                return self.refused()
            case {"result": _} if not stale:
                return None
        return self.unreachable()

    @contextmanager
    def _app_server(self) -> Iterator[Callable[[str, Json], Json]]:
        argv = [*self.command, "app-server", "-c", "features.apps=false", "-c", "features.plugins=false"]
        with subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
        ) as server:

            def ask(method: str, params: Json) -> Json:
                assert server.stdin
                assert server.stdout
                with suppress(BrokenPipeError):
                    request = {"id": method, "method": method, "params": params}
                    server.stdin.write(f"{json.dumps(request)}\n".encode())
                for line in server.stdout:
                    with suppress(ValueError, TypeError):
                        if (answer := dict(json.loads(line))).get("id") == method:
                            return answer
                return {}

            limit = threading.Timer(RENEWAL_SECONDS, server.terminate)
            limit.daemon = True
            limit.start()
            ask("initialize", {"clientInfo": {"name": "fanfold", "version": "1"}})
            yield ask
            server.communicate()


def _expiry(login: Json) -> float:
    with suppress(ValueError, LookupError, TypeError):
        claims = login["tokens"]["access_token"].split(".")[1]
        return float(json.loads(base64.urlsafe_b64decode(f"{claims}=="))["exp"])
    return datetime.fromisoformat(login["last_refresh"]).timestamp() + _UNDATED_SECONDS
