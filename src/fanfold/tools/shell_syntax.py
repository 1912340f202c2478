"""Lists the simple commands in a line of bash, and the parts that could hide others or have side effects.

tree-sitter gives the structure, but it does not always read text as bash does: it drops backquotes in a
heredoc, joins lines that bash keeps apart, and takes a carriage return for a space. So each word, heredoc
and gap between two nodes must also have a narrow form on which the two agree.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from fanfold.core.text import one_line

UNKNOWN = "\0"
"""In a word, stands for text that is only known once the command runs."""

COMMAND_CHARS = 128 * 1024
PIPES = 1_000  # The parser takes quadratic time in these, and holds the interpreter's lock.

_CHUNK = 256
_READS = 10_000  # Enough to read the longest command twenty times.
_BASH = Language(tree_sitter_bash.language())
_LISTS = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command", "do_group"),
    *("if_statement", "elif_clause", "else_clause", "while_statement", "for_statement"),
    *("command_substitution", "process_substitution"),
}
_SUBSTITUTIONS = {"command_substitution", "process_substitution"}
_EXPANSIONS = {*_SUBSTITUTIONS, "simple_expansion", "expansion", "arithmetic_expansion"}
_REDIRECTS = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_STATEMENTS = {*(_LISTS - _SUBSTITUTIONS), "command", "redirected_statement"}
_OPERATORS = {";", "&", "&&", "||", "|", "|&", "(", ")", "$(", "<(", ">("}
_KEYWORDS = {"{", "}", "!", "if", "then", "elif", "else", "fi", "for", "in", "while", "until", "do", "done"}
_BREAKS = " \t\n;&|()<>"

_BLANKS = re.compile(r"(?>[ \t]++(?:\\\n)?)*+")
_LINES = re.compile(r"(?>[ \t]++(?:\\\n)?|\n)*+")
_VARIABLE = re.compile(r"\$(?:\w+|[?$#@*!-]|\{\w+(?::?-[\w./-]*)?\})", re.ASCII)
_DOLLAR = r"\$(?![({\[\\\w@*#?$!\0-])"
_PIECE = re.compile(
    rf"""'(?P<single>[^'\0]*)'
    | "(?P<double>(?>[^"`$\\]|\\[^\0]|{_DOLLAR})*+)"
    | \$'(?P<escapes>(?>[^'\\\0]|\\[^\0])*+)'
    | \\(?P<escaped>[^\n\0])
    | (?P<bare>(?>[^ \t\n'"`$;&|<>()\\]|{_DOLLAR}(?!['"]))++)""",
    re.VERBOSE,
)
_HEREDOC_TEXT = re.compile(rf"(?>[^`$\\]|\\[^\n\0]|{_DOLLAR})*+")


@dataclass(frozen=True, slots=True)
class Command:
    words: tuple[str, ...]
    """Without their quotes."""
    assignments: tuple[str, ...] = ()
    source: str = ""


@dataclass(slots=True)
class Script:
    commands: list[Command] = field(default_factory=list)
    unclear: list[str] = field(default_factory=list)
    """Parts that could hide a command."""
    effects: list[str] = field(default_factory=list)
    """Parts that do something besides running `commands`, or that change what those mean."""


def parse(text: str) -> Script:
    script = Script()
    if len(text) > COMMAND_CHARS:
        script.unclear.append(f"it has more than {COMMAND_CHARS:,} characters")
    elif _pipes(text) > PIPES:
        script.unclear.append(f"it has more than {PIPES:,} of | and <<")
    elif re.search(r"[\0-\x08\x0b-\x1f\x7f]", text):
        script.unclear.append("it has a control character")
    else:
        try:
            _Reader(text, script).read()
        except RecursionError:
            script.unclear.append("it is nested too deeply")
    return script


def syntax_tree(text: str) -> Node | None:
    """None if it takes too long: after some errors the scanner reads on to the end for each character."""
    if _pipes(text) > PIPES:
        return None
    # Offsets then count characters, and the grammar's scanner, which is C, sees only ASCII.
    data = re.sub(r"[^\0-\x7f]", "_", text).encode()
    reads = count()
    root = (
        Parser(_BASH).parse(lambda at, _: data[at : at + _CHUNK] if next(reads) < _READS else b"").root_node
    )
    return root if next(reads) <= _READS else None


def _pipes(text: str) -> int:
    return text.count("|") + text.count("<<")


class _Reader:
    def __init__(self, text: str, script: Script) -> None:
        self._text, self._script = text, script

    def read(self) -> None:
        root = syntax_tree(self._text)
        if not root or root.has_error:
            self._script.unclear.append("it cannot be parsed")
            return
        if not _LINES.fullmatch(self._text[: root.start_byte] + self._text[root.end_byte :]):
            self._unclear(root)
        self._visit(root)

    def _source(self, node: Node) -> str:
        return self._text[node.start_byte : node.end_byte]

    def _unclear(self, node: Node) -> None:
        self._script.unclear.append(f"it is not certain how bash reads `{one_line(self._source(node), 80)}`")

    def _effect(self, node: Node, what: str) -> None:
        self._script.effects.append(f"`{one_line(self._source(node), 80)}` {what}")

    def _before(self, node: Node) -> str:
        return self._text[max(node.start_byte - 1, 0) : node.start_byte]

    def _is_delimited(self, node: Node) -> bool:
        before, after = self._before(node), self._text[node.end_byte : node.end_byte + 2]
        return before in _BREAKS and after[:1] in _BREAKS and after not in ("<(", ">(") and after[:1] != "("

    def _check_gaps(self, node: Node, children: list[Node], form: re.Pattern[str]) -> None:
        edges = [node.start_byte, *(at for c in children for at in (c.start_byte, c.end_byte)), node.end_byte]
        if not all(form.fullmatch(self._text[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)):
            self._unclear(node)

    def _visit(self, node: Node) -> None:
        if node.type == "command":
            self._command(node)
        elif node.type == "redirected_statement":
            self._check_gaps(node, node.children, _BLANKS)
            for child in node.children:
                self._visit(child)
        elif node.type == "heredoc_redirect":
            self._heredoc(node)
        elif node.type in _REDIRECTS:
            self._redirect(node)
        elif node.type == "comment":
            if self._before(node) not in " \t\n":
                self._unclear(node)
        elif node.type == "command_substitution" and self._source(node).lstrip().startswith("`"):
            if inner := re.fullmatch(r"\s*`([^`\\]*)`", self._source(node)):
                _Reader(inner[1], self._script).read()
            else:
                self._unclear(node)
        elif node.type in _LISTS and not self._source(node).lstrip().startswith("$(("):
            self._list(node)
        elif node.type not in _OPERATORS and not (node.type in _KEYWORDS and self._is_delimited(node)):
            self._other(node)

    def _other(self, node: Node) -> None:
        """Tests, arithmetic, functions and the like. They are only searched for the commands in them."""
        assigns = node.type in ("variable_assignment", "variable_assignments", "declaration_command")
        self._effect(node, "sets a variable" if assigns else "is syntax whose effect cannot be checked")
        for child in node.named_children:
            self._visit(child)
        plain = node.type == "raw_string" or node.children
        if not plain and re.search(r"`|[$<>]\(", re.sub(r"\\.", "", self._source(node))):
            self._unclear(node)

    def _list(self, node: Node) -> None:
        self._check_gaps(node, node.children, _LINES)
        if node.type == "subshell" and self._source(node).startswith("(("):
            self._effect(node, "may be arithmetic")
        for first, second in pairwise(node.children):
            gap = self._text[first.end_byte : second.start_byte].replace("\\\n", "")
            ended = "\n" in gap or self._source(first).endswith((";", "&", "\n"))
            if first.type in _STATEMENTS and second.type in _STATEMENTS and not ended:
                self._unclear(node)
        for index, child in enumerate(node.children):
            part = node.field_name_for_child(index) if node.type == "for_statement" else None
            if part == "value":
                self._word(child)
            elif part != "variable":
                self._visit(child)
            elif not re.fullmatch("[a-z]+", self._source(child)):
                self._effect(child, "is a loop variable that programs may read; use lower-case letters")

    def _command(self, node: Node) -> None:
        self._check_gaps(node, node.children, _BLANKS)
        words: list[str] = []
        assignments: list[str] = []
        for child in node.children:
            if child.type in _REDIRECTS:
                self._visit(child)
            else:
                assigns = child.type == "variable_assignment"
                (assignments if assigns else words).append(self._word(child))
        if not words or UNKNOWN in words[0]:
            self._script.unclear.append(
                f"`{one_line(self._source(node), 80)}` does not spell out its program"
            )
        else:
            self._script.commands.append(Command(tuple(words), tuple(assignments), self._source(node)))

    def _redirect(self, node: Node) -> None:
        self._check_gaps(node, node.children, _BLANKS)
        sign = next(child.type for child in node.children if not child.is_named)
        targets = [self._word(child) for child in node.named_children if child.type != "file_descriptor"]
        number = node.child_by_field_name("descriptor")
        if len(targets) != (not sign.endswith("-")) or (number and not self._source(number).isdigit()):
            self._script.unclear.append(f"`{one_line(self._source(node), 80)}` has words after a redirection")
        elif not targets or sign == "<<<" or targets == ["/dev/null"]:
            return
        elif sign == "<":
            if UNKNOWN in targets[0] or targets[0].startswith(("/dev/", "~")):  # Bash opens /dev/tcp itself.
                self._effect(node, "reads something that may not be a file")
        elif not (sign in (">&", "<&") and re.fullmatch("[0-9]", targets[0])):
            self._effect(node, "writes a file")

    def _heredoc(self, node: Node) -> None:
        parts = {child.type: child for child in node.children}
        start, end = parts["heredoc_start"], parts.get("heredoc_end")
        mark = re.fullmatch(r"""(['"]?)([\w-]+)\1|\\([\w-]+)""", self._source(start), re.ASCII)
        top = self._text.find("\n", start.end_byte) + 1
        if not (mark and end and top and self._text[start.end_byte] in _BREAKS):
            return self._unclear(node)
        word, indent = mark[2] or mark[3], "\t*" if "<<-" in parts else ""
        # Inside a substitution, bash also ends at a line that only starts with the word.
        last = re.compile(rf"^[ \t]*{word}.*", re.MULTILINE).search(self._text, top)
        if not (last and last.end() == end.end_byte and re.fullmatch(indent + word, last[0])):
            return self._unclear(node)
        head = [child for child in node.children if child.type not in ("heredoc_body", "heredoc_end")]
        edges = [(a.end_byte, b.start_byte) for a, b in pairwise(head)] + [(head[-1].end_byte, top - 1)]
        if not all(a <= b and re.fullmatch("[ \t]*", self._text[a:b]) for a, b in edges):
            return self._unclear(node)
        for child in head[head.index(start) + 1 :]:
            if child.type not in {*_STATEMENTS, *_REDIRECTS, *_OPERATORS}:
                self._unclear(node)
            self._visit(child)
        if self._source(start) == word:
            body = self._masked(parts.get("heredoc_body", end), top, last.start())
            if not _HEREDOC_TEXT.fullmatch(body):
                self._script.unclear.append(f"its heredoc may run a command; write <<'{word}' for plain text")
        return None

    def _masked(self, node: Node, start: int, end: int) -> str:
        """The text from `start` to `end`, with each of `node`'s expansions checked and then left out."""
        pieces = []
        for expansion in _expansions(node):
            source = self._source(expansion).lstrip()
            pieces += [self._text[start : expansion.end_byte - len(source)], UNKNOWN]
            start = expansion.end_byte
            if not _VARIABLE.fullmatch(source):
                self._visit(expansion)
        return "".join([*pieces, self._text[start:end]])

    def _word(self, node: Node) -> str:
        text = self._masked(node, node.start_byte, node.end_byte)
        pieces = list(_PIECE.finditer(text))
        # `{name}>file` sets a variable.
        names_descriptor = text.endswith("}") and self._text.startswith(("<", ">"), node.end_byte)
        whole = sum(len(piece[0]) for piece in pieces) == len(text)
        if not (whole and self._is_delimited(node)) or text.startswith("#") or names_descriptor:
            self._unclear(node)
        return _value(pieces)


def _expansions(node: Node) -> Iterator[Node]:
    if node.type in _EXPANSIONS:
        yield node
    else:
        for child in node.children:
            yield from _expansions(child)


def _value(pieces: list[re.Match[str]]) -> str:
    """A word without its quotes, and with `UNKNOWN` for whatever bash may expand."""
    whole = pieces[0].string if pieces else ""
    # Up to here, a bracket or a brace may open a pattern.
    closed = max(whole.rfind("]"), min(whole.rfind("}"), max(whole.rfind(","), whole.rfind(".."))))
    value = ""
    for piece in pieces:
        kind = piece.lastgroup or ""
        text = piece[kind]
        if kind == "double":
            text = re.sub(r'\\([$`"\\])|\\\n', lambda escape: escape[1] or "", text)
        elif kind == "escapes" and "\\" in text:
            text = UNKNOWN
        elif kind == "bare":
            text = re.sub("[*?]", UNKNOWN, text)
            if (opening := re.search(r"[\[{]", text)) and piece.start() + opening.start() < closed:
                return value + text[: opening.start()] + UNKNOWN
        value += text
    return value
