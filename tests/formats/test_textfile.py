import gzip
import io
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fanfold.core.errors import UsageError
from fanfold.formats.textfile import MAX_BYTES, read_text

WESTERN = ["café\n", "name;city\nJosé;Köln\n", "- Don\u2019t use “quotes”\n", "price\n5 €\n"]
KOREAN = ["한글\n", "- 로그인 고치기\n- 테스트 추가\n", "file,note\na.py,수정\n"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize(("texts", "legacy"), [(WESTERN, "cp1252"), (KOREAN, "cp949"), (["a\nb\n"], "ascii")])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_short_files_read_the_same_in_every_encoding_and_line_ending(save, texts, legacy, ending):
    for text in texts:
        for encoding in [*UNICODE, legacy]:
            assert read_text(save("a", text.replace("\n", ending).encode(encoding))).text == text, encoding


@pytest.mark.parametrize("before", ["", "- Update the documentation\n" * 10_000], ids=["first", "late"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("- ログインを直す\n- テストを追加\n", "cp932"),
        ("- ログインを直す\n- テストを追加\n", "euc_jp"),
        ("- 修复登录\n- 添加测试\n", "gbk"),
        ("- 修復登入\n- 新增測試\n", "big5"),
        (KOREAN[1], "cp949"),
        ("- Исправить вход\n- Добавить тесты\n", "cp1251"),
        ("- Popraw błąd logowania użytkownika\n- Usuń zbędne ostrzeżenia\n", "cp1250"),
        ("- Il file è vuoto\n- La cartella è già aperta\n", "cp1252"),
        (WESTERN[1], "cp1252"),
    ],
)
def test_a_legacy_encoding_is_told_from_the_others(save, before, text, encoding):
    assert read_text(save("a", (before + text).encode(encoding))).text == before + text


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("1 →\n")
@example("`x` b\n")
@example("# coding: cp1252\né\n")
def test_valid_utf8_is_never_read_as_anything_else(save, text):
    assert read_text(save("a", text)).text == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04\x14\0", "a:1: This is an Excel"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "a:1: This is an Excel"),
        (bytes(range(256)), "a:1: This is binary"),
        (gzip.compress(b"hello" * 9, mtime=0), "a:1: This is binary"),
        (b"a.py\0b.py\0", "a:1: This is binary"),
        (b"Fix the first\nFix the\0 second\n", "a:2: This is binary"),
    ],
)
def test_what_is_not_text_is_refused(save, data, message):
    with pytest.raises(UsageError, match=message):
        read_text(save("a", data))


def test_a_missing_file_and_a_folder_are_named(save):
    Path("folder").mkdir()
    with pytest.raises(UsageError, match=r"no file absent\. Check the path"):
        read_text("absent")
    with pytest.raises(UsageError, match="folder:1: This is a folder"):
        read_text("folder")


def test_endless_input_is_refused_at_the_limit(monkeypatch):
    class Endless(io.RawIOBase):
        served = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            self.served += len(buffer)
            return len(buffer)

    source = Endless()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(source)))
    with pytest.raises(UsageError, match="<stdin>:1: Larger than 32 MiB"):
        read_text("-")
    assert source.served < MAX_BYTES + 2**20
