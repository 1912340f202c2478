"""OpenCode's login with a provider: where it is saved, how an agent gets it, and how it is renewed."""

import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fanfold.core.values import Json, Reason
from fanfold.workers.agent_cli.login import (
    RENEWAL_SECONDS,
    Login,
    Token,
    refusing_server,
    without_proxy_for_loopback,
)

LOGINS = "OPENCODE_AUTH_CONTENT"
_NEVER = 2**52


@dataclass
class OpenCodeLogin(Login):
    """An agent gets a copy of the logins in a variable, in which none has a refresh token or a date."""

    data: Path
    model: str
    """As PROVIDER/ID. With none, OpenCode may choose any provider, so the first login is taken."""

    program = "opencode"
    log_in = "opencode auth login"
    margin = 0
    secret = LOGINS
    launcher = ("/bin/sh", str(Path(__file__).with_name("without-logins.sh")))

    def folder(self) -> Path:
        return self.data

    def saved(self) -> Token | None:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration):
            logins = json.loads((self.data / "auth.json").read_bytes())
            login = logins[self._provider(logins)]
            if not os.environ.get(LOGINS):
                copy = logins | {
                    name: logins[name] | {"refresh": "", "expires": _NEVER} for name in _renewable(logins)
                }
                return Token(login["access"], login["expires"] / 1000, {LOGINS: json.dumps(copy)})
        return None

    def renew(self, stale: Token | None) -> Reason | None:
        """OpenCode renews a token before a model call if it has expired, and never otherwise."""
        if not stale or stale.expires_at > time.time():
            return self.refused()
        provider = self._provider(json.loads((self.data / "auth.json").read_bytes()))
        with refusing_server(lambda _: 400) as url:
            config = {
                "enabled_providers": [provider],
                "provider": {provider: {"options": {"baseURL": url}}},
                "agent": {"renewal": {"mode": "primary", "permission": {"*": "deny"}}},
                "snapshot": False,
            }
            env = {
                "OPENCODE_CONFIG_CONTENT": json.dumps(config),
                "OPENCODE_DB": str(Path("opencode.db").absolute()),
                "OPENCODE_DISABLE_AUTOUPDATE": "1",
                "PWD": str(Path.cwd()),
            }
            argv = [*self.command, "run", "--agent", "renewal", "--title", "renewal"]
            done = subprocess.run(
                [*argv, *(["--model", self.model] if self.model else [])],
                input=b".",
                env=os.environ | env | without_proxy_for_loopback(),
                capture_output=True,
                timeout=RENEWAL_SECONDS,
                check=False,
            )
        if self.saved() != stale:
            return None
        refused = any(f"refresh failed: {status}".encode() in done.stderr for status in (400, 401, 403))
        return self.refused() if refused else self.unreachable()

    def _provider(self, logins: Json) -> str:
        return next(name for name in _renewable(logins) if self.model.partition("/")[0] in (name, ""))


def _renewable(logins: Json) -> list[str]:
    """A login with no date is never renewed. Google's refresh token works any number of times."""
    dated = (name for name, login in logins.items() if login.get("type") == "oauth" and login.get("expires"))
    return [name for name in dated if name != "google"]
