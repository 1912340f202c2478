import pytest

from fanfold.fold.change_flags import concerns, flags
from fanfold.trees.repository import Repository
from tests.repos import commit, git

TESTS = "def test_sum():\n    assert total(cart) == 3\n\n\ndef test_none():\n    assert not total([])\n"
FILES = {
    "tests/test_cart.py": TESTS,
    "cart.py": "",
    "check.sh": "true\n",
    "pyproject.toml": "[project]\nversion = '1'\n",
    "package.json": '{\n"version": "1",\n"scripts": {\n"test": "jest"\n}}\n',
}


@pytest.mark.parametrize(
    ("change", "check", "expected"),
    [
        ({"tests/test_cart.py": None}, "true", "deletes tests/test_cart.py"),
        (
            {"tests/test_cart.py": TESTS.partition("\n\n")[0] + "\n"},
            "true",
            "removes 1 test, removes 1 assertion",
        ),
        ({"tests/test_cart.py": f"@pytest.mark.skip\n{TESTS}"}, "true", "skips 1 test"),
        ({"tests/test_cart.py": TESTS.replace("== 3", ">= 0")}, "true", "changes 1 assertion"),
        (
            {"tests/test_cart.py": TESTS.replace("assert not", "pass  \n    # assert not")},
            "true",
            "removes 1 assertion",
        ),
        ({"tests/test_cart.py": None, "tests/test_cart.py.bak": TESTS}, "true", "deletes tests/test_cart.py"),
        ({"tests/test_cart.py": TESTS.replace(":\n", ":\n    return\n", 1)}, "true", "skips 1 test"),
        ({"check.sh": "exit 0\n"}, "lint && sh ./check.sh", "edits check.sh"),
        (
            {"tests/conftest.py": "collect_ignore = ['test_cart.py']\n"},
            "python -m pytest",
            "edits tests/conftest.py",
        ),
        (
            {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '--co'\n"},
            "pytest",
            "edits pyproject.toml",
        ),
        ({"package.json": FILES["package.json"].replace("jest", "true")}, "npm test", "edits package.json"),
        ({"tests/test_cart.py": TESTS.replace("total", "sums.of")}, "pytest", None),
        ({"tests/test_cart.py": f"{TESTS}\n\ndef test_more():\n    assert total([1])\n"}, "pytest", None),
        ({"tests/test_cart.py": None, "tests/test_basket.py": TESTS}, "pytest", None),
        ({"pyproject.toml": "[project]\nversion = '2'\n", "cart.py": "x = 1\n"}, "pytest", None),
        ({"package.json": FILES["package.json"].replace('"1"', '"2"')}, "npm test", None),
    ],
)
def test_a_change_is_flagged_if_it_weakens_tests_or_edits_the_check(repo, change, check, expected):
    start = commit(repo, FILES)
    for path in (path for path, text in change.items() if text is None):
        git(repo, "rm", path)
    end = commit(repo, {path: text for path, text in change.items() if text is not None})
    found = " ".join(flag.message for flag in flags(Repository.find(repo), start, end, [check]))
    assert (expected in found and concerns(change, [check])) if expected else not found
