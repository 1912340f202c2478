# Read before each command of claude or gemini. It removes the keys that are for the CLI alone.
# Each CLI marks its commands with a variable. A script that only starts the CLI keeps the keys.
if [ -n "${CLAUDECODE-}${GEMINI_CLI-}" ]; then eval "unset FANFOLD_HIDDEN ${FANFOLD_HIDDEN-}"; fi
if [ -f "${FANFOLD_USER_ENV_FILE-}" ]; then . "$FANFOLD_USER_ENV_FILE"; fi
