import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.ownership import overlaps
from fanfold.flows.planning import Plan, task_file
from fanfold.flows.taskfile import read_task_file
from fanfold.testing import Shell
from tests.repos import git
from tests.running import NATIVE, fanfold, report

STEPS = [
    {"name": "Notes", "prompt": "notes", "owns": ["notes"]},
    {"name": "API", "prompt": "api", "owns": ["src/api"], "after": ["the schema"], "check": "test -e api"},
    {"name": "The schema", "prompt": "schema", "owns": ["db"]},
    {"name": "Tidy", "prompt": "tidy", "owns": ["src/**"], "after": ["The schema"]},
]


def planner(request):
    """Its first plan has a cycle."""
    if not request.prompt.startswith("Plan this"):
        return "Done." if request.step else Shell(f"touch {request.prompt}")
    cycle = [{"name": "a", "prompt": "a", "after": ["b"]}, {"name": "b", "prompt": "b", "after": ["a"]}]
    return json.dumps({"check": "true", "tasks": STEPS if request.turn else cycle})


@pytest.mark.thorough
def test_a_goal_becomes_a_file_that_runs_and_the_next_dry_run_has_an_estimate(repo, scripted):
    model = scripted(planner)
    said = fanfold("plan", "Add orders", "--model", NATIVE).stdout
    assert "cycle" in model.requests[1].last and "Write" not in model.requests[0].tools
    assert [line[2:].split("  (")[0].rstrip() for line in said.splitlines()[1:3]] == ["  └ api", "    └ tidy"]
    assert "fanfold run plan.yaml" in said and "Estimate" not in said
    assert "may hold your edits" in fanfold("plan", "Again", "-o", "plan.yaml", code=2).stderr
    result = report("plan", "Add orders", "--model", NATIVE, "--run")
    assert result["verified"] and (repo / "plan-2.yaml").exists()
    assert git(repo, "diff", "--name-only", "main", result["branch"]).split() == [
        "api",
        "notes",
        "schema",
        "tidy",
    ]
    calls, done = len(model.requests), fanfold("run", "plan.yaml", "--model", NATIVE, "--dry-run", "--json")
    low, high = json.loads(done.stdout)["estimate"]["cost_usd"]
    assert low < result["usage"]["cost_usd"] < high and len(model.requests) == calls
    assert "from 4 earlier tasks" in done.stderr


@pytest.mark.thorough
def test_batch_plans_and_runs_in_one_run(repo, scripted):
    scripted(planner)
    result = report("run", "batch", "--arg", "goal=Add orders", "--model", NATIVE)
    assert git(repo, "rev-list", "--count", f"main..{result['branch']}") == "4" and result["verified"]


def test_tasks_that_share_only_a_changelog_or_a_manifest_run_at_once():
    shared = ["CHANGES.rst", "pyproject.toml", "uv.lock", "src/__init__.py"]
    steps = [{"name": name, "prompt": name, "owns": [f"src/{name}.py", *shared]} for name in "abc"]
    steps.append({"name": "d", "prompt": "d", "owns": ["src/a.py", "CHANGES.rst"]})
    after = {task.name: task.after for task in Plan.model_validate({"tasks": steps}).ordered()}
    assert after == {"a": (), "b": (), "c": (), "d": ("a",)}


paths = st.lists(st.sampled_from(["a", "a/b", "a/**", "a/*.py", "a/x.py", "b", "c/d"]), max_size=2)
words = st.text("ab: #-\n'\"é{1", min_size=1).filter(str.strip)


@given(st.lists(st.tuples(paths, st.sets(st.integers(0, 7)), words), min_size=1, max_size=8))
def test_no_two_tasks_that_overlap_can_run_at_once_and_the_file_says_the_same(tmp_path_factory, steps):
    plan = Plan(
        tasks=[
            {
                "name": f"t{n}",
                "prompt": prompt,
                "owns": owns,
                "after": [f"t{m}" for m in after if n < m < len(steps)],
            }
            for n, (owns, after, prompt) in enumerate(steps)
        ]
    )
    tasks = plan.ordered()
    assert not list(overlaps(tasks, lambda path: False))
    assert all(set(task.after) <= {other.name for other in tasks[:n]} for n, task in enumerate(tasks))
    (file := tmp_path_factory.mktemp("plan") / "plan.yaml").write_text(task_file("Goal\nmore", tasks, {}))
    assert read_task_file(str(file)).tasks == tasks
