"""`python -m bench.pictures` redraws the README's: `fanfold demo` in tmux, and a table of the benchmarks."""

import io
import re
import shlex
import tempfile
from html import escape
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from bench.measuring import FANFOLD, environment, measure

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = 112
LABELS, PANEL, ROW = 215, 215, 26


def run() -> str:
    with tempfile.TemporaryDirectory() as scratch:
        tmux = ["tmux", "-u", "-S", f"{scratch}/socket"]
        demo = f"{shlex.join(FANFOLD)} demo; tmux wait-for -S ended; sleep 5"
        steps = [
            "new",
            "-d",
            f"-x{COLUMNS}",
            "-y50",
            demo,
            ";",
            "wait-for",
            "ended",
            ";",
            "capture-pane",
            "-ep",
        ]
        env = environment(Path(scratch)) | {"LANG": "C.UTF-8"}
        screen = measure([*tmux, *steps], Path(scratch), env).stdout
    console = Console(record=True, width=COLUMNS, file=io.StringIO(), force_terminal=True)
    console.print(Text.from_ansi(screen.partition("\n\nThe sample project")[0]))
    own_fonts = re.sub(r"@font-face {{.*?}}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    return console.export_svg(title="fanfold demo", code_format=own_fonts)


def chart() -> str:
    """A panel for each column of the first table, so that the figures are written down only there."""
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "reference/benchmarks.md").read_text(), re.MULTILINE)[0]
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    width, height = LABELS + PANEL * (len(titles) - 1), ROW * (len(rows) + 2)
    parts = [f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>']
    for column, title in enumerate(titles):
        left = LABELS + PANEL * (column - 1) if column else 12
        parts.append(f'<text x="{left}" y="{ROW}" font-weight="bold">{escape(title)}</text>')
        for number, row in enumerate(rows, 2):
            bar, y = 0.0, ROW * number
            if column:
                bar = _figure(row[column]) / max(_figure(each[column]) for each in rows) * (PANEL - 75)
                colour = "#1a7f37" if row[0] == "fanfold" else "#afb8c1"
                parts.append(f'<rect x="{left}" y="{y - 13}" width="{bar:.0f}" height="17" fill="{colour}"/>')
            parts.append(f'<text x="{left + (bar and bar + 5):.0f}" y="{y}">{escape(row[column])}</text>')
    look = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {look}>', *parts, "</svg>\n"])


def _figure(cell: str) -> float:
    return float(cell.split()[0])


if __name__ == "__main__":
    (DOCS / "run.svg").write_text(run())
    (DOCS / "speed.svg").write_text(chart())
