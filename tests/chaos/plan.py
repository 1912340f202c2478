"""All that a seed decides: the tasks, the limits, and the faults of each round."""

from dataclasses import dataclass
from random import Random

MODELS = ("anthropic:claude-haiku-4-5", "openai:gpt-4o-mini", "openai-chat:gpt-4o-mini")
TOKENS_A_CALL = 120
STEPS = 420
"""About how many programs a coordinator starts, and files it renames, in a whole run."""


@dataclass(frozen=True)
class Job:
    name: str
    worker: str
    part: str = "plain"
    """Or `shared` (two conflict), `left` and `right` (they pass alone and fail together), or `liar`."""
    side: str = "none"
    """What it keeps outside its files: a `stash` or a `branch`."""
    after: tuple[str, ...] = ()
    child: "Job | None" = None
    background: bool = False

    def family(self):
        return [self, *(self.child.family() if self.child else ())]


@dataclass(frozen=True)
class Blow:
    """What befalls a coordinator, `delay` seconds after its step number `step`."""

    kind: str
    """`kill`, `interrupt`, or a disk with no `blocks` or no `inodes` left."""
    step: int
    delay: float
    spare: int
    """Blocks or inodes that a full disk still has."""
    lasts: int | None
    """The steps after which a full disk has room again. None is until the coordinator has gone."""

    @property
    def takes_all(self):
        """Whether a kill is of every process, git too, as when a container is killed."""
        return self.step % 3 == 0

    @property
    def disks(self):
        return [("repo", "state"), ("state",), ("repo",)][self.step % 3]


@dataclass(frozen=True)
class Round:
    """One coordinator's life. By default nothing goes wrong."""

    blows: tuple[Blow, ...] = ()
    fates: tuple[tuple[str, str], ...] = ()
    """How a job's next process ends, by name."""
    model_faults: float = 0


class Plan:
    def __init__(self, seed):
        self.seed = seed
        dice = Random(seed)
        self.at_once = dice.randint(2, 4)
        self.model = dice.choice(MODELS)
        self.sandboxed = dice.random() < 0.2
        self.max_tokens = TOKENS_A_CALL * dice.randint(2, 9) if dice.random() < 0.3 else None
        self.tasks = _tasks(dice)
        self.jobs = {job.name: job for task in self.tasks for job in task.family()}
        count = dice.randint(1, 3)
        self.rounds = [_round(dice, self.jobs.values(), STEPS // count) for _ in range(count)]


def _tasks(dice):
    def job(name, workers=("shell", "native", "claude"), **keys):
        side = dice.choice(["none", "none", "none", "stash", "branch"])
        return Job(name, dice.choice(workers), side=side, **keys)

    def parent(name, child):
        return job(name, ["native"], child=child, background=dice.random() < 0.4)

    child = job("child", ["native", "claude"])
    groups = [
        [job("ours", part="shared"), job("theirs", part="shared")],
        [job("left", part="left"), job("right", part="right")],
        [parent("parent", parent("middle", child) if dice.random() < 0.3 else child)],
    ]
    if dice.random() < 0.3:
        groups.append([job("liar", part="liar")])
    dice.shuffle(groups)
    tasks = [task for group in groups for task in group]
    for name in ["next", "last"][: dice.choice([0, 1, 1, 2])]:
        honest = [task.name for task in tasks if task.part != "liar"]
        tasks.append(job(name, after=tuple(dice.sample(honest, dice.randint(1, 2)))))
    return tasks


def _round(dice, jobs, steps):
    def blow(kind):
        delay, spare = dice.choice([0, dice.uniform(0, 0.03)]), dice.choice([0, dice.randint(1, 12)])
        return Blow(kind, dice.randint(1, steps), delay, spare, dice.choice([None, dice.randint(1, 30)]))

    kinds = dice.choice(
        [["kill"]] * 4
        + [["blocks"]] * 2
        + [["inodes"], ["blocks", "kill"], ["interrupt"], ["interrupt", "kill"], []]
    )
    fates = {"claude": ["killed-early", "killed-late", "torn", "429", "500"]}
    return Round(
        tuple(map(blow, kinds)),
        tuple(
            (job.name, dice.choice(fates.get(job.worker, ["killed-early", "killed-late"])))
            for job in jobs
            if dice.random() < 0.2
        ),
        dice.choice([0.1, 0.3]),
    )
