#!/usr/bin/env bash
# usage: sbatch slurm.sbatch JOB.yaml DATE [key=value ...]
#
# The date is an argument, so a requeued job keeps it and resumes the same folder.
# The job must run on the GPU that it is given. For a CPU partition, add the word engine.device=cpu.
#   REPRISE_PYTHON  the interpreter (python3)
#   REPRISE_TRIES   how often the job may start (10)
#SBATCH --job-name=reprise
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

job=${1:?usage: sbatch slurm.sbatch JOB.yaml DATE [key=value ...]}
date=${2:?give the scheduled date, such as 2026-12-25}
shift 2

# USR1 says that the time limit is near. TERM is scancel or a preemption, after which Slurm itself decides.
# The traps come first, so that no signal finds the job started and this script unprepared.
cancelled='' stopping='' child=''
stop() {
    stopping=yes
    [[ -z $child ]] || kill -TERM "$child"
}
trap stop USR1
trap 'cancelled=yes; stop' TERM
"${REPRISE_PYTHON:-python3}" -m pipeline.run "job=$job" "date=$date" engine.device=cuda "$@" &
child=$!
[[ -z $stopping ]] || stop
wait "$child"
code=$?
if ((code > 128)); then # a trap cuts the first wait short
    wait "$child"
    code=$?
fi

if [[ -z $cancelled && $code != [023] ]] && ((${SLURM_RESTART_COUNT:-0} + 1 < ${REPRISE_TRIES:-10})); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
