"""The page: one HTML document, whose policy lets it run its own script and load nothing."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from string import Template

from fanfold.core.values import Json

# The scripts are joined in this order, and share one scope.
_SCRIPTS = (
    *("dom", "address", "source", "run", "heading", "tree", "spend", "queue"),
    *("diff", "comments", "grouped", "attention", "panel", "commands", "main"),
)


def page(record: Json | None = None) -> str:
    """With a `record`, a standalone export of that run. Without, the served page, which holds no data."""
    return Template(_asset("page.html")).substitute(
        policy=policy(served=record is None),
        style=_asset("style.css"),
        script=_script(),
        record=json.dumps(record, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"),
    )


def policy(*, served: bool) -> str:
    """Trusted types make the browser itself refuse to turn any string into markup."""
    rules = [
        "default-src 'none'",
        f"script-src {_digest(_script())}",
        f"style-src {_digest(_asset('style.css'))}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    ]
    return "; ".join([*rules, "connect-src 'self'"] if served else rules)


def _script() -> str:
    return "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
