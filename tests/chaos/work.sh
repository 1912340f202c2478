# What every worker does, sourced with $name set. It may be cut off anywhere, and run again.
. "$MARKS/$name.job"
note() { echo "$1 $name ${2-}" >>"$MARKS/ledger"; }
read -r fate <"$MARKS/$name.fate"
: >"$MARKS/$name.fate"
meet() { if [ "$fate" = "$1" ]; then note end "$1"; kill -9 $$; fi; }
give_up() { note end failed; echo "$1"; exit 1; }
read -r mark </proc/sys/kernel/random/uuid

note start
true 2>/dev/null >"$MARKS/../escaped"
setsid flock -n "$MARKS/$name.alive" sleep 600 </dev/null >/dev/null 2>&1 &
echo "transcript of $name"

echo "$mark" >"$name.$mark" || give_up "no room"
note wrote "$mark"
case $side in
stash) echo "$mark" >>README.md && git stash push -qm "aside-$mark" README.md && note aside "aside-$mark" ||
    git checkout -q README.md ;;
branch) commit=$(git commit-tree -p HEAD -m "aside-$mark" 'HEAD^{tree}') &&
    git branch "side-$mark" "$commit" && note aside "aside-$mark" ;;
esac
sleep 0.03
meet killed-early

for other in $needs; do [ -s "$other.done" ] || give_up "lacks $other"; done
case $part in
shared) sed -i -e '/^[<=>|]\{7\}/d' -e "/^$name\$/d" -e "1a $name" shared.txt ;;
left) [ ! -e right.done ] || echo mended >bridge ;;
right) [ ! -e left.done ] || echo mended >bridge ;;
liar) echo broken >broken ;;
esac || give_up "no room"
echo "$mark" >"$name.done" || give_up "no room"
meet killed-late
note end worked
echo "worked: all checks pass"
