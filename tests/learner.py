"""A trainer whose loss falls to `--level`, and which saves when it gets SIGTERM."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--level", type=float)
parser.add_argument("--hold", type=int, help="stay at this step until `go` exists")
parser.add_argument("--file", action="store_true", help="write losses to a file, and not the log")
args = parser.parse_args()

saved = Path(os.environ["SWEEP_RUN_DIR"]) / "saved"
step = int(saved.read_text()) if saved.exists() else 0
signal.signal(signal.SIGTERM, lambda *_: sys.exit(not saved.write_text(str(step))))
while step < 200:
    while step == args.hold and not Path("go").exists():
        time.sleep(0.1)
    step += 1
    line = {"step": step, "total_steps": 200, "train_loss": args.level + 10 / (step + 9)}
    if args.file:
        time.sleep(0.05)  # A file counts once it is seen to grow.
        with saved.with_name("metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
    else:
        line |= {"val_loss": line["train_loss"] + 0.1} if step % 10 == 0 else {}
        print(json.dumps(line), flush=True)
