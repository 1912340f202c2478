"""A pytest plugin that skips, on macOS, the tests of what only Linux has."""

import sys

import pytest

LINUX_ONLY = {
    "It needs `setsid`, and a subreaper to find the process that left.": """
        test_nothing_outlives_a_cancelled_command_or_its_place
        test_nothing_outlives_a_killed_coordinator
        test_however_a_run_ends_no_process_of_its_outlives_it
        test_a_timeout_ends_the_processes_and_keeps_the_work
        test_memory_counts_every_process_of_a_command
    """,
    "It reads /proc.": "test_the_coordinator_is_out_of_reach_and_root_has_no_capabilities",
    "APFS refuses a name that is not UTF-8.": """
        test_changes_and_diff_cover_binary_files_renames_and_any_name
        test_a_conflict_is_named_and_its_markers_are_found
        test_any_name_is_kept
    """,
}


def _obstacle(item):
    level = getattr(item, "callspec", None) and item.callspec.params.get("level")
    if level == "landlock" or "landlock" in item.fixturenames:
        return "It needs Landlock."
    return next((why for why, names in LINUX_ONLY.items() if item.originalname in names.split()), None)


def pytest_collection_modifyitems(items):
    for item in items if sys.platform == "darwin" else ():
        if why := _obstacle(item):
            item.add_marker(pytest.mark.skip(why))
