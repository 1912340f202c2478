"""Whether a worker can enforce a role's limits. If it cannot, the task is refused."""

from fanfold.core.errors import UsageError
from fanfold.core.protocols import Worker
from fanfold.core.role import Enforcement, Role, limits_of

_BY_THE_RUN = {
    "read-only": Enforcement("read-only", "a read-only sandbox, or else a tree whose changes are dropped")
}


def enforcement(worker: Worker, role: Role) -> list[Enforcement]:
    """One entry for each limit that `role` sets."""
    if not (limits := limits_of(role)):
        return []
    stated = worker.enforcement(role) if hasattr(worker, "enforcement") else ()
    known = _BY_THE_RUN | {entry.limit: entry for entry in stated}
    return [
        known.get(limit) or Enforcement(limit, "the worker does not say that it can", False)
        for limit in limits
    ]


def refuses(entry: Enforcement) -> bool:
    """Effort guards nothing, so a worker that cannot set it may still run the task."""
    return not entry.holds and entry.limit != "effort"


def check_limits(name: str, worker: Worker, role: Role) -> list[str]:
    """Raises `UsageError`, or returns notices."""
    lacking = [entry for entry in enforcement(worker, role) if not entry.holds]
    if refusals := [f"{entry.limit} ({entry.how})" for entry in lacking if refuses(entry)]:
        raise UsageError(
            "role_unenforced",
            f"The {name.partition(':')[0]} worker cannot enforce the limits of the role {role.name}: "
            f"{'; '.join(refusals)}. To see which worker can: fanfold roles {role.name!r}",
        )
    return [f"The effort of the role {role.name} is not applied: {entry.how}." for entry in lacking]
