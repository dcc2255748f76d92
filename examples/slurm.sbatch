#!/bin/bash
# A cluster for one program: sbatch examples/slurm.sbatch train.py
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --no-kill

# With exec, a signal for this script reaches the program.
exec pathways slurm -- python "$@"
