import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fanfold.core.errors import FanfoldError
from fanfold.trees.pool import TreePool
from fanfold.trees.repository import Repository
from tests.repos import commit, git, make_repo
from tests.trees.support import REF, on_disk, output_of, paths, sh, side_commit, spawn, users_state, wait_for

WORKING = f"""
    tree = pool.acquire(); tree.open(project.head()); tree.begin(["{REF}"], "Work")
    subprocess.run("echo s > README.md; git stash -q; echo w > work", shell=True, cwd=tree.path)
    print(tree.path)
    input()
    tree.snapshot()
"""


@pytest.fixture
def pool(project, tmp_path):
    return TreePool(project, tmp_path / "pool")


def kill(process):
    process.kill()
    process.communicate()


def test_acquire_takes_the_preferred_tree_then_a_free_one_then_a_new_one(pool):
    trees = [pool.acquire() for _ in range(3)]
    for tree in trees:
        tree.release()
    *others, last = sorted(tree.path for tree in trees)
    again = [pool.acquire(prefer=last) for _ in range(4)]
    assert [tree.path for tree in again[:3]] == [last, *others]
    assert again[3].path not in (last, *others)
    for tree in again:
        tree.release()


def test_two_processes_each_open_sixteen_trees_at_once(repo, project):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def work(n):
            name, tree = f"{os.getpid()}-{n}", pool.acquire()
            tree.open(project.head()); tree.begin([f"refs/fanfold/run/{name}"], "Work")
            deed = f"touch {name}; git stash -qu; git stash pop -q; git branch -qD main"
            subprocess.run(deed, shell=True, cwd=tree.path, check=True, stdout=subprocess.DEVNULL)
            assert [change.path for change in tree.snapshot().files] == [name]
            return tree
        trees = list(ThreadPoolExecutor(16).map(work, range(16)))
        print(*(tree.path for tree in trees))
        sys.stdin.read()
    """
    locks = [repo / ".git" / name for name in ("index.lock", "config.lock", "HEAD.lock")]
    for lock in locks:
        lock.touch()
    before, processes = users_state(repo), [spawn(repo, code) for _ in range(2)]
    used = {path for process in processes for path in process.stdout.readline().split()}
    assert [output_of(process) for process in processes] == ["", ""]
    assert len(used) == len(project.refs("refs/fanfold/")) == 32
    assert users_state(repo) == before and all(lock.exists() for lock in locks)


@pytest.mark.parametrize("way", [TreePool.rescue, TreePool.clean, lambda pool: pool.acquire().release()])
def test_the_work_of_a_killed_holder_is_rescued(repo, project, pool, way):
    process = spawn(repo, WORKING)
    process.stdout.readline()
    pool.rescue()
    assert project.refs(REF) == {}
    kill(process)
    way(pool)
    assert git(repo, "show", f"{REF}:work", f"{REF}-stash-1:README.md") == "w\ns"


@pytest.mark.parametrize("who", ["rescuer", "orphaned git"])
def test_rescue_waits_for_whoever_is_at_the_tree(repo, tmp_path, who):
    commit(repo, {".gitattributes": "work filter=slow\n"})
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    git(repo, "config", "filter.slow.clean", f"if mkdir {tmp_path}/waiting; then {wait}; fi; cat")
    process = spawn(repo, WORKING)
    process.stdout.readline()
    if who == "rescuer":
        kill(process)
        process = spawn(repo, "pool.rescue()")
        wait_for(tmp_path / "waiting")
    else:
        print(file=process.stdin, flush=True)
        wait_for(tmp_path / "waiting")
        kill(process)
    pool = TreePool(Repository.find(repo), tmp_path / "pool")
    pool.acquire().release()  # It must not wait.
    with ThreadPoolExecutor() as threads:
        rescue = threads.submit(pool.rescue)
        try:
            with pytest.raises(TimeoutError):
                rescue.result(timeout=0.2)
        finally:
            (tmp_path / "go").touch()
        rescue.result()
    assert git(repo, "show", f"{REF}:work") == "w"
    process.wait()


def test_a_tree_whose_snapshot_fails_is_kept_until_it_succeeds(repo, project, pool, start):
    tree = start()
    sh(tree.path, "echo w > work")
    project.pin({f"{REF}/blocker": project.head()})
    with pytest.raises(FanfoldError):
        tree.snapshot()
    tree.release()
    other = pool.acquire(prefer=tree.path)
    other.release()
    assert other.path != tree.path
    (kept,) = pool.clean()[1]
    assert kept.path == tree.path and kept.size > 0 and "could not be saved" in kept.reason
    project.pin({f"{REF}/blocker": None})
    pool.rescue()
    assert git(repo, "show", f"{REF}:work") == "w"


def test_a_late_rescue_does_not_overwrite_newer_work(repo, project, pool, start):
    project.pin({REF: project.head()})
    old, new = start(), start()
    sh(old.path, "echo old > work")
    sh(new.path, "echo new > work")
    new.snapshot()
    old.release()
    pool.rescue()
    assert git(repo, "show", *(f"{ref}:work" for ref in project.refs(REF))) == "new\nold"


def test_a_rescue_replaces_what_the_ref_held_at_the_start(repo, project, pool, start):
    project.pin({REF: project.head()})
    tree = start()
    sh(tree.path, "echo w > work")
    tree.release()
    pool.rescue()
    assert (list(project.refs(REF)), git(repo, "show", f"{REF}:work")) == ([REF], "w")


def test_clean_keeps_untracked_work_and_leaves_a_live_runs_tree(repo, tmp_path, project, pool):
    process = spawn(repo, WORKING)
    live = process.stdout.readline().strip()
    tree = pool.acquire()
    tree.open(project.head())
    tree.begin(["refs/fanfold/old/task"], "Work")
    sh(tree.path, "echo u > untracked; echo mine > ../../notes")
    tree.release()
    freed, kept = pool.clean()
    assert freed > 0 and not tree.path.parent.exists()
    assert {str(item.path): item.reason for item in kept} == {
        live: "a live run is using it",
        str(tmp_path / "pool/notes"): "fanfold did not make it",
    }
    assert git(repo, "show", "refs/fanfold/old/task:untracked") == "u"
    print(file=process.stdin, flush=True)
    output_of(process)
    assert git(repo, "show", f"{REF}:work") == "w"


def test_clean_never_takes_a_tree_from_its_holder(project, pool):
    def use(n):
        if n % 2:
            return pool.clean()
        tree = pool.acquire()
        tree.open(project.head())
        assert sorted(on_disk(tree.path)) == ["README.md", "config.txt"]
        return tree.release()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(use, range(60)))
    assert pool.clean()[1] == []


def test_our_own_stale_index_lock_is_cleared(project, start):
    tree = start(begin=False)
    (tree.path / "../index.lock").touch()
    tree.open(project.head())
    assert not (tree.path / "../index.lock").exists()


@pytest.mark.parametrize("event", ["gc", "sha1", "sha256"])
def test_a_pooled_tree_survives_its_objects_going_away(repo, start, monkeypatch, event):
    tree = start(begin=False)
    tree.open(side_commit(repo, "mkdir old; echo old | tee old/a README.md"))
    tree.release()
    if event == "gc":
        git(repo, "gc", "-q", "--prune=now")
    else:
        shutil.rmtree(repo)
        monkeypatch.setenv("GIT_DEFAULT_HASH", event)
        make_repo(repo, {"README.md": "new\n"})
    again = start()
    assert (again.path, on_disk(again.path)) == (tree.path, on_disk(repo))
    sh(again.path, "echo w > work")
    assert paths(again.snapshot()) == ["work"]
    git(repo, "fsck")
