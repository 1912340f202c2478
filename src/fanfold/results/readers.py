"""Reads results from a check's output and report files."""

from collections.abc import Callable, Mapping

from fanfold.core.results import Results

DEFAULT_GLOBS = (
    "**/target/surefire-reports/TEST-*.xml",
    "**/target/failsafe-reports/TEST-*.xml",
    "**/build/test-results/*/TEST-*.xml",
)
_READERS: tuple[Callable[[str], Results | None], ...] = ()


def from_output(text: str) -> list[Results]:
    """The results of each tool that wrote to `text`, a check's whole output without colours."""
    return [results for read in _READERS if (results := read(text)) is not None]


def from_report(data: bytes) -> Results:
    """The results in a JUnit XML, TAP or SARIF file. One that cannot be read is incomplete."""
    return Results({}, complete=False)


def variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables to set for a check, so that its tools name their tests."""
    return {}
