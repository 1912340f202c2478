"""The program that turns HTML on stdin into Markdown. Its arguments are the page's URL and charset.

It is a process because a thread cannot be stopped, and a page can be made to take minutes.
"""

import re
import signal
import sys
from contextlib import suppress
from urllib.parse import urljoin

from bs4 import BeautifulSoup
from markdownify import MarkdownConverter

SECONDS = 60


def main(url: str, charset: str) -> None:
    signal.alarm(SECONDS)  # In case its parent is killed.
    page = BeautifulSoup(sys.stdin.buffer.read(), "html.parser", from_encoding=charset or None)
    for tag in page.select("script, style, template, svg, img[src^='data:']"):
        tag.decompose()
    for tag in page.select("a[href], img[src]"):
        key = "href" if tag.name == "a" else "src"
        with suppress(ValueError):
            tag[key] = urljoin(url, str(tag[key]))
    converter = MarkdownConverter(heading_style="atx", escape_underscores=False, escape_asterisks=False)
    try:
        text = converter.convert_soup(page)
    except RecursionError:  # Tags that are never closed nest without end.
        text = page.get_text("\n")
    sys.stdout.buffer.write(re.sub(r"\n{3,}", "\n\n", text).strip().encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
