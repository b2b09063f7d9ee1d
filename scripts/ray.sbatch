#!/usr/bin/env bash
# Runs `curate` or `prepare` on a Ray cluster that lives as long as this Slurm job:
#
#   sbatch --nodes=16 scripts/ray.sbatch curate data.train=/shared/crawl out=/shared/curated
#
# If the job ends early, submit it again to resume.
#SBATCH --job-name=pretrainer-data
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Only the processes of this job know the token, so no other user can run code on the cluster.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
port=${RAY_PORT:-6379}
address="$SLURMD_NODENAME:$port"

trap 'ray stop --force >/dev/null 2>&1' EXIT  # Slurm stops the other nodes when the job ends
ray start --head --port="$port" --include-dashboard=false >/dev/null
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpu-bind=none \
        --no-kill --kill-on-bad-exit=0 ray start --address="$address" --block >/dev/null &
fi

# Wait for up to five minutes, so that the command can check every node before it starts.
python - "$address" "$SLURM_JOB_NUM_NODES" <<'END'
import sys, time, ray

ray.init(sys.argv[1], logging_level="error")
deadline = time.monotonic() + 300
while len(ray.nodes()) < int(sys.argv[2]) and time.monotonic() < deadline:
    time.sleep(1)
END

pretrainer "$@" engine.ray="$address"
