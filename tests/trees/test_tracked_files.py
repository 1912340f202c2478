import random

from fanfold.trees.repository import Repository
from fanfold.trees.tracked_files import list_tree


def test_a_listing_made_from_the_last_is_the_same_as_a_new_one(project, repo):
    chance, git = random.Random(0), project.git
    blobs = [git.text("hash-object", "-w", "--stdin", stdin=text) for text in (b"x", b"y")]

    def tree(depth):
        rows = ""
        for name in chance.sample(["a", "a.b", "b", "c\n"], chance.randint(1, 3)):
            kinds = [f"{mode} blob {chance.choice(blobs)}" for mode in (100644, 100755, 120000)]
            kinds += [f"160000 commit {chance.choice(blobs)[::-1]}"]
            inner = depth and chance.random() < 0.5
            rows += f"{f'040000 tree {tree(depth - 1)}' if inner else chance.choice(kinds)}\t{name}\0"
        return git.text("mktree", "-z", stdin=rows.encode())

    for _ in range(30):
        listing = list_tree(project, made := tree(2))
        assert listing == list_tree(Repository(repo, ""), made)
        order = list(listing.folders)
        assert all(order.index(folder.rpartition("/")[0]) < order.index(folder) for folder in order[1:])
