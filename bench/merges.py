"""Conflicted merges from projects' histories, merged by structure and compared with what was committed.

    python -m bench.merges REPOSITORY... [--differing FOLDER]

A merge counts if both sides have a file that git cannot merge. It is settled if no file is left in conflict.
It matches if each settled file has the tokens of the committed one, order aside. No check is run.
"""

import argparse
import asyncio
import re
from collections import Counter
from difflib import unified_diff
from pathlib import Path

from fanfold.fold.ladder import Ladder
from fanfold.trees.git import GitError
from fanfold.trees.repository import Repository

TOKEN = re.compile(rb"\w+|[^\w\s,]")


async def replay(folder: Path, most: int, differing: Path | None) -> Counter[str]:
    repo, seen = Repository.find(folder), Counter[str]()
    assert repo
    for row in repo.git.text(
        "rev-list", "--min-parents=2", "--max-parents=2", "--parents", "HEAD"
    ).splitlines():
        commit, ours, theirs = row.split()
        try:
            graft = repo.merge(ours, theirs, "Replay")
        except GitError:
            continue
        if not any({2, 3} <= stages.keys() for stages in graft.unmerged.values()):
            continue
        merge = await Ladder(repo, None).merge(ours, theirs, "Replay", "all")
        paths = [each.path for each in merge.resolved if each.how == "structure"]
        texts = repo.read([f"{side}:{path}" for side in (merge.commit, commit) for path in paths])
        pairs = {
            path: [texts.get(f"{side}:{path}", b"") for side in (merge.commit, commit)] for path in paths
        }
        differ = [
            path for path, (a, b) in pairs.items() if Counter(TOKEN.findall(a)) != Counter(TOKEN.findall(b))
        ]
        settled = not merge.conflicts and len(paths) == len(merge.resolved)
        seen.update(merges=1, settled=settled, matching=settled and not differ)
        seen.update(
            files=len(graft.conflicts), files_settled=len(paths), files_matching=len(paths) - len(differ)
        )
        for path in differ if differing else ():
            lines = (text.decode(errors="replace").splitlines(keepends=True) for text in pairs[path])
            name = f"{folder.name}-{commit[:8]}-{path.replace('/', '-')}.diff"
            (differing / name).write_text("".join(unified_diff(*lines, "merged", "committed")))
        if seen["merges"] == most:
            break
    return seen


def line(name: str, seen: Counter[str]) -> str:
    def shares(what: str, prefix: str) -> str:
        total, settled, same = seen[what], seen[f"{prefix}settled"], seen[f"{prefix}matching"]
        some = f"{settled:4} settled ({settled / (total or 1):3.0%})"
        return f"{total:5} {what}, {some}, {same:4} match ({same / (settled or 1):3.0%})"

    return f"{name:14}{shares('merges', '')};{shares('files', 'files_')}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repositories", nargs="+", type=Path, help="Clones. Loose objects are added to them.")
    parser.add_argument(
        "--most", type=int, default=100, help="Of each, the latest so many conflicted merges."
    )
    parser.add_argument("--differing", type=Path, help="Write a diff here for each file that does not match.")
    arguments, total = parser.parse_args(), Counter[str]()
    for repository in arguments.repositories:
        total += (seen := asyncio.run(replay(repository.resolve(), arguments.most, arguments.differing)))
        print(line(repository.name, seen), flush=True)
    print(line("all", total))
