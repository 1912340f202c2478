"""Reads what `cargo test` prints."""

import re
from functools import cached_property

from fanfold.core.results import Result
from fanfold.results.tally import Status, Tally, excerpt

START = r"running \d{1,9} tests?$|error: (?:could not compile `|(?:doc)?test failed, to rerun pass )"
_HEADER = r" +(?:Running (?:unittests )?(.*)[/\\]deps[/\\](\w+)-[0-9a-f]{16}\b|Doc-tests (\S+)$)"
_TARGET = re.compile(f"^{_HEADER}", re.M)
_END = re.compile(
    r"\n(?:test result: \w+\. (?P<passed>\d{1,9}) passed; (?P<failed>\d{1,9}) failed; "
    r"(?P<skipped>\d{1,9}) ignored; (?P<measured>\d{1,9}) measured.*"
    rf"|(?P<error>error: (?:doc)?test failed, to rerun pass )|running \d+ tests?$|{_HEADER})",
    re.M,
)
_TEST = re.compile(
    r"test ([\w:#]+|\S+ - [^\n]{0,300}?\(line \d+\))(?: - (?:should panic|compile(?: fail)?))? +\.\.\. (.*)"
)
_DOC = re.compile(r"(\S+) - (.*)\(line (\d{1,9})\)")
_CAPTURED = re.compile(r"^---- (.+) stdout ----$", re.M)
_PANIC = re.compile(r"panicked at ([^\s:]+):\d+:\d+:?")
_FRAME = re.compile(r"^ +\d+: (.+)\n +at \./(\S+?):\d+", re.M)
_ERROR = re.compile(r"^error(?:\[\w+\])?: (.+)\n +--> (.+?):(\d+):\d+$", re.M)
_WENT_ON = re.compile(r"\nerror: \d+ targets? failed:")


class CargoTest:
    def __init__(self, text: str) -> None:
        self._text, self.tally = text, Tally()
        self._suite, self._has_failed, self._unnamed = "", False, 0

    def read(self, gap: int, start: int) -> int:
        """Reads one test binary's run, or one of cargo's errors. Returns where it ends."""
        before = self._text[gap:start]
        after = self._text.find("\n", start + 1)
        line = self._text[start + 1 : after]
        for where, crate, documented in _TARGET.findall(before):
            self._suite, self._has_failed = _suite(where.partition(" (")[0], crate, documented), False
        if line.startswith("running"):
            is_cargo = self._suite or self._has_totals
            return self._binary(int(line.split()[1]), after) if is_cargo else after
        if "could not compile" in line:
            errors = _ERROR.findall(before)
            for text, file, number in errors:
                self.tally.cannot_check("cargo", file, number, text, hides_all=True)
            if not errors and not self.tally.by_id:
                self.tally.stopped("cargo", line)
            return after
        if not self._has_failed:  # It crashed, or has a harness of its own.
            message = excerpt(self._text[start : start + 600])
            self.tally.add(Result(self._suite or "cargo", "failed", "suite", self._suite, message=message))
        if not self._goes_on and "doctest" not in line:
            self.tally.stopped("cargo", "The test binaries after a failed one run only with --no-fail-fast.")
        return after

    def _binary(self, planned: int, start: int) -> int:
        end = self._end(planned, start)
        body = self._text[start : end.start() if end else None]
        progress, _, details = body.partition("\nfailures:\n")
        statuses: dict[str, Status] = {}
        is_finished = bool(end and end["passed"])
        for name, rest in _TEST.findall(progress):
            if rest.startswith("ignored"):
                statuses[name] = "skipped"
            elif is_finished or rest in ("ok", "FAILED"):
                statuses[name] = "failed" if rest == "FAILED" else "passed"
        # This list holds even if tests print between a name and its outcome.
        for line in details.rpartition("\nfailures:\n")[2].split("\n"):
            if line.startswith("    "):
                statuses[line[4:]] = "failed"
        parts = _CAPTURED.split(details.rpartition("\nfailures:\n")[0])
        captured = dict(zip(parts[1::2], parts[2::2], strict=True))
        for name in sorted(statuses, key=_order):
            self._add(name, statuses[name], captured.get(name, ""))
        failed = list(statuses.values()).count("failed")
        self._has_failed = is_finished and failed > 0
        if not end or not is_finished:
            self.tally.complete &= bool(end and end["error"])
            return end.start() if end else len(self._text)
        if not self._suite and len(statuses) == failed:  # With -q, only their number shows a lost test.
            for _ in range(min(int(end["passed"]), progress.count("."))):
                self._unnamed += 1
                self._add(f"unnamed test {self._unnamed}", "passed", "")
        else:
            self.tally.complete &= len(statuses) == planned
        self.tally.complete &= failed == int(end["failed"])
        return end.end()

    def _end(self, planned: int, start: int) -> re.Match[str] | None:
        """The totals, or else what follows a binary that exited. A failure's output may quote either."""
        is_quoting, position = False, start
        for end in _END.finditer(self._text, start):
            is_quoting = is_quoting or self._text.find("\nfailures:\n", position, end.start()) >= 0
            position = end.start()
            if end["passed"]:
                total = sum(map(int, end.group("passed", "failed", "skipped", "measured")))
                if total == planned and (int(end["failed"]) or not is_quoting):
                    return end
            elif not is_quoting:
                return end
        return None

    def _add(self, name: str, status: Status, output: str) -> None:
        label, own, file, origin = f"{self._suite}::{name}".lstrip(":"), name.rpartition("::")[2], None, None
        if doc := _DOC.fullmatch(name):
            label, own, file = f"{doc[1]} - {doc[2].strip() or 'doc'}", doc[2].strip() or "doc", doc[1]
        if panic := _PANIC.search(output):
            frames = _FRAME.findall(output)
            output = (
                output[panic.start() :].partition("\nstack backtrace:")[0].partition("\nnote: run with")[0]
            )
            tests = [path for function, path in frames if function.endswith(name)]
            if tests and name not in frames[0][0]:
                origin = f"{frames[0][1]}:{frames[0][0].rpartition('::')[2]}"
            file = file or next(iter(tests), None if panic[1].startswith("/") else panic[1])
        self.tally.add(Result(label, status, "test", self._suite, own, file, excerpt(output), origin))

    @cached_property
    def _has_totals(self) -> bool:
        return "\ntest result: " in self._text

    @cached_property
    def _goes_on(self) -> bool:
        return bool(_WENT_ON.search(self._text))


def _suite(source: str, crate: str, documented: str) -> str:
    if documented:
        return f"{documented} (doc)"
    if source == "src/lib.rs" or not source.endswith(".rs"):
        return crate
    return f"{crate} ({source})" if source.startswith("src/") else source


def _order(name: str) -> tuple[str, int]:
    """Tests finish in any order, but the examples of one item must be numbered alike each time."""
    doc = _DOC.fullmatch(name)
    return (doc[1] + doc[2], int(doc[3])) if doc else (name, 0)
