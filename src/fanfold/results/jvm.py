"""Reads the failures of Maven and Gradle that their XML reports do not show."""

import re

from fanfold.results.tally import Tally

_SOURCE = r"[^\s:][^\n:]*\.(?:java|kt|scala|groovy)"
_MAVEN_ERROR = re.compile(rf"^\[ERROR\] (?:file://)?({_SOURCE}):(?:\[| \()?(\d+)[\d,: ]*[\])]? ?(.*)", re.M)
_MAVEN_GOAL = re.compile(r"^\[ERROR\] Failed to execute goal .*", re.M)
_MAVEN_SKIPPED = re.compile(r"^\[INFO\] .* SKIPPED$", re.M)
_GRADLE_ERROR = re.compile(
    rf"^(?:e: (?:file://)?(?=/)|(?>:[\w-]+)*+(?=/.*: error: ))({_SOURCE}):[ (]*(\d+)[\d,:) ]*(.*)", re.M
)
_GRADLE_CAUSE = re.compile(r"^\* What went wrong:\n(.+\n?.*)", re.M)


def maven(text: str) -> Tally | None:
    if "[ERROR] Failed to execute goal " not in text:
        return None
    tally = Tally()
    for file, line, said in dict.fromkeys(_MAVEN_ERROR.findall(text)):
        tally.cannot_check("maven", file, line, said, hides_all=True)
    if tally.by_id:
        return tally
    if "The forked VM terminated without" in text:
        tally.stopped("maven", "The JVM that ran the tests exited before they ended.")
    elif other := [goal for goal in _MAVEN_GOAL.findall(text) if "test failures" not in goal]:
        tally.stopped("maven", other[0])
    elif _MAVEN_SKIPPED.search(text):
        tally.stopped("maven", "The modules after one whose tests failed were skipped.")
    return tally if tally.by_id else None


def gradle(text: str) -> Tally | None:
    if "\n* What went wrong:\n" not in text:
        return None
    tally = Tally()
    for file, line, said in dict.fromkeys(_GRADLE_ERROR.findall(text)):
        tally.cannot_check("gradle", file, line, said, hides_all=True)
    other = [cause for cause in _GRADLE_CAUSE.findall(text) if "There were failing tests" not in cause]
    if other and not tally.by_id:
        tally.stopped("gradle", other[0])
    return tally if tally.by_id else None
