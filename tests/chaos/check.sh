# The run's check. It writes nothing in the tree, so a full disk cannot fail it.
for file in *.done; do
    alive="$MARKS/${file%.done}.alive"
    [ ! -e "$alive" ] || flock -sn "$alive" true || echo "outlived ${file%.done}" >>"$MARKS/ledger"
done
[ ! -e broken ] || exit 1
[ ! -e left.done ] || [ ! -e right.done ] || [ -e bridge ] || { echo "clash -" >>"$MARKS/ledger"; exit 1; }
echo passed - * >>"$MARKS/ledger"
