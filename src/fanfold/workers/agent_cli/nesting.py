"""Whether a CLI's own sandbox can run inside fanfold's. Only bubblewrap allows that."""

from fanfold.core.errors import UsageError
from fanfold.core.protocols import Needs, Place
from fanfold.isolation.sandbox import SandboxIsolation


async def can_nest(program: str) -> bool:
    try:
        await SandboxIsolation().prepare(Needs(program=program, own_sandbox=True))
    except UsageError:
        return False
    return True


def is_sandboxed(place: Place) -> bool:
    """Whether fanfold's sandbox confines `place`. Only then may a CLI's own be turned off."""
    return getattr(place, "writable", None) is not None
