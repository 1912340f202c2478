#!/bin/sh
# The plain way: a linked worktree for each task, and `git merge` under a lock.
# Usage: worktrees.sh TASK_FILE JOBS CHECK SCRATCH. The result is the branch `result`.
set -eu
if [ "$1" != --one ]; then
    export TASKS="$1" CHECK="$3" SCRATCH="$4"
    git worktree add -q -b result "$SCRATCH/result"
    (cd "$SCRATCH/result" && sh -c "$CHECK")
    seq "$(wc -l <"$TASKS")" | xargs -P "$2" -n 1 sh "$0" --one
    exit
fi
tree="$SCRATCH/task-$2"
# Concurrent `worktree add`s race in .git, so only the checkout itself runs outside the lock.
flock "$SCRATCH/add.lock" git worktree add -q --no-checkout --no-track -b "task-$2" "$tree" result
(
    cd "$tree"
    git reset -q --hard
    sh -c "$(sed -n "$2p" "$TASKS")"
    git add -A
    git commit -qm "Task $2"
    sh -c "$CHECK"
)
flock "$SCRATCH/merge.lock" sh -c 'cd "$SCRATCH/result" && git merge -q --no-edit "$1" && sh -c "$CHECK"' sh "task-$2"
rm -rf "$tree"
flock "$SCRATCH/add.lock" git worktree prune
