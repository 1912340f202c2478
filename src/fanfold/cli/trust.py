import os
import sys
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from fanfold.cli.output import print_json, say, warn
from fanfold.core.errors import UsageError

if TYPE_CHECKING:
    from fanfold.trust.record import Request, Trust


def command(
    *, yes: Annotated[bool, Parameter(alias="-y")] = False, revoke: bool = False, json: bool = False
) -> int:
    """
    Parameters
    ----------
    yes
        Allow what is shown, without asking.
    revoke
        Forget all that this project was trusted with.
    json
        Print the requests as JSON. It allows them only with --yes.
    """
    from fanfold.trust.record import Trust

    if yes and revoke:
        raise UsageError("bad_usage", "Give --yes or --revoke, not both.")
    if _under_a_run():
        raise UsageError("inside_a_run", "A run's check or setup may not trust a project. Only you may.")
    trust = Trust(Path.cwd())
    if revoke:
        trust.revoke()
    # Revoking must work even if the project's files cannot be read.
    requests = [] if revoke else _requests(trust)
    if json:
        if yes:
            trust.grant(requests)
        trusted = not (revoke or trust.lacking(requests))
        entries = [_entry(each, trust) for each in requests]
        print_json({"project": str(trust.project), "trusted": trusted, "requests": entries})
    elif revoke:
        say(f"{trust.project} is no longer trusted.")
    else:
        return _review(trust, requests, yes=yes)
    return 0


def ask_to_trust() -> bool:
    """Show what a refused command needs, and ask the user to allow it. False without a terminal."""
    from fanfold.trust.record import Trust

    if not _has_terminal() or _under_a_run():
        return False
    trust = Trust(Path.cwd())
    if not (requests := trust.lacking([*trust.last_refused(), *_requests(trust)])):
        return False
    _show(trust, requests, warn)
    if allowed := _confirmed():
        trust.grant(requests)
    return allowed


def _review(trust: "Trust", requests: Sequence["Request"], *, yes: bool) -> int:
    _show(trust, requests, say)
    if all(map(trust.covers, requests)):
        return 0
    if yes or (_has_terminal() and _confirmed()):
        trust.grant(requests)
        say("Trusted. To take it back: fanfold trust --revoke")
        return 0
    if trust.lacking(requests):
        raise UsageError("untrusted", "Nothing was trusted. To allow all of the above: fanfold trust --yes")
    return 0


def _requests(trust: "Trust") -> list["Request"]:
    from fanfold.flows.config import read_gateway
    from fanfold.flows.trust import project_requests
    from fanfold.gateway.config import Config
    from fanfold.gateway.trust import gateway_requests

    folder = Path.cwd()
    found = [*project_requests(folder), *gateway_requests(folder, read_gateway(folder, Config), {})]
    found = sorted([*found, *trust.last_refused()], key=lambda each: each.needed)
    return list({(each.digest(), each.amount): each for each in found}.values())


def _entry(request: "Request", trust: "Trust") -> dict[str, object]:
    return {
        "file": request.place(trust.project),
        "key": request.key,
        "value": request.value,
        "effect": request.effect,
        "needed": request.needed,
        "trusted": trust.covers(request),
    }


def _show(trust: "Trust", requests: Sequence["Request"], write: Callable[[str], None]) -> None:
    from fanfold.trust.record import shown

    def section(needed: bool) -> list[str]:
        lines = []
        chosen = sorted((each for each in requests if each.needed == needed), key=lambda each: each.file)
        for file, group in groupby(chosen, lambda each: each.place(trust.project)):
            lines.append(f"  {file}")
            for each in group:
                mark = "✓" if trust.covers(each) else "?"
                lines.append(f"    {mark} {shown(each.key)} = {each.value}  ({each.effect})")
        return lines

    now, later = section(needed=True), section(needed=False)
    heading = "asks for:" if now else "asks for nothing beyond your own settings."
    write("\n".join([f"{shown(str(trust.project))} {heading}", *now]))
    if later:
        write("\n".join(["Under another --isolation, it would need trust for:", *later]))


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def _confirmed() -> bool:
    print("Trust it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _under_a_run() -> bool:
    """Whether a check or setup started this process. An agent's shell has no `trust` command at all."""
    from fanfold.executor.commands import CHECKING
    from fanfold.store.home import home

    return os.environ.get(CHECKING) == str(home())
