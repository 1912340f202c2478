# Runs OpenCode on a folder of links to its data, less auth.json. Saving any token would otherwise write
# the agent's copy of the logins, which has no refresh tokens, over the user's.
data=${XDG_DATA_HOME:-$HOME/.local/share}
own=$(mktemp -d "${TMPDIR:-/tmp}/fanfold-XXXXXX") && mkdir "$own/opencode" || exit
for each in "$data"/* "$data"/opencode/*; do
    case $each in
        "$data/opencode" | "$data/opencode/auth.json") ;;
        *) [ ! -e "$each" ] || ln -s "$each" "$own${each#"$data"}" ;;
    esac
done
XDG_DATA_HOME=$own exec "$@"
