#!/bin/bash
# A cluster for one program: sbatch examples/slurm.sbatch train.py
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --no-kill
set -euo pipefail

PATHWAYS_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export PATHWAYS_TOKEN
head="$(hostname):29000"

# The workers' own traffic is unencrypted in any case, so this trusts the cluster's network.
pathways serve --listen "$head" --insecure --workers "$SLURM_NTASKS" --drain-seconds 0 &
trap 'kill %1' EXIT
# Each takes its rank from SLURM_PROCID, and exits when the head does.
srun --kill-on-bad-exit=0 pathways worker --head "$head" &

JAX_PLATFORMS=proxy JAX_BACKEND_TARGET="$head" python "$@"
