"""Which tools an agent may use, in the native tools' names, whichever worker runs it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

AGENT = "Agent"
"""Stands for every delegation tool. Its patterns are names of roles."""

TOOLS = ("Read", "Write", "Edit", "Glob", "Grep", "Bash", "WebFetch", "WebSearch", AGENT)
WRITES = ("Write", "Edit")
CHANGING = (*WRITES, "Bash")
MCP = "mcp__"


@dataclass(frozen=True, slots=True)
class Rule:
    """`Read`, `Bash(git diff:*)`, `Edit(src/**)`, `WebFetch(domain:x.org)`, `Agent(tester)` or `mcp__db`."""

    tool: str
    """It may hold `*`. An MCP server's name alone stands for all its tools."""

    pattern: str | None = None

    def __str__(self) -> str:
        return self.tool if self.pattern is None else f"{self.tool}({self.pattern})"

    def names(self, tool: str) -> bool:
        if (self.tool, tool) == ("Edit", "Write") and self.pattern:
            return True  # An `Edit` pattern is about every way to change a file.
        whole_server = self.tool.startswith(MCP) and "__" not in self.tool.removeprefix(MCP)
        return fnmatchcase(tool, f"{self.tool}__*" if whole_server else self.tool)


@dataclass(frozen=True, slots=True)
class ToolList:
    """One role's limits. A denial wins. With `allowed` None, whatever is not denied is allowed."""

    allowed: tuple[Rule, ...] | None = None
    denied: tuple[Rule, ...] = ()

    def allowing(self, tool: str) -> list[str | None]:
        """The patterns under which `tool` is allowed. None matches every call."""
        return [None] if self.allowed is None else [r.pattern for r in self.allowed if r.names(tool)]

    def denying(self, tool: str) -> list[str | None]:
        return [rule.pattern for rule in self.denied if rule.names(tool)]


@dataclass(frozen=True, slots=True)
class Rights:
    """A call must pass every list: those inherited from parents, and lastly its own role's."""

    lists: tuple[ToolList, ...] = ()

    def offers(self, tool: str) -> bool:
        """Whether any call of `tool` could be allowed."""
        return all(each.allowing(tool) and None not in each.denying(tool) for each in self.lists)

    def frees(self, tool: str) -> bool:
        """Whether every call of `tool` is allowed."""
        return all(None in each.allowing(tool) and not each.denying(tool) for each in self.lists)

    @property
    def limited(self) -> bool:
        return any(each != ToolList() for each in self.lists)

    @property
    def patterned(self) -> bool:
        """Whether a call's arguments can matter, for a tool other than `Agent`."""
        return any(self.offers(tool) and not self.frees(tool) for tool in TOOLS if tool != AGENT)
