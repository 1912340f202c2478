"""The tasks of `trees` on 70,000 files against 7,000."""

from pathlib import Path

from bench.trees import FILES, Project


def main(scratch: Path) -> None:
    walls = []
    for files in (FILES, 10 * FILES):
        (folder := scratch / str(files)).mkdir()
        project = Project(folder, files)
        walls.append([project.fanfold(f"{files:,} files, {name}").wall for name in ("first run", "pooled")])
    first, pooled = (large / small for small, large in zip(*walls, strict=True))
    print(f"  {first:.2f} x as long in a first run, and {pooled:.2f} x with trees in the pool")
