"""What is no list of tasks is refused, and a table's totals are no items."""

import pytest

from fanfold.core.errors import UsageError
from fanfold.flows.map_tasks import map_items
from fanfold.flows.taskfile import read_task_file
from tests.flows.conftest import save as save

TABLE, REPORT = r"a table.*fanfold map \"… \{File\} …\" --from", "report.*fanfold fix --check CMD"


@pytest.mark.parametrize("name", ["a.txt", "a.md", "-"])
@pytest.mark.parametrize(
    ("text", "line", "verdict"),
    [
        ("File,Owner\na.py,Ann\nb.py,Bob\n", 1, TABLE),
        ("Modules\n\nFile;Owner;Due date\na.py;Ann Lee;1.2.\n", 3, TABLE),
        ("File\tWhat to do\na.py\tFix it, please\n", 1, TABLE),
        ("File, Owner\na.py, Ann\nb.py, Bob\n", 1, TABLE),
        ("ID,Title,Status\n1,Fix it,Done\n", 1, "a table"),
        ("# Modules\n\n| File | Owner |\n|---|---|\n| a.py | Ann |\n", 3, TABLE),
        ('<?xml version="1.0"?>\n<testsuites>\n<testsuite/>\n</testsuites>\n', 1, REPORT),
        ("ok 1 - adds\nnot ok 2 - takes\n1..2\n", 1, REPORT),
        ('{"version": "2.1.0", "runs": [{"tool": {}}]}', 1, REPORT),
        ('[{"filePath": "a.js", "messages": [], "errorCount": 0}]', 1, REPORT),
        ('{"Action":"run","Package":"a"}\n{"Action":"fail","Package":"a"}\n', 1, REPORT),
        ("F.\nFAILED tests/a.py::test_b - assert 0\n1 failed, 1 passed in 0.1s\n", 2, REPORT),
        ("a.py:1:8: F401 `os` is unused\n", 1, REPORT),
        ("a.ts(1,8): error TS2304: no name\n", 1, REPORT),
        ("/src/a.js\n  1:7  error  'a' is unused  no-unused-vars\n", 2, REPORT),
        ('[{"number": 1, "title": "Spring", "pages": 12}]', 1, r"JSON data.*\{number\}"),
        ('{"name": "shop", "scripts": {"test": "jest"}}', 1, "JSON data"),
        ("<project>\n  <name>shop</name>\n</project>\n", 1, "XML"),
        ("<!DOCTYPE html>\nHello\n", 1, "HTML"),
        ("--- a/x.md\n+++ b/x.md\n@@ -1 +1 @@\n-- [ ] a\n+- [x] a\n", 1, "a diff.*fanfold merge"),
        ("2026-03-01 10:00:00 INFO Started\n2026-03-01 10:00:01 ERROR Lost\n", 1, "a log"),
        ("import os\n\n\ndef main():\n    return os.name\n", 1, "source code"),
        ("function a() {\n  return 1;\n}\n", 1, "source code"),
        ("#!/bin/sh\ncd build\nrm -r *\n", 1, "source code"),
        ('[project]\nname = "shop"\n', 1, "a settings file"),
    ],
)
def test_another_kind_of_file_is_refused_whatever_its_name(save, name, text, line, verdict):
    with pytest.raises(UsageError, match=f":{line}: This seems to be .*{verdict}"):
        read_task_file(save(name, text))


@pytest.mark.parametrize(
    "text",
    [
        "Fix login, logout\nAdd tests, docs\nRemove a, b\n",
        "Add columns a,b,c\nRemove columns d,e,f\n",
        "Support 1,000 users\nSupport 2,000 rows\n",
        "Fix the login;\nadd a test;\n",
        "Fix ERROR: no table\n2026-03-01 Call the bank\n[bug] Crash on start\n",
        "src/a.py:12: rename this\nsrc/b.py:3: explain that\n",
        "1.\tFix the login\n2.\tAdd a test\n",
        "Summary of the issue key, and its status\nTitle, status, team and ID are wrong\n",
        "cut -d, -f1 a.csv\nsort -t, -k2 b.csv\n",
        "ls|wc\ncat a|sort\n",
        "cd a;make\ncd b;make\n",
        "A=1 make\nB=2 make test\n",
        "for f in *; do echo $f; done\nfind . -exec touch {} \\;\npython -c 'print(1);'\n{ make; }\n",
        "- Fix a.py:1:8: F401\n- a.py:2:1: E501\n",
    ],
)
def test_prose_and_commands_are_a_task_for_each_line(save, text):
    assert len(read_task_file(save("a.txt", text)).tasks) == text.count("\n")


def test_a_task_may_quote_a_report_or_a_table(save):
    text = "## Fix it\n1 failed in 0.1s\n\n## Add\n\n|ID|Title|Status|Team|\n|-|-|-|-|\n|S-1|a|b|c|\n"
    assert len(read_task_file(save("a.md", text)).tasks) == 2


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ("a,Ann,1 b,Bob,2 Total,,3", "a b"),
        ("a,Ann,1 b,Bob,2 TOTAL:", "a b"),
        ("a,Ann,1 b,Bob,2 ,Итого,=SUM(C2:C3)", "a b"),
        ("a,Ann,1 b,Bob,2 ,,3", "a b"),
        ("a,Ann,1 b,Bob,2 Total,,", "a b"),
        ('a,,"$1,200.50" Subtotal,,1200.5 b,,2 c,,3 Total,,5 d,,1', "a b c d"),
        ("a,Ann,1 b,Bob,2 Total,Cy,3", "a b Total"),
        ("Shell,,9 Total,,7 BP,,8", "Shell Total BP"),
        ("Shell,,9 BP,,8 Total,,7", "Shell BP Total"),
        ("a,, b,, Total,,", "a b Total"),
    ],
)
def test_a_row_of_totals_is_left_out_and_named(save, rows, kept):
    notices, path = [], save("a.csv", "\n".join(["name,owner,hours", *rows.split()]))
    found = map_items("{name}", [], path, quote=False, notices=notices)
    assert [task.prompt for task, _ in found] == kept.split()
    assert "".join(notices).count(" on line ") == len(rows.split()) - len(found)


@pytest.mark.parametrize(
    ("word", "encoding"), [("検索を追加", "cp932"), ("修复登录", "gb18030"), ("Тест", "cp1251")]
)
def test_a_guessed_encoding_is_read_rightly_and_named(save, word, encoding):
    notices, path = [], save("a.csv", f"name,hours\n{word},1\n".encode(encoding))
    ((task, _),) = map_items("{name}", [], path, quote=False, notices=notices)
    assert task.prompt == word
    assert encoding in notices[0]
