"""pytest and unittest, as the real programs, under a user's own command."""

import pytest

from tests.results.checking import check as check
from tests.results.checking import statuses

LIBRARY = {"sub/lib.py": "def half(n):\n    return n // 0\n"}
PYTEST = LIBRARY | {
    "sub/test_a.py": """
        import os, subprocess, sys, unittest
        import pytest
        import lib

        @pytest.fixture
        def breaks_after():
            yield
            raise OSError("no teardown")

        @pytest.mark.parametrize("path", [__file__, "a - b"])
        def test_paths(path): pass
        def test_half(): lib.half(2)
        def test_teardown(breaks_after): pass
        @pytest.mark.xfail
        def test_known(): assert 0

        class TestParts(unittest.TestCase):
            def test_parts(self):
                for n in (1, 0, 1):
                    with self.subTest(n=n):
                        self.assertTrue(n)
    """
}
PYTEST_STATUSES = {
    "sub/test_a.py::test_paths[sub/test_a.py]": "passed",
    "sub/test_a.py::test_paths[a - b]": "passed",
    "sub/test_a.py::test_half": "failed",
    "sub/test_a.py::test_teardown": "failed",
    "sub/test_a.py::test_known": "skipped",
    "sub/test_a.py::TestParts::test_parts": "failed",
}
TWO = {"test_a.py": "def test_a(): assert 0\ndef test_b(): pass\n"}
UNITTEST = LIBRARY | {
    "sub/test_broken.py": "import missing\n",
    "sub/test_u.py": """
        import unittest
        import lib

        class Case(unittest.TestCase):
            def test_fine(self): "A line of its own."
            def test_half(self): lib.half(2)
            @unittest.skip("no")
            def test_later(self): pass
            def test_parts(self):
                for n in (0, 1):
                    with self.subTest(n=n):
                        self.assertTrue(n)
    """,
}


@pytest.mark.parametrize(
    "command",
    [
        "make",
        pytest.param("cd sub && pytest -p xdist -n 2 --tb=no --junitxml=out.xml", marks=pytest.mark.thorough),
    ],
)
async def test_pytest_names_each_test_and_where_it_failed(check, command):
    makefile = {"Makefile": "test:\n\tcd sub && pytest -qq -W error -p no:cacheprovider --junitxml=out.xml\n"}
    ran = await check(command, PYTEST | makefile)
    assert statuses(ran) == PYTEST_STATUSES and ran.results.complete
    half = ran.results.by_id["sub/test_a.py::test_half"]
    assert (half.name, half.suite, half.file) == ("test_half", "sub/test_a.py", "sub/test_a.py")
    assert half.origin == "sub/lib.py:half" and half.message.startswith("ZeroDivisionError")


async def test_pytest_is_read_from_its_output_when_the_command_keeps_the_probe_out(check):
    ran = await check("cd sub && python -E -m pytest -q", PYTEST)
    assert statuses(ran) == {name: status for name, status in PYTEST_STATUSES.items() if status != "skipped"}
    assert ran.results.complete and "PASSED" not in ran.output

    ran = await check("python -I -m pytest -ra -x -k 'paths or half' sub")
    assert [result.status for result in ran.results.by_id.values()].count("passed") == 2
    assert [(r.kind, r.suite) for r in ran.results.failures] == [("test", "sub/test_a.py"), ("suite", "")]


async def test_a_test_that_starts_pytest_is_not_disturbed_or_reported(check):
    outer = """
        import os, subprocess, sys, pytest
        def test_outer():
            assert os.environ["PYTHONPATH"] == "src" and "PYTEST_ADDOPTS" not in os.environ
            assert pytest.main(["inner/test_a.py"]) == 1
            assert b"PASSED" not in subprocess.run(["pytest", "inner"], capture_output=True).stdout
    """
    ran = await check(
        "PYTHONPATH=src pytest -s test_outer.py",
        {"test_outer.py": outer, "inner/test_a.py": TWO["test_a.py"]},
    )
    assert statuses(ran) == {"test_outer.py::test_outer": "passed"}


async def test_a_run_that_is_cut_short_says_so(check):
    ran = await check("pytest -x", TWO)
    assert [(r.kind, r.suite) for r in ran.results.failures] == [("test", "test_a.py"), ("suite", "")]

    ran = await check("pytest", {"test_a.py": "import os\ndef test_a(): pass\ndef test_b(): os._exit(0)\n"})
    assert ran.exit_code == 0 and not ran.results.complete

    ran = await check("pytest", {"conftest.py": "import lib\n", "lib.py": "def (:\n"})
    assert [(r.id, r.kind, r.suite, r.origin) for r in ran.results.failures] == [
        ("conftest.py", "suite", "", "lib.py:<module>")
    ]


@pytest.mark.thorough
async def test_a_retry_takes_the_last_outcome_but_another_setting_is_another_result(check):
    flaky = "import os\ndef test_a(): assert os.path.exists('again')\ndef test_b(): pass\n"
    ran = await check("pytest || { touch again; pytest --lf; }", {"test_a.py": flaky})
    assert statuses(ran) == {"test_a.py::test_a": "passed", "test_a.py::test_b": "passed"}

    by_setting = "import os\ndef test_a(): assert os.environ['DB'] == 'b'\n"
    ran = await check("DB=a pytest; DB=b pytest", {"test_a.py": by_setting})
    assert statuses(ran) == {"test_a.py::test_a": "failed", "test_a.py::test_a (2)": "passed"}


@pytest.mark.parametrize(
    "command", ["python -m unittest", "python -E -m unittest -v", "python -E -m unittest"]
)
async def test_unittest_names_its_passing_tests_or_else_counts_them(check, command):
    ran = await check(command, UNITTEST, prefix="sub")
    fine = "unittest: passing test 1" if command == "python -E -m unittest" else "test_u.Case.test_fine"
    assert {name: status for name, status in statuses(ran).items() if status != "skipped"} == {
        "test_broken": "failed",
        fine: "passed",
        "test_u.Case.test_half": "failed",
        "test_u.Case.test_parts": "failed",
    }
    half, broken = ran.results.by_id["test_u.Case.test_half"], ran.results.by_id["test_broken"]
    assert (half.name, half.file, half.origin) == ("test_half", "sub/test_u.py", "sub/lib.py:half")
    assert (broken.kind, broken.file) == ("suite", "sub/test_broken.py") and "missing" in broken.message


@pytest.mark.parametrize(
    "command",
    ["make", "PYTHONPATH=$PYTHONPATH:src python sub/run.py", "PYTHONPATH=$PYTHONPATH:own python own/run.py"],
)
async def test_the_probe_leaves_imports_as_they_were(check, monkeypatch, command):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    files = {
        "src/lib.py": "",
        "top.py": "",
        "sub/run.py": "import lib, top\n",
        "own/sitecustomize.py": "import builtins\nbuiltins.ready = 1\n",
        "own/run.py": "ready\n",
    }
    if command == "make":
        files["Makefile"] = "export PYTHONPATH ?= src\ntest:\n\tpython -c 'import lib'\n"
    ran = await check(command, files)
    assert (ran.exit_code, ran.results) == (0, None), ran.output
