#!/usr/bin/env bash
# Trains under Slurm until the run is finished, however often the job ends early:
#
#   sbatch --nodes=8 scripts/train.sbatch llama-70b data.train=/shared/corpus out=/shared/run
#
# Five minutes before the time limit the ranks get a signal, save and exit, and the job is requeued.
# They save on scancel and on preemption too; Slurm itself requeues a job that it has preempted.
#SBATCH --job-name=pretrainer
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

max_failures=5  # in a row; a job that saves and exits does not count
failures="${SLURM_SUBMIT_DIR:-.}/.pretrainer-failures-$SLURM_JOB_ID"

terminated=0
trap 'terminated=1' TERM  # keep running while the ranks save a checkpoint
export SLURM_WAIT=0  # rank 0 goes on exporting after the other ranks have exited
result=$(srun pretrainer train "$@" --json)
status=$?
echo "$result"
((terminated)) && exit "$status"

if ((status == 0)); then
    rm -f "$failures"
    [[ $result == *'"interrupted": true'* ]] || exit 0
elif ((status == 2)); then
    exit 2  # a mistake in the config or the data, which a retry would not fix
else
    echo "$status" >>"$failures"
    (($(wc -l <"$failures") >= max_failures)) && exit "$status"
fi
scontrol requeue "$SLURM_JOB_ID"
