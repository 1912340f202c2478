"""Seeded properties of the JSON, YAML and settings readers, against other parsers and writers."""

import json
import random

import pytest
import yaml

from fanfold.formats.json_nodes import read_json
from fanfold.formats.settings_file import read_jsonc
from fanfold.formats.textfile import FileError, TextFile
from fanfold.formats.yaml_nodes import read_yaml

SCALARS = ["a", "한 é😀", "x\ny", '"\\', "http://a/*b*/", ",]", "a: b", "007", 1, -1.5, True, None]


def values(count=200):
    chance = random.Random(0)

    def value(depth):
        if depth == 3 or chance.random() < 0.4:
            return chance.choice(SCALARS)
        entries = [value(depth + 1) for _ in range(chance.randrange(4))]
        return entries if chance.random() < 0.5 else {f"k{n}": entry for n, entry in enumerate(entries)}

    return [{"top": value(0)} for _ in range(count)]


def keys_with_nodes(node):
    if isinstance(node.value, dict):
        yield from node.value.items()
    if not isinstance(node.value, str):
        for inner in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from keys_with_nodes(inner)


def as_yaml(value):
    return yaml.safe_dump(json.loads(json.dumps(value).replace('"007"', '"b"')))


@pytest.mark.parametrize(
    ("read", "write", "load"),
    [
        (read_json, lambda value: json.dumps(value, indent=1), json.loads),
        (read_json, lambda value: json.dumps(value, indent=1, separators=("\n,", ":\n")), json.loads),
        (read_yaml, as_yaml, yaml.safe_load),
    ],
)
def test_values_are_read_back_with_the_lines_of_their_keys(read, write, load):
    for text in map(write, values()):
        (root,) = read(TextFile("a", text))
        assert root.typed() == load(text)
        assert all(key in text.split("\n")[node.line - 1] for key, node in keys_with_nodes(root))


def test_json_that_is_cut_short_is_refused_on_its_last_line():
    chance = random.Random(0)
    for value in values():
        text = json.dumps(value, indent=1)
        text = text[: chance.randrange(1, len(text))].rstrip()
        with pytest.raises(FileError) as refused:
            read_json(TextFile("a", text))
        assert refused.value.line == text.count("\n") + 1


def test_json_may_have_trailing_commas_tabs_and_pasted_spaces():
    (root,) = read_json(TextFile("a", '{\xa0"a":\xa0[007, 1.10,\xa0"\t",\n],}'))
    assert root.plain() == {"a": ["007", "1.10", "\t"]}


def test_comments_and_trailing_commas_change_no_setting():
    for value in values():
        text = json.dumps(value, indent=1).replace("\n", ' /* "\n */ // é,]\n')
        assert read_jsonc(TextFile("a", f"// a\n{text[:-1]},}}")) == value


@pytest.mark.parametrize(
    ("text", "table"), [("", {}), ("// a\n", {}), ('{"a": "b\nhttp://c"}', {"a": "b\nhttp://c"})]
)
def test_settings_may_be_empty_or_hold_a_line_break(text, table):
    assert read_jsonc(TextFile("a", text)) == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('/* 한글 한글\n*/ {"é": 1\n"b": 2}', r"a:3: Not valid JSON: Missing a comma.*column 1\)"),
        ('{\n"a": "b,\n"c": 1}', "a:2: .*quote is not closed"),
        ('{"a": 1} /* b', "a:1: .*comment is not closed"),
        ("[" * 100_000, "50 levels"),
        ('{"a": ' + "9" * 5_000 + "}", "number is too long"),
    ],
    ids=["comma", "quote", "comment", "nesting", "number"],
)
def test_a_fault_in_settings_names_its_line_and_cause(text, message):
    with pytest.raises(FileError, match=message):
        read_jsonc(TextFile("a", text))
