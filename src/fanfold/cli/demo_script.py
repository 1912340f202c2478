"""The project, tasks and script of `fanfold demo`."""

import asyncio
from dataclasses import dataclass
from threading import Event

from fanfold.testing import Call, Reply, Request, Think

FILES = {
    "README.md": "# shop\n\nPrices for a very small shop.\n",
    "config.py": 'FEATURES = ["cart"]\n',
    "prices.py": "def total(prices):\n    return sum(prices)\n",
    "test_prices.py": (
        "import unittest\n\nimport prices\n\n\nclass Prices(unittest.TestCase):\n"
        "    def test_sum(self):\n        self.assertEqual(prices.total([2, 3]), 5)\n"
    ),
}
_RECEIPT = 'from prices import total\n\n\ndef receipt(prices):\n    return f"Total: {total(prices)}"\n'
_RECEIPT_TEST = (
    "import unittest\n\nfrom receipts import receipt\n\n\nclass Receipts(unittest.TestCase):\n"
    '    def test_text(self):\n        self.assertEqual(receipt([2, 3]), "Total: 5")\n'
)
_PACE_SECONDS = 0.4  # Slow enough to watch.


def _edit(path: str, old: str, new: str) -> Call:
    return Call("Edit", file_path=path, old_string=old, new_string=new)


def _write(path: str, content: str) -> Call:
    return Call("Write", file_path=path, content=content)


@dataclass(frozen=True, slots=True)
class DemoTask:
    """One agent's task, and the scripted model's replies for it."""

    prompt: str
    steps: list[Reply]
    expected: str
    """The `merge` that its receipt should have."""
    loses_race_to: str | None = None
    conflicts: bool = False


TASKS = {
    "document-install": DemoTask(
        "Add install instructions to the README",
        [
            Call("Read", file_path="README.md"),
            _edit("README.md", "shop.\n", "shop.\n\nInstall it with `pip install .`\n"),
            "Added install instructions.",
        ],
        "merged",
    ),
    "enable-coupons": DemoTask(
        "Turn on the coupons feature",
        [_edit("config.py", '"cart"', '"cart", "coupons"'), "Coupons are on."],
        "merged",
    ),
    "enable-wishlist": DemoTask(
        "Turn on the wishlist feature",
        [_edit("config.py", '"cart"', '"cart", "wishlist"'), "The wishlist is on."],
        "merged",
        loses_race_to="enable-coupons",
        conflicts=True,
    ),
    "rename-total": DemoTask(
        "Rename total to subtotal",
        [
            Call("Grep", pattern="total"),
            [_edit("prices.py", "total", "subtotal"), _edit("test_prices.py", ".total", ".subtotal")],
            "Renamed it everywhere.",
        ],
        "merged",
    ),
    "print-receipts": DemoTask(
        "Add printed receipts, with a test",
        [
            [Think("total() gives the sum."), _write("receipts.py", _RECEIPT)],
            _write("test_receipts.py", _RECEIPT_TEST),
            "Done, and all tests pass.",
        ],
        "rejected",
        loses_race_to="rename-total",
    ),
}


class Script:
    """The scripted model. Set `ended[name]` as each agent ends, so that tasks land in a fixed order."""

    def __init__(self) -> None:
        self.ended = {name: Event() for name in TASKS}

    async def __call__(self, request: Request) -> Reply:
        task = next(task for task in TASKS.values() if task.prompt in request.prompt)
        await asyncio.sleep(_PACE_SECONDS)
        if "Write" not in request.tools:
            return '{"approved": true, "findings": []}'
        while task.loses_race_to and request.turn and not self.ended[task.loses_race_to].is_set():
            await asyncio.sleep(0.05)
        return task.steps[min(request.step, len(task.steps) - 1)]
