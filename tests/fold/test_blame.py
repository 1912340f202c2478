from fanfold.fold.blame import Blame
from fanfold.store.runs import find_run
from fanfold.trees.repository import Repository
from tests.repos import commit, git
from tests.running import run


async def test_a_line_leads_to_the_task_that_wrote_or_removed_it_also_in_a_copy(repo):
    commit(repo, {"list": "".join(f"{number}\n" for number in range(1, 31)), "old": "x\ny\n"})
    git(repo, "config", "blame.ignoreRevsFile", "missing")
    tasks = {"a": "sed -i '2,3s/$/a/' list; rm old", "b": "sed -i '4s/$/b/;20d' list", "c": "sed -i 10d list"}
    await run({name: {"prompt": tasks[name], "after": list(tasks)[:at]} for at, name in enumerate(tasks)})
    state = find_run(None, repo).read()
    git(repo, "switch", "-qc", "copy")
    git(repo, "-c", "user.name=Other", "cherry-pick", f"main..{state.tip}")
    for head in (state.tip, git(repo, "rev-parse", "HEAD")):
        blame = Blame(Repository.find(repo), state, head)
        written = [blame.task_of("list", *lines).name for lines in [(2, 2), (4, 4), (2, 4), (3, 4), (1, 1)]]
        assert written == ["a", "b", "a", "b", "a"]
        removed = [("list", 20, 20), ("list", 10, 10), ("list", 2, 2), ("old", 2, 2)]
        assert [blame.task_of(*place, removed=True).name for place in removed] == ["b", "c", "a", "a"]
        assert blame.task_of("README.md", 1, 1) is None and blame.task_of("nowhere", 1, 1) is None
