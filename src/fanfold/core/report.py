"""A run's report: the JSON that `--json` prints."""

from dataclasses import asdict

from fanfold.core.accounts import awaited
from fanfold.core.attention import Item, attention
from fanfold.core.state import RunState
from fanfold.core.text import one_line
from fanfold.core.values import Json, Receipt
from fanfold.core.waiting_for_user import needs


def receipt_json(receipt: Receipt) -> Json:
    fields = asdict(receipt)
    fields.update({key: list(fields[key]) for key in ("files", "checks", "flags", "pages")})
    for check in fields["checks"]:
        check["failing"] = list(check["failing"])
    fields["resolved"] = [{**each, "lines": list(each["lines"])} for each in fields["resolved"]]
    if review := fields["review"]:
        review["findings"] = list(review["findings"])
        review["remarks"] = list(review["remarks"])
    return {"name": receipt.name, "id": receipt.id, "parent": receipt.parent, "ok": receipt.ok, **fields}


def item_json(item: Item) -> Json:
    fields = {name: getattr(item, name) for name in item.__slots__}
    lists = {name: list(fields[name]) for name in ("others", "failing", "paths")}
    return {**fields, **lists, "steps": [{"command": command, "what": what} for command, what in item.steps]}


def waits(state: RunState) -> list[Json]:
    """The limits and outages that agents are waiting out, the one that ends first at the front."""
    return [
        {
            "provider": hold.provider,
            "code": hold.reason.code,
            "until": hold.until,
            "text": one_line(f"waiting for {awaited(hold)}"),
        }
        for hold in state.holds
    ]


def report(state: RunState) -> Json:
    red = state.still_failing
    return {
        "run": state.run or None,
        "status": state.status,
        "reason": asdict(state.reason) if state.reason else None,
        "needs": needs(state),
        "attention": [item_json(item) for item in attention(state)],
        "waits": waits(state),
        "base": state.opened.base,
        "branch": state.published.branch,
        "verified": state.verified,
        "still_failing": red and {"failed": red.failed, "failing": list(red.failing)},
        "value": state.value,
        "pull_requests": [proposal.url for proposal in state.proposals.values()],
        "usage": asdict(state.total.usage),
        "notices": [notice.text for notice in state.notices],
        "tasks": [receipt_json(agent.receipt()) for agent in state.ordered()],
    }
