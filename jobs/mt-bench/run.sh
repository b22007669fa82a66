#!/usr/bin/env bash
# usage: run.sh DIR [key=value ...] [-- key=value ...]
#
# Answers MT-bench into DIR/answers, judges each answer into DIR/verdicts, and gives the scores by category.
# The keys before -- are those of the job that answers, and the keys after it the judge's. Running it again resumes it.
#   REPRISE_PYTHON   the interpreter (this checkout's .venv, else python3)
set -eu

dir=${1:?usage: run.sh DIR [key=value ...] [-- key=value ...]}
shift
here=$(dirname "$0")
python=${REPRISE_PYTHON:-$here/../../.venv/bin/python}
[[ -n ${REPRISE_PYTHON:-} || -x $python ]] || python=python3

answer_keys=(dataset=mt-bench "output.dir=$dir/answers")
while [[ $# -gt 0 && $1 != -- ]]; do
    answer_keys+=("$1")
    shift
done
[[ $# -eq 0 ]] || shift

# Exit code 3 is a finished step with some rows that hold an error. Those get no score, and the others go on.
code=0
step() {
    "$python" -m "$@" || code=$?
    [[ $code == [03] ]] || exit "$code"
}

step pipeline.run "${answer_keys[@]}"
step pipeline.run "job=$here/judge.yaml" "dataset.template_file=$here/judge.jinja" \
    "dataset.path=$dir/answers" "output.dir=$dir/verdicts" "$@"
step pipeline.grade "$dir/answers" grader=judge "grader.run=$dir/verdicts"
step pipeline.report "$dir/answers"
exit "$code"
