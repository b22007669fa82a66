#!/usr/bin/env bash
# usage: scheduled.sh JOB.yaml [key=value ...]
#
# Runs a job file for one date, and tries again after a failure that may pass. Exits with the job's own code.
#   REPRISE_DATE     the scheduled date (today)
#   REPRISE_TRIES    how often to start the job (3)
#   REPRISE_PAUSE_S  seconds between two tries (60)
#   REPRISE_PYTHON   the interpreter (this checkout's .venv, else python3)
set -u

job=${1:?usage: scheduled.sh JOB.yaml [key=value ...]}
shift
python=${REPRISE_PYTHON:-$(dirname "$0")/../.venv/bin/python}
[[ -n ${REPRISE_PYTHON:-} || -x $python ]] || python=python3
date=${REPRISE_DATE:-$(date +%F)} # fixed once, so that a retry after midnight resumes the same folder
tries=${REPRISE_TRIES:-3}

child='' stopped=''
# shellcheck disable=SC2317 # the traps call it
stop() {
    stopped=$1
    [[ -z $child ]] || kill -TERM "$child" 2>/dev/null
}
trap 'stop 130' INT
trap 'stop 143' TERM

# The shell runs a trap during `wait`, but not while a command is in the foreground.
await() {
    "$@" &
    child=$!
    wait "$child"
    code=$?
    [[ -z $stopped ]] || wait "$child"
    child=''
}

for ((try = 1; ; try++)); do
    await "$python" -m pipeline.run "job=$job" "date=$date" "$@"
    # 2 is bad input and 3 is rows with errors: another try would end the same way.
    [[ -z $stopped && $code != [023] && $try -lt $tries ]] || break
    echo "Try $try of $tries ended with exit code $code. The next one resumes it." >&2
    await sleep "${REPRISE_PAUSE_S:-60}"
    [[ -z $stopped ]] || break
done
code=${stopped:-$code}
echo "The job for $date ended with exit code $code." >&2
exit "$code"
