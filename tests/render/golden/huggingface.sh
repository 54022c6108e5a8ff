#!/usr/bin/env bash
set -e
set -o pipefail
# On SIGTERM, let the running command save and exit, and start no further command.
trap 'trap "exit 143" DEBUG' TERM
[[ -z ${SWEEP_IMPORTS-} ]] || export PYTHONPATH=$SWEEP_IMPORTS${PYTHONPATH:+:$PYTHONPATH}
. "${SWEEP_WATCH:-/dev/null}"  # Note what fails, since a script may go on to exit 0.

# Unless `setup` has provided the launcher, take it from where sweep is installed.
command -v accelerate >/dev/null || PATH=$(dirname /venv/bin/python):$PATH
# A preemption notice reaches the launcher too, which would kill saving workers after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
# If there is no GPU, accelerate silently lets each rank train alone, so fail here instead.
python3 -c 'import torch; assert torch.cuda.is_available(), "no GPU: set use_cpu = true to do without"'
# MULTI_GPU is used for CPUs and one GPU too: no other mode connects ranks and lets them save.
printf '%s\n' 'compute_environment: LOCAL_MACHINE' 'distributed_type: MULTI_GPU' \
    >"$TMPDIR/accelerate.yaml"
# Resume from the last complete checkpoint. The Trainer writes trainer_state.json last.
resume=()
while read -r folder; do
    if grep -qsx '}' "$folder/trainer_state.json" && [[ ! -e $folder/checkpoint-is-incomplete.txt ]]
    then resume=(--resume_from_checkpoint "$folder"); fi
done < <(printf '%s\n' /project/runs/s/idx_0-run1/checkpoint-* | sort -V)

accelerate launch --config_file "$TMPDIR/accelerate.yaml" \
    --num_machines 2 --num_processes 16 --machine_rank "$SWEEP_NODE_RANK" \
    --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \
    --gpu_ids all --rdzv_backend static --deepspeed_multinode_launcher standard \
    --mixed_precision no \
    sweeps/scripts/trainer_gpt2.py \
    --output_dir /project/runs/s/idx_0-run1 \
    --learning_rate 0.003 \
    --max_steps 60 \
    --logging_steps 10 \
    --save_steps 20 \
    --save_total_limit 2 \
    "${resume[@]}"

