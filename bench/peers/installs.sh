#!/bin/sh
# The plain way: the check in the checkout, then a linked worktree and a fresh install for each task, all at once.
# Usage: installs.sh TASK_FILE CHECK FOLDER
set -eu
sh -c "$2"
number=0
started=""
while read -r task; do
    number=$((number + 1))
    git worktree add -q --detach "$3/task-$number"
    (cd "$3/task-$number" && npm ci && sh -c "$task") </dev/null &
    started="$started $!"
done <"$1"
for process in $started; do
    wait "$process"
done
