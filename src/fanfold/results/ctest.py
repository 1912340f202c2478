"""Reads what `ctest` prints."""

import re

from fanfold.core.results import Result
from fanfold.results.tally import Status, Tally, excerpt

START = r"Test project \S"
_LINE = re.compile(
    r"\n(?: +Start +(?P<began>\d+): (?P<name>.+)| *(?:\d+/\d+ +)?Test +#(?P<ended>\d+): (?P<rest>.+)"
    r"|\d+% tests passed(?:, \d+ tests? failed)? out of (?P<total>\d{1,9})$|No tests were found!!!)",
    re.M,
)


class CTest:
    def __init__(self, text: str) -> None:
        self._text, self.tally = text, Tally()

    def read(self, gap: int, start: int) -> int:
        """Reads one run. Returns where it ends. With --repeat, a test's last outcome counts."""
        running: dict[str, str] = {}
        ended: dict[str, Result] = {}
        disabled: set[str] = set()
        end = None
        for line in _LINE.finditer(self._text, start):
            if line["began"]:
                running[line["began"]] = line["name"]
            elif number := line["ended"]:
                if (name := running.get(number)) and line["rest"].startswith(name):
                    del running[number]
                    outcome = line["rest"][len(name) :].lstrip(". *")
                    ended[number] = self._result(name, outcome, line.end())
                    if outcome.startswith("Not Run (Disabled)"):
                        disabled.add(number)
            elif int(line["total"] or 0) == len(ended) - len(disabled):
                end = line.end()
                break
        for number in sorted(ended, key=lambda number: (len(number), number)):
            self.tally.add(ended[number])
        self.tally.complete &= end is not None
        return end or len(self._text)

    def _result(self, name: str, outcome: str, position: int) -> Result:
        status: Status = "passed"
        message = ""
        if outcome.startswith(("Skipped", "Not Run (Disabled)")):
            status = "skipped"
        elif not outcome.startswith("Passed"):
            output = self._text[position : position + 2_000]
            following = _LINE.search(output)
            reason = outcome.removesuffix(" sec").rstrip("0123456789. ")
            status, message = "failed", excerpt(reason + output[: following.start() if following else None])
        return Result(name, status, name=name, message=message)
