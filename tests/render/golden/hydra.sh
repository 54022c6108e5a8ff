#!/usr/bin/env bash
set -e
set -o pipefail
# On SIGTERM, let the running command save and exit, and start no further command.
trap 'trap "exit 143" DEBUG' TERM
[[ -z ${SWEEP_IMPORTS-} ]] || export PYTHONPATH=$SWEEP_IMPORTS${PYTHONPATH:+:$PYTHONPATH}
. "${SWEEP_WATCH:-/dev/null}"  # Note what fails, since a script may go on to exit 0.

# Unless `setup` has provided the launcher, take it from where sweep is installed.
command -v torchrun >/dev/null || PATH=$(dirname /venv/bin/python):$PATH
# A preemption notice reaches the launcher too, which would kill saving workers after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

torchrun \
    --nnodes 2 --nproc_per_node 8 --node_rank "$SWEEP_NODE_RANK" \
    --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" \
    -- sweeps/scripts/hydra_regression.py \
    hydra.run.dir=/project/runs/s/idx_0-run1 \
    optimizer.lr=0.01 \
    '+note="slow, but sure"'

