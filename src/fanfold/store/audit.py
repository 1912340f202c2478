"""A run's record as JSON Lines, in which each line holds the hash of the one before."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from fanfold.core.errors import FanfoldError
from fanfold.core.secrets import Redactor, redact_values
from fanfold.core.values import Json
from fanfold.store.journal import reading
from fanfold.store.runs import RunFolder

FORMAT = 1

_EVENTS = {
    "RunOpened": "open",
    "Spawned": "spawn",
    "Called": "call",
    "Denied": "denial",
    "Mailed": "message",
    "Collected": "collect",
    "TurnBegan": "turn",
    "Decided": "decision",
    "Cleared": "plan",
    "Approved": "approval",
    "Excused": "excuse",
    "Tested": "test",
    "Reviewed": "review",
    "Proposed": "push",
    "Landed": "landing",
    "Rewound": "rewind",
    "Ended": "end",
    "RunClosed": "close",
    "Applied": "apply",
}
_LINE = re.compile(rb'(\{"line":([1-9][0-9]{0,15}),"prev":"([0-9a-f]{64})",.*),"hash":"([0-9a-f]{64})"\}')
_SEAL = re.compile(rb'\{"line":[0-9]+,"prev":"[0-9a-f]+","event":"seal"')
_NO_LINE = "0" * 64

# The variable that held a secret may be gone by the time of an export, so these are found by pattern.
_SECRETS = re.compile(
    r"""
    -----BEGIN[A-Z ]{1,20}PRIVATE\ KEY-----.*?(?:-----END[A-Z ]{1,20}PRIVATE\ KEY-----|\Z)
    | (?:(?<![\w-])|(?<=\\[nt]))
      (?: (?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|AIza|hf_|npm_|pypi-)[\w-]{20,}
        | A[KS]IA[A-Z0-9]{16}
        | eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]* )
    | (?P<scheme> \bBearer\ | (?i:authorization):\ (?:Basic|token)\ ) [\w.~+/=-]{8,}
    | (?P<user> ://[^\s/:@]{0,100}: ) [^\s/@]{1,200} (?=@)
    | (?P<name> (?i:api[_-]?key|access[_-]?key|secret[_-]?key|token|secret|passw(?:or)?d)
                \\?["']? (?:=|\ =\ (?=\\?["'])|:\ ?) \\?["']?
              | --(?:password|token|api-key|secret)\ \\?["']? )
      (?![\[$]) [^\s"'\\&;,()]{8,}
    """,
    re.VERBOSE | re.DOTALL,
)


class Tampered(FanfoldError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__("audit_broken", f"Line {line} {problem}.")
        self.line = line


@dataclass(frozen=True, slots=True)
class Chain:
    lines: int
    hash: str
    """The last line's hash, which depends on every other line."""


def export(run: RunFolder, write: Callable[[bytes], object]) -> Chain:
    """Blocks. A live run is exported as far as it has come."""
    return write_chain(_records(run), write)


def write_chain(records: Iterable[Json], write: Callable[[bytes], object]) -> Chain:
    """Ends with a `seal` record, so that a truncated file does not verify."""
    chain = Chain(0, _NO_LINE)

    def add(record: Json) -> Chain:
        fields = {"line": chain.lines + 1, "prev": chain.hash, **record}
        head = json.dumps(fields, separators=(",", ":")).encode().removesuffix(b"}")
        digest = hashlib.sha256(head).hexdigest()
        write(head + f',"hash":"{digest}"}}\n'.encode())
        return Chain(chain.lines + 1, digest)

    for record in records:
        chain = add(record)
    return add({"event": "seal"})


def verify(lines: Iterable[bytes]) -> Chain:
    """Raises `Tampered` for the first line that is not as it was written. Line ends and a BOM may differ."""
    chain, sealed = Chain(0, _NO_LINE), False
    rest = (line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") for line in lines)
    for number, line in enumerate(rest, 1):
        if sealed:
            raise Tampered(number, "was added after the seal")
        if not (match := _LINE.fullmatch(line)):
            raise Tampered(number, "was edited or added: it is not a line of an audit in UTF-8")
        if hashlib.sha256(match[1]).hexdigest().encode() != match[4]:
            raise Tampered(number, "was edited: it does not match its hash")
        if (written_as := int(match[2])) != number:
            raise Tampered(number, _misplaced(number, written_as, rest))
        if match[3].decode() != chain.hash:
            raise Tampered(max(1, chain.lines), "or the next was replaced: their hashes do not join")
        chain, sealed = Chain(number, match[4].decode()), bool(_SEAL.fullmatch(match[1]))
    if not sealed:
        raise Tampered(chain.lines + 1, "was removed, with any after it: the file ends without its seal")
    return chain


def _misplaced(number: int, written_as: int, rest: Iterator[bytes]) -> str:
    if written_as < number:
        return f"was added: it repeats line {written_as}"
    for later, line in enumerate(rest, number + 1):
        if line.startswith(b'{"line":%d,' % number):
            return f"was reordered: it is now line {later}"
    return f"was removed: line {written_as} stands in its place"


def _records(run: RunFolder) -> Iterator[Json]:
    yield {"event": "audit", "format": FORMAT, "run": run.run}
    by_value, names = Redactor(), dict[str, str]()

    def redact(text: str) -> str:
        return _SECRETS.sub(_mark, by_value(text))

    with reading(run.journal) as database:
        for kind, body in database.execute("SELECT kind, body FROM events ORDER BY seq"):
            if kind not in _EVENTS:
                continue
            fields = json.loads(body)
            if kind == "Spawned":
                names[fields["agent"]] = fields["name"]
            elif "agent" in fields:
                fields = {"agent": fields["agent"], "name": names.get(fields["agent"]), **fields}
            elif kind == "RunOpened":  # Its settings may hold `--agents`, with the headers of MCP servers.
                fields = {key: fields[key] for key in ("at", "folder", "base") if key in fields}
            at = datetime.fromtimestamp(float(fields.pop("at", 0)), UTC).isoformat(timespec="milliseconds")
            yield {"event": _EVENTS[kind], "at": at, **redact_values(fields, redact)}


def _mark(match: re.Match[str]) -> str:
    return f"{match['scheme'] or match['user'] or match['name'] or ''}[redacted]"
