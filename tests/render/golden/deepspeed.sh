#!/usr/bin/env bash
set -e
set -o pipefail
# On SIGTERM, let the running command save and exit, and start no further command.
trap 'trap "exit 143" DEBUG' TERM
[[ -z ${SWEEP_IMPORTS-} ]] || export PYTHONPATH=$SWEEP_IMPORTS${PYTHONPATH:+:$PYTHONPATH}
. "${SWEEP_WATCH:-/dev/null}"  # Note what fails, since a script may go on to exit 0.

# Unless `setup` has provided the launcher, take it from where sweep is installed.
command -v deepspeed >/dev/null || PATH=$(dirname /venv/bin/python):$PATH
# Name the GPUs: by default DeepSpeed counts from GPU 0, which may belong to another job.
devices=$(cut -d, -f1-8 <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 7)}")
if [[ $devices == *[!0-9,]* ]]; then
    # DeepSpeed takes no UUIDs. Use nvidia-smi's numbers, and have CUDA count in the same order.
    export CUDA_DEVICE_ORDER=PCI_BUS_ID
    listed=$(nvidia-smi -L) numbers=
    for uuid in ${devices//,/ }; do
        line=$(grep -F "(UUID: $uuid" <<<"$listed" || true)
        if [[ $line =~ ^GPU\ ([0-9]+): && $listed != *"UUID: MIG-"* ]]; then
            numbers+=,${BASH_REMATCH[1]}
        elif [[ $line && $(grep -c UUID: <<<"$listed") == 2 ]]; then
            numbers+=,0  # The job sees one GPU and one MIG instance of it, which CUDA calls 0.
        else
            echo "deepspeed template: error: DeepSpeed takes GPUs by number, and no number is" \
                "sure to mean $uuid. Use the template torchrun, which also runs DeepSpeed." >&2
            exit 1
        fi
    done
    devices=${numbers#,}
fi
last=$(tr , '\n' <<<"$devices" | sort -n | tail -n 1)
tr , '\n' <<<"$SWEEP_HOSTS" | sed "s/$/ slots=$((last + 1))/" >"$TMPDIR/hostfile"

deepspeed \
    --hostfile "$TMPDIR/hostfile" --include "${SWEEP_HOSTS//,/:$devices@}:$devices" \
    --no_ssh --node_rank "$SWEEP_NODE_RANK" \
    --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" \
    sweeps/scripts/zero_regression.py \
    --stage 1 \
    --lr 0.05 \
    --out /project/runs/s/idx_0-run1

