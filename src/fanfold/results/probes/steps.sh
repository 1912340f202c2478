# Runs a command line so that one failure hides nothing after it. keep_going.py sets this up, and reads the
# file `steps`. It is sourced by the check's shell, and by those that make and npm start for their lines.
# The file `owed` holds the code of a failure that make or npm was not told of, so that it would go on.

fanfold_newline='
'

# Whether $1 has the operator $2 outside any quotes or brackets: what comes before it then parses.
fanfold_has() {
    fanfold_head='' fanfold_tail=$1
    while case $fanfold_tail in *"$2"*) ;; *) return 1 ;; esac do
        fanfold_head=$fanfold_head${fanfold_tail%%"$2"*} fanfold_tail=${fanfold_tail#*"$2"}
        /bin/sh -n -c "$fanfold_head" 2>/dev/null && return
        fanfold_head=$fanfold_head$2
    done
}

# Whether $1 is no more than `a && b && c`.
fanfold_is_chain() {
    case $1 in *'[['* | *'<<'* | '#'*) return 1 ;; *'&&'*) ;; *) return 1 ;; esac
    for fanfold_operator in '||' ';' ' #' ' & '; do
        fanfold_has "$1" "$fanfold_operator" && return 1
    done
    fanfold_lines=$1
    while fanfold_has "$fanfold_lines" "$fanfold_newline"; do
        case $fanfold_head in *\\) fanfold_lines=${fanfold_head%?}$fanfold_tail ;; *) return 1 ;; esac
    done
    return 0
}

# Whether what follows the step $1 depends on it, as on `cd`.
fanfold_prepares() {
    fanfold_word=${1#"${1%%[![:space:]\\]*}"}
    case ${fanfold_word%%[[:space:]]*} in
    cd | pushd | . | source | export | eval | set | mkdir | cp | mv | ln | rm | test | '[' | command | which) ;;
    *=*) case $fanfold_word in *'=$('*')' | *'=$('*') ' | *'="$('*')"' | *'="$('*')" ') ;; *) return 1 ;; esac ;;
    *) return 1 ;;
    esac
}

# Only a step that names make or npm gets their variables, so that tests which run them see no change.
fanfold_arrange() {
    [ "${MAKEFILES-}" != "$fanfold_folder/steps.mk" ] || unset MAKEFILES
    [ "${npm_config_script_shell-}" != "$fanfold_folder/script" ] || unset npm_config_script_shell
    case " $1" in *[!c]make*)
        [ ! -e "$fanfold_folder/steps.mk" ] || export MAKEFILES="${MAKEFILES-$fanfold_folder/steps.mk}" ;;
    esac
    case $1 in *npm* | *yarn*)
        [ ! -x "$fanfold_folder/script" ] || export npm_config_script_shell="$fanfold_folder/script" ;;
    esac
    case $1 in *cargo*test*) cargo() { fanfold_cargo "$@"; } ;; esac
    case $1 in *go*test*-failfast*) go() { fanfold_without go "$@"; } ;; esac
    case $1 in *ctest*--stop-on-failure*) ctest() { fanfold_without ctest "$@"; } ;; esac
}

fanfold_cargo() {
    case " $* " in
    *' --no-fail-fast '*) ;;
    ' test '*) shift && set -- test --no-fail-fast "$@" ;;
    esac
    command cargo "$@"
}

fanfold_without() {
    for fanfold_word; do
        shift
        case $fanfold_word in -failfast* | --stop-on-failure) ;; *) set -- "$@" "$fanfold_word" ;; esac
    done
    command "$@"
}

fanfold_record() {
    if [ -z "$fanfold_owner" ] && [ -s "$fanfold_folder/owed" ]; then
        [ "$fanfold_code" != 0 ] || read -r fanfold_code <"$fanfold_folder/owed"
        : >"$fanfold_folder/owed"
    fi
    printf '%s\0%s\0%s\0%s\0' "$fanfold_code" "$fanfold_owner" "$1" "${2-}" >>"$fanfold_folder/steps"
    [ "$fanfold_first" != 0 ] || fanfold_first=$fanfold_code
}

# Run each step of $fanfold_rest, and leave the code of the first that failed in $fanfold_first.
fanfold_steps() {
    fanfold_first=0
    if fanfold_is_chain "$fanfold_rest"; then
        while fanfold_has "$fanfold_rest" '&&'; do
            fanfold_step=$fanfold_head fanfold_rest=$fanfold_tail
            fanfold_arrange "$fanfold_step"
            eval "$fanfold_step" && fanfold_code=0 || fanfold_code=$?
            if [ "$fanfold_code" != 0 ] && fanfold_prepares "$fanfold_step"; then
                fanfold_record "$fanfold_step" stopped
                return 0
            fi
            fanfold_record "$fanfold_step"
        done
    fi
    fanfold_step=$fanfold_rest
    # In a condition the shell would ignore `set -e`, which the last step may rely on.
    case $- in *e*) fanfold_strict=-e ;; *) fanfold_strict=+e ;; esac
    set +e
    (fanfold_arrange "$fanfold_rest"; set "$fanfold_strict"; eval "$fanfold_rest")
    fanfold_code=$?
    fanfold_record "$fanfold_rest"
}

fanfold_owe() {
    echo "$1" >>"$fanfold_folder/owed"
    exit 0
}

# A Makefile's own PYTHONPATH would drop the probe, and with it the runner's going on.
fanfold_keep_probe() {
    case $fanfold_rest in
    *PYTHONPATH=*PYTHONPATH*) ;;
    PYTHONPATH=[!\ ]*) fanfold_rest="FANFOLD_PYTHONPATH= PYTHONPATH=$fanfold_folder:${fanfold_rest#*=}" ;;
    esac
    case ${PYTHONPATH-} in
    *"$fanfold_folder"*) ;;
    *) export PYTHONPATH="$fanfold_folder${PYTHONPATH:+:$PYTHONPATH}" ;;
    esac
}

# For a line of the recipe for the target $1. Lines that build a file, and $(shell ...), run as they are.
fanfold_recipe() {
    fanfold_owner="make ${1#:}" fanfold_rest=$2
    case $1 in : | */* | *.* | :cmTC_*) fanfold_arrange "$2"; set --; eval "$fanfold_rest"; exit ;; esac
    case $2 in *pytest* | *unittest*) fanfold_keep_probe ;; esac
    fanfold_steps
    if [ "$fanfold_first" != 0 ] && ! fanfold_prepares "$fanfold_step"; then
        grep -qxF -e "${1#:}" -e '*' "$fanfold_folder/told-targets" || fanfold_owe 2
    fi
    exit "$fanfold_first"
}

# For a script of package.json. npm runs `pretest`, `test` and `posttest` only while they pass.
fanfold_script() {
    fanfold_event=${npm_lifecycle_event-}
    fanfold_owner="npm run $fanfold_event" fanfold_rest=$1
    fanfold_steps
    if [ "$fanfold_first" != 0 ] && grep -qxF -e "$fanfold_event" "$fanfold_folder/followed-scripts"; then
        fanfold_owe "$fanfold_first"
    fi
    exit "$fanfold_first"
}
