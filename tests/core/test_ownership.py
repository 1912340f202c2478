from fanfold.core.ownership import overlaps, strays
from fanfold.core.task import Task


def test_overlapping_claims_warn_unless_the_tasks_are_ordered():
    claims = {"a": ("db/**",), "b": ("db/orders.py",), "c": ("docs",), "d": ("db",), "e": ("dbx/*.py",)}
    tasks = [
        Task(prompt="x", name=name, owns=owns, after=("b", "a") * (name == "d"))
        for name, owns in claims.items()
    ]
    assert list(overlaps(tasks, lambda path: False)) == [("a", "b", "db/orders.py")]
    assert strays(["docs/", "src/**/*.py"], ["docs/a.md", "src/a.py", "src/b/c.py", "src/a.txt"]) == [
        "src/a.txt"
    ]
