#!/usr/bin/env bash
# usage: ray-submit.sh JOB.yaml [key=value ...]
#
# Runs scheduled.sh on a Ray cluster whose nodes have Reprise installed, follows its log, and exits with the job's code.
#   RAY_API_SERVER_ADDRESS  the cluster's job server (http://127.0.0.1:8265)
#   RAY_AUTH_TOKEN          the cluster's token, with RAY_AUTH_MODE=token, if it is not in ~/.ray/auth_token
#   REPRISE_DIR             the head node's folder in which the job's relative paths start (the one that you are in)
#   REPRISE_PYTHON          the interpreter on the head node (python3)
# REPRISE_DATE, REPRISE_TRIES and REPRISE_PAUSE_S are those of scheduled.sh.
set -eu

job=${1:?usage: ray-submit.sh JOB.yaml [key=value ...]}
shift
here=$(dirname "$0")
ray=$here/../.venv/bin/ray
[[ -x $ray ]] || ray=ray

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/upload"
cp "$job" "$scratch/upload/job.yaml"
cp "$here/scheduled.sh" "$scratch/upload"

# Ray passes a command through a shell, so the words travel in a file. It starts the command in a copy of the upload,
# which it later deletes: outputs must not land there.
{
    echo "uploaded=\$PWD"
    printf 'cd %q || exit 2\n' "${REPRISE_DIR:-$PWD}"
    printf 'export %q\n' "REPRISE_DATE=${REPRISE_DATE:-$(date +%F)}" "REPRISE_PYTHON=${REPRISE_PYTHON:-python3}" \
        "REPRISE_TRIES=${REPRISE_TRIES:-3}" "REPRISE_PAUSE_S=${REPRISE_PAUSE_S:-60}"
    printf "exec bash \"\$uploaded/scheduled.sh\" \"\$uploaded/job.yaml\""
    printf ' %q' executor=ray executor.address=auto "$@"
} >"$scratch/upload/start.sh"

"$ray" job submit --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" --working-dir "$scratch/upload" \
    -- bash start.sh | tee "$scratch/log"

# `ray job submit` has one exit code for every failure.
code=$(sed -n 's/^The job for .* ended with exit code \([0-9]*\)\.$/\1/p' "$scratch/log" | tail -n 1)
exit "${code:-1}"
