# sh train.sh STEPS BATCH
[ "$2" -le 4 ] || { echo "MemoryError: the batch does not fit"; exit 1; }
mkdir -p "$SWEEP_RUN_DIR/ckpt-$1"
echo "{\"step\": $1, \"total_steps\": $1, \"train_loss\": 2, \"val_loss\": 2.$1}"
