"""Putting a value into a shell command as one word of text, whatever quotes surround it.

tree-sitter finds the quotes, substitutions and comments. It does not always read text as a shell does, so the
text between those parts must be free of anything that opens one. Where it is not, the command is refused.
"""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from fanfold.core.errors import UsageError
from fanfold.tools.shell_syntax import syntax_tree

_HOLE = "\0"  # Stands for a placeholder. No prompt holds it.

# Escapes, and expansions so simple that every shell ends them at the same place.
_SIMPLE = (
    r"\\[^\0\n]|\$\$|\$(?![({\[])"
    r"""|\$\{[^\0'"`\\{}()\n]*+\}|\$\(\((?>[\w\s$+*/%-]|\([\w\s$+*/%-]*+\))*+\)\)|`[^\0'"`\\\n#(<]*+`"""
)
_UNQUOTED = (
    rf"""[ \t]\\\n|(?:\$'(?>[^\0'\\]|\\[^\0'])*+'|(?!\$')(?:{_SIMPLE}))#*+|<<-? *(?:'\w+'|"\w+")"""
    r"""|(?<=[^ \t\n;&|()<>])#|[^'"`$\\#()]"""
)
# Text that opens nothing: at the top level, and after each opening delimiter.
_PLAIN = {
    "": re.compile(rf"(?>{_UNQUOTED}|\((?!\()|\))*+"),
    "(": re.compile(rf"(?>(?!\bcase\s)(?:{_UNQUOTED})|\(\))*+"),
    '"': re.compile(rf'(?>[ \t]\\\n|{_SIMPLE}|[^"`$\\])*+'),
    "'": re.compile(r"[^']*+"),
    "#": re.compile(r"[^\0\n]*+"),
}
# Each kind of node that has delimiters: what opens it, the key of its text in `_PLAIN`, and what closes it.
# Arrays are left out, and so refused inside a substitution: bash loses track of their quotes there.
_PARTS = {
    "string": ('"', '"', '"'),
    "raw_string": ("'", "'", "'"),
    "comment": ("#", "#", ""),
    "command_substitution": ("$(", "(", ")"),
    **dict.fromkeys(("subshell", "process_substitution"), ("(", "(", ")")),
}
_MASKED = re.compile(rf"([ \t]\\\n)|\$'(?:[^'\\]|\\.)*'|{_SIMPLE}")
# Why plain text ends early, by what follows it. Nothing after that place is trusted.
_CAUSES = {
    "`": "in or after backticks",
    "${": "in or after ${...}",
    **dict.fromkeys(("$((", "$[", "(("), "in or after arithmetic"),
    "$'": "in or after $'...'",
    "\\\0": "right after a backslash",
    "\\\n": "after a word that is split over lines",
    "case": "after `case` inside $(...)",
    _HOLE: "in a comment",
}
_UNCERTAIN = "where it is not certain how a shell reads the command"
# The start of a command whose last word is read as code a second time.
_READ_AGAIN = re.compile(
    r"(?:^\s*(?:(?:then|do|else|if|while|until|builtin|command|time|[{!]|\w+=\S*)\s+)*(?:eval|trap)\s.*"
    r"|\b(?:ba|da|k|z)?sh\s+(?:-\S+\s+)*-\w*c\w*\s+|>&\s*|^\s*(?:source|\.)\s+<)\Z",
    re.DOTALL,
)
_NUMERIC_TESTS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-v")


class _Unsafe(Exception):
    """Its text ends the sentence "... cannot be quoted safely"."""


def quoted(value: str, inside: str) -> str:
    """`value` for a place that is `inside` a double quote, a single quote, or neither."""
    # Even a plain word gets quotes: bare, `2` joins a `>`, `a=b` assigns, and `x` extends a `$name`.
    escaped = value.replace("'", "'\\''")
    return escaped if inside == "'" else f"{inside}'{escaped}'{inside}"


def surrounding_quotes(pieces: Sequence[str], names: Sequence[str]) -> list[str]:
    """The quote that is open at each placeholder, `names`, between the `pieces` of a command."""
    found, quotes = _Command(_HOLE.join(pieces)).quotes(), []
    for name in names:
        try:
            quotes.append(next(found))
        except (_Unsafe, RecursionError) as error:
            raise UsageError(
                "bad_prompt",
                f"{name} cannot be quoted safely {error if isinstance(error, _Unsafe) else _UNCERTAIN}. "
                f'Start the command with `export value={name};` and write "$value" there.',
            ) from None
    return quotes


class _Command:
    def __init__(self, text: str) -> None:
        self._text = text
        # The unquoted text so far, with `_` for the rest. tree-sitter's words end too early after `\ `.
        self._unquoted = bytearray(b"_" * len(text))

    def quotes(self) -> Iterator[str]:
        text = self._text
        # To a shell a control character is part of a word, while tree-sitter takes some for spaces.
        if not (root := syntax_tree(re.sub(r"[\0-\x08\x0b-\x1f\x7f]", "x", text))):
            raise _Unsafe(_UNCERTAIN)
        here_document = len(text)
        for start, end, context in self._plain_spans(root, 0, len(text), ""):
            if context in ("", "("):
                masked = _MASKED.sub(
                    lambda match: (" " if match[1] else "_") * len(match[0]), text[start:end]
                )
                self._unquoted[start:end] = masked.encode("ascii", "replace")
                if sign := re.search(r"(?<!<)(?:<<<)*<<(?!<)", masked):
                    here_document = min(here_document, text.find("\n", start + sign.end()) % (len(text) + 1))
            for hole in re.compile(_HOLE).finditer(text, start, min(end, here_document)):
                self._check_words(hole.start())
                self._check_ancestors(root.descendant_for_byte_range(*hole.span()))
                yield context.strip("(")
            if end > here_document:
                raise _Unsafe("in or after a here-document")

    def _plain_spans(self, node: Node, start: int, end: int, context: str) -> Iterator[tuple[int, int, str]]:
        """Each stretch of text within `node` that lies between delimiters, up to the first in doubt."""
        text = self._text
        for part in (*_parts(node, context), None):
            opener, inner, closer = _PARTS[part.type] if part else ("", "", "")
            begins = text.find(opener, part.start_byte) if part else end  # A token may start with blanks.
            stop = plain.end() if (plain := _PLAIN[context].match(text, start)) else start
            yield start, max(start, min(stop, begins)), context
            after_parenthesis = opener == "#" and text.endswith(")", 0, stop)
            if stop != begins or text.startswith(("$((", "(("), stop) or after_parenthesis:
                raise _Unsafe(
                    next((_CAUSES[key] for key in _CAUSES if text.startswith(key, stop)), _UNCERTAIN)
                )
            if not part:
                return
            inside, start = begins + len(opener), part.end_byte
            self._unquoted[inside - 1] = ord("(" if inner == "(" else "_")
            yield from self._plain_spans(part, inside, start - len(closer), inner)
            if not text.endswith(closer, inside, start):
                raise _Unsafe(_UNCERTAIN)
            self._unquoted[begins:start] = b"_" * (start - begins)
            while opener == "$(" and text.startswith("#", start):  # It continues the word.
                start += 1

    def _check_words(self, at: int) -> None:
        """Refuse the places where a shell evaluates a word after it has removed the quotes."""
        unquoted = self._unquoted[:at].replace(b">&", b">>")
        command = max(map(unquoted.rfind, b"\n;&|()")) + 1
        word = max(map(unquoted.rfind, b"\n;&|() \t<>")) + 1
        before = self._text[command:word].replace("\\\n", "")
        if re.search(r"(?<!<)<<-?\s*\Z", before):
            raise _Unsafe("as the end mark of a here-document")
        if re.match(rb"\w+\[[^\]]*\Z", unquoted[word:]):
            raise _Unsafe("in an array index")
        if _READ_AGAIN.search(before):
            raise _Unsafe("in text that a shell reads twice (eval, trap, sh -c, >&)")

    def _check_ancestors(self, node: Node | None) -> None:
        numeric = False
        while node:
            source = self._text[node.start_byte : node.end_byte]
            if node.type in ("command_substitution", "process_substitution"):  # It may print the value.
                self._check_words(self._text.find("(", node.start_byte))
            if node.is_error:
                raise _Unsafe(_UNCERTAIN)
            if node.type == "subscript" or (node.type == "array" and re.search(r"\][\\\n+]*=", source)):
                raise _Unsafe("in an array index")
            if node.type == "declaration_command" and not node.start_byte:
                return  # The `export` that a refusal suggests works whatever follows it.
            if operator := node.child_by_field_name("operator"):
                numeric |= self._text[operator.start_byte : operator.end_byte] in _NUMERIC_TESTS
            if numeric and node.type == "test_command" and source.startswith("[["):
                raise _Unsafe(_CAUSES["(("])
            node = node.parent


def _parts(node: Node, context: str) -> Iterator[Node]:
    for child in node.children:
        backticks = child.child_count and child.children[0].type in ("`", "$`")
        if backticks or child.type in ("expansion", "arithmetic_expansion"):
            continue
        # A subshell matters only inside a substitution, whose end depends on it.
        if child.type in _PARTS and (context or child.type != "subshell"):
            yield child
        else:
            yield from _parts(child, context)
