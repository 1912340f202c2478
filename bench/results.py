"""Reading 50,000 results of a check, from reports, from output and from pytest."""

import asyncio
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from fanfold.core.protocols import Grants, IsolationOptions, Needs, Place
from fanfold.core.secrets import Redactor
from fanfold.executor.commands import Reading, run_check, run_command
from fanfold.isolation.process import ProcessIsolation

FILES, EACH = 500, 100
CASES = [(file, number, number % 10 == 0) for file in range(FILES) for number in range(EACH)]


def junit() -> str:
    trace = "AssertionError\n\tat org.junit.Assert.fail(Assert.java:89)\n\tat p.q.Calc.div(Calc.java:7)\n"
    failure = f'<failure message="expected 1 but was 2">{trace}</failure>'
    cases = [
        f'<testcase name="test{n}" classname="p.q.C{f}Test" time="0.01">{failure * fails}</testcase>\n'
        for f, n, fails in CASES
    ]
    return f'<testsuite name="all" tests="{len(cases)}">\n{"".join(cases)}</testsuite>\n'


def tap() -> str:
    notes = "  ---\n  message: expected 1 but was 2\n  ...\n"
    lines = [
        f"{'not ' * fails}ok {number} - part {f} does thing {n}\n{notes * fails}"
        for number, (f, n, fails) in enumerate(CASES, 1)
    ]
    return f"TAP version 14\n{''.join(lines)}1..{len(lines)}\n"


def sarif() -> str:
    results = [
        {
            "ruleId": "F821",
            "level": "error",
            "message": {"text": f"Undefined name `x{n}`"},
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": f"m{f}.py"},
                        "region": {"startLine": n + 1},
                    }
                }
            ],
        }
        for f, n, _ in CASES
    ]
    return json.dumps({"runs": [{"tool": {"driver": {"name": "lint"}}, "results": results}]}, indent=2)


def go() -> str:
    lines = []
    for f, n, fails in CASES:
        outcome = f"    a_test.go:{n}: got 2\n--- FAIL" if fails else "--- PASS"
        lines.append(f"=== RUN   Test{n}\n{outcome}: Test{n} (0.00s)\n")
        if n == EACH - 1:
            lines.append(f"FAIL\nFAIL\texample.com/m/p{f}\t0.004s\n")
    return "".join(lines)


def ruff() -> str:
    source = "  |\n1 | def f():\n2 |     return x\n  |            ^\n  |\n"
    findings = [f"F821 Undefined name `x{n}`\n --> m{f}.py:{n + 1}:12\n{source}\n" for f, n, _ in CASES]
    return f"{''.join(findings)}Found {len(findings)} errors.\n"


def words(text: str) -> object:
    return [line.split() for line in text.splitlines()]


FORMATS: list[tuple[str, Callable[[], str], Callable[[str], object], bool]] = [
    ("JUnit XML", junit, ElementTree.fromstring, True),
    ("TAP", tap, words, True),
    ("SARIF", sarif, json.loads, True),
    ("go test -v", go, words, False),
    ("ruff check", ruff, words, False),
]


async def read(place: Place, command: str, reading: Reading) -> tuple[float, float]:
    """The wall time of the check, and the CPU that fanfold's own process spends on it."""
    began, cpu = time.monotonic(), time.process_time()
    ran = await run_check(place, command, 1_200, Redactor(), reading)
    spent = time.monotonic() - began, time.process_time() - cpu
    if not (ran.results and ran.results.complete and len(ran.results.by_id) == len(CASES)):
        sys.exit(f"`{command}` was misread:\n{ran.output[-2000:]}")
    return spent


async def measure(tree: Path, temp: Path) -> None:
    isolation = ProcessIsolation(IsolationOptions())
    await isolation.prepare(Needs())
    async with isolation.open(tree, tree, Grants(writable=(temp,))) as place:
        for name, make, parse, is_report in FORMATS:
            (tree / "sample").write_text(text := make())
            began = time.process_time()
            parse(text)
            bare = time.process_time() - began
            command = "cp sample report; exit 1" if is_report else "cat sample; exit 1"
            reading = Reading(folder=tree, prefix="", temp=temp, globs=["report"] if is_report else [])
            wall, cpu = await read(place, command, reading)
            size = f"{len(text) / 1e6:.1f} MB"
            print(
                f"  {name}, {size}: {wall:.2f} s, {cpu:.2f} s of CPU; a bare parse {bare:.2f} s", flush=True
            )

        for file in range(FILES):
            tests = (f"def test_{n}():\n    assert {n or file % 10}\n" for n in range(EACH))
            (tree / f"test_{file}.py").write_text("".join(tests))
        command = (
            f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.quote(sys.executable)} -B -m pytest -q --assert=plain"
        )
        began, cpu = time.monotonic(), time.process_time()
        await run_command(place, command, 1_200, Redactor())
        unread = time.monotonic() - began, time.process_time() - cpu
        probed = await read(place, command, Reading(folder=tree, prefix="", temp=temp))
        for label, (wall, cpu) in {"read": probed, "not read": unread}.items():
            print(f"  A run of pytest, {label}: {wall:.1f} s, {cpu:.2f} s of fanfold's CPU")


def main(scratch: Path) -> None:
    os.environ["FANFOLD_HOME"] = str(scratch / "state")
    for name in ("tree", "temp"):
        (scratch / name).mkdir()
    for file in range(FILES):
        (scratch / f"tree/m{file}.py").touch()
    asyncio.run(measure(scratch / "tree", scratch / "temp"))
