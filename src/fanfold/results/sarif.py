"""Reads SARIF 2.1, the JSON in which static analysers report their findings."""

import json
from typing import Any
from urllib.parse import unquote

from fanfold.results.tally import Tally

_UNPARSED = {"invalid-syntax", "E999"}


def read(text: str, *, passed: bool) -> Tally:
    """Raises if it has another shape. Tools differ on whether a warning fails, so the exit code decides."""
    tally, runs = Tally(), json.loads(text)["runs"]
    harmless = ("none", "note", "warning") if passed else ("none", "note")
    tally.complete = bool(runs)
    for run in runs:
        driver = run.get("tool", {}).get("driver", {})
        tool, rules = str(driver.get("name", "sarif"))[:100], driver.get("rules") or []
        by_id = {rule.get("id"): rule for rule in rules}
        # No list of results, unlike an empty one, means that the tool did not get to look.
        tally.complete &= isinstance(run.get("results"), list) and all(
            each.get("executionSuccessful", True) for each in run.get("invocations") or []
        )
        for result in run.get("results") or []:
            name, index = (
                result.get("ruleId") or result.get("rule", {}).get("id"),
                result.get("ruleIndex", -1),
            )
            rule = by_id.get(name) or (rules[index] if 0 <= index < len(rules) else {})
            level = result.get("level") or rule.get("defaultConfiguration", {}).get("level", "warning")
            if level in harmless or _is_dismissed(result):
                continue
            name, (file, line) = str(name or rule.get("id", ""))[:200], _place(result, run)
            if name in _UNPARSED:
                tally.cannot_check(tool, file, line, _message(result, rule), hides_all=False)
            else:
                tally.finding(tool, file, line, name, _message(result, rule))
    return tally


def _is_dismissed(result: Any) -> bool:
    if result.get("kind", "fail") != "fail" or result.get("baselineState") == "absent":
        return True
    return any(each.get("status", "accepted") == "accepted" for each in result.get("suppressions") or ())


def _place(result: Any, run: Any) -> tuple[str, object]:
    place = (result.get("locations") or [{}])[0].get("physicalLocation", {})
    artifact = place.get("artifactLocation", {})
    if "uri" not in artifact and artifact.get("index", -1) >= 0:
        artifact = run["artifacts"][artifact["index"]].get("location", {})
    uri = artifact.get("uri", "")[:4_096]
    if "uriBaseId" in artifact and not uri.startswith(("/", "file:")):
        uri = run.get("originalUriBaseIds", {}).get(artifact["uriBaseId"], {}).get("uri", "")[:4_096] + uri
    path = "/" + uri.removeprefix("file:").lstrip("/") if uri.startswith("file:") else uri
    return unquote(path), place.get("region", {}).get("startLine")


def _message(result: Any, rule: Any) -> str:
    message = result.get("message", {})
    text = message.get("text") or rule.get("messageStrings", {}).get(message.get("id"), {}).get("text", "")
    text = str(text)[:1_000]
    for number, argument in enumerate(message.get("arguments", ())[:20]):
        text = text.replace(f"{{{number}}}", str(argument)[:200])[:1_000]
    return text
