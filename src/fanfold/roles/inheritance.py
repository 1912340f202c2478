"""What a child inherits from its parent: the roles allowed, the limits on tools, and the isolation."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from fanfold.core.names import slug
from fanfold.core.rights import AGENT, Rights, ToolList
from fanfold.core.role import LADDER, Hook, Role


@dataclass(frozen=True, slots=True)
class Ceiling:
    """The limits that an agent inherits from its ancestors, whatever its own role allows."""

    lists: tuple[ToolList, ...] = ()
    guards: tuple[Hook, ...] = ()

    def over(self, role: Role) -> Role:
        if self == Ceiling():
            return role
        hooks = tuple(dict.fromkeys(self.guards + role.hooks))
        return replace(role, rights=Rights(self.lists + role.rights.lists), hooks=hooks)


def may_start(parent: Rights, role: str) -> bool:
    return all(
        _among(role, each.allowing(AGENT)) and not _among(role, each.denying(AGENT)) for each in parent.lists
    )


def handed_on(parent: Role, ceiling: Ceiling, role: str) -> Ceiling:
    """A parent's own limits pass to its child, unless its role names the child's: `Agent(tester)`."""
    own = parent.rights.lists[len(ceiling.lists) :]
    if own and all(_among(role, [name for name in each.allowing(AGENT) if name]) for each in own):
        return ceiling
    lists = tuple(each for each in parent.rights.lists if each != ToolList())
    return Ceiling(lists, tuple(hook for hook in parent.hooks if hook.moment == "before"))


def stronger(floor: str | None, asked: str | None) -> str | None:
    """`asked` if it is known to confine more than `floor`. None is the default level."""
    ranks: dict[str | None, int] = {None: LADDER.index("sandbox")}
    ranks.update((level, rank) for rank, level in enumerate(LADDER))
    return asked if asked and floor in ranks and ranks.get(asked, -1) >= ranks[floor] else floor


def _among(role: str, patterns: list[str | None]) -> bool:
    names = (name.strip() for pattern in patterns for name in (pattern or "*").split(","))
    return any(
        fnmatchcase(role.lower(), name.lower()) if "*" in name else slug(name) == slug(role) for name in names
    )
