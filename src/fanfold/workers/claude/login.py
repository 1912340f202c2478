"""Claude Code's subscription login: where it is saved, how an agent gets it, and how it is renewed."""

import getpass
import hashlib
import json
import os
import subprocess
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path

from fanfold.core.values import Reason
from fanfold.workers.agent_cli.login import (
    RENEWAL_SECONDS,
    Login,
    Token,
    refusing_server,
    without_proxy_for_loopback,
)
from fanfold.workers.agent_cli.model_access import ON_AWS, ON_AZURE, ON_GOOGLE

LOGIN_TOKEN = "CLAUDE_CODE_OAUTH_TOKEN"
CLOUDS = {
    **dict.fromkeys(("BEDROCK", "MANTLE", "ANTHROPIC_AWS"), ON_AWS),
    **dict.fromkeys(("VERTEX", "ANTHROPIC_GOOGLE_CLOUD"), ON_GOOGLE),
    "FOUNDRY": ON_AZURE,
}
_KEYCHAIN_SECONDS = 20


def claude_home() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


class ClaudeLogin(Login):
    """An agent gets the access token in a variable. Claude Code then leaves the saved login alone."""

    program = "claude"
    log_in = "claude auth login"
    secret = LOGIN_TOKEN

    def folder(self) -> Path:
        return claude_home()

    def saved(self) -> Token | None:
        if os.environ.get(LOGIN_TOKEN):
            return None  # It takes precedence, and is not renewed.
        with suppress(OSError, ValueError, LookupError, TypeError):
            text = _from_keychain() or (claude_home() / ".credentials.json").read_bytes()
            login = json.loads(text)["claudeAiOauth"]
            env = {
                LOGIN_TOKEN: login["accessToken"],
                "CLAUDE_CODE_OAUTH_SCOPES": " ".join(login.get("scopes") or ()) or None,
                # The plan decides the default model.
                "CLAUDE_CODE_SUBSCRIPTION_TYPE": login.get("subscriptionType"),
                "CLAUDE_CODE_RATE_LIMIT_TIER": login.get("rateLimitTier"),
            }
            if login["accessToken"] and login["refreshToken"]:
                return Token(login["accessToken"], login["expiresAt"] / 1000, env)
        return None

    def may_be_unreadable(self) -> bool:
        return sys.platform == "darwin"

    def renew(self, stale: Token | None) -> Reason | None:
        """Claude Code renews a token that is due before a model call, and any other after a 401."""
        seen = [stale.value] if stale else []

        def status_for(token: str) -> int:
            seen.append(token)
            return 401 if token == seen[0] else 400

        with refusing_server(status_for) as url:
            env = {"ANTHROPIC_BASE_URL": url, "CLAUDE_CODE_MAX_RETRIES": "1", **without_proxy_for_loopback()}
            env |= {f"CLAUDE_CODE_USE_{cloud}": "0" for cloud in CLOUDS}  # These have other addresses.
            argv = [
                *(*self.command, "-p", "--tools", "", "--strict-mcp-config", "--no-session-persistence"),
                *(
                    "--settings",
                    json.dumps({"disableAllHooks": True, "disableClaudeAiConnectors": True, "env": env}),
                ),
            ]
            subprocess.run(argv, input=b".", capture_output=True, timeout=RENEWAL_SECONDS, check=False)
        saved = self.saved()
        if saved != stale if saved else len(set(seen)) > 1:
            return None
        # It deletes a login that the service has refused.
        return self.unreachable() if saved else self.refused()


def _from_keychain() -> bytes | None:
    """Claude Code writes the item with `security`, which may therefore read it without asking."""
    if sys.platform != "darwin":
        return None
    service = "Claude Code-credentials"
    if folder := os.environ.get("CLAUDE_CONFIG_DIR"):
        service += f"-{hashlib.sha256(unicodedata.normalize('NFC', folder).encode()).hexdigest()[:8]}"
    argv = ["security", "find-generic-password", "-a", getpass.getuser(), "-s", service, "-w"]
    try:
        return subprocess.run(argv, capture_output=True, timeout=_KEYCHAIN_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
