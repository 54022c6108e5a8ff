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
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}

torchrun \
    --nnodes 2 --nproc_per_node 8 --node_rank "$SWEEP_NODE_RANK" \
    --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" \
    -- Megatron-LM/pretrain_gpt.py \
    --num-layers 4 \
    --hidden-size 256 \
    --num-attention-heads 4 \
    --seq-length 1024 \
    --global-batch-size 128 \
    --micro-batch-size 8 \
    --train-iters 1526 \
    --lr 0.001 \
    --min-lr 0.0001 \
    --lr-decay-style cosine \
    --log-interval 10 \
    --eval-interval 153 \
    --eval-iters 100 \
    --save-interval 153 \
    --save /project/runs/s/idx_0-run1 \
    --exit-signal-handler \
    --mock-data \
    --tokenizer-type NullTokenizer \
    --vocab-size 50303 \
    --load /project/runs/s/idx_0-run1 \
    --lr-warmup-fraction 0.01 \
    --max-position-embeddings 1024 \
    --split 969,30,1 \
    --log-throughput \
    --bf16

