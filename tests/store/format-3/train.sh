echo "{\"step\": $SWEEP_ATTEMPT, \"total_steps\": 2, \"val_loss\": $1, \"accuracy\": 0.5}"
[ "$2" = no ]
