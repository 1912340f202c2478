#!/bin/sh
# Stands in for Claude Code. Its session is named after its job.
[ "$1" != auth ] || exit
for word; do [ "${before-}" != --resume ] || name=$word; before=$word; done
[ -n "${name-}" ] || name=$(sed -n 's/.*Do job \([a-z]*\)\..*/\1/p')
echo '{"type": "system", "subtype": "init", "session_id": "'"$name"'"}'
echo '{"type": "assistant", "message": {"content": [{"type": "text", "text": "transcript of '"$name"'"}]}}'
. "$MARKS/work.sh" >/dev/null
case $fate in
torn) printf '{"type": "result", "subty' ;;
429 | 500) echo '{"type": "result", "is_error": true, "result": "API Error", "api_error_status": '"$fate}"; exit 1 ;;
*)
    printf '{"type": "result", "result": "All checks pass.%6000s end of %s", %s}\n' . "$name" \
        '"usage": {"input_tokens": 100, "output_tokens": 20}'
    note paid
    ;;
esac
