"""A trainer that takes no time to start: it counts steps, keeps a checkpoint and can misbehave."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--pace", type=float, default=0.01, help="seconds a step")
parser.add_argument("--on-term", choices=["save", "die", "ignore"], default="save")
parser.add_argument("--forget", action="store_true", help="never resume")
parser.add_argument("--quit-after", type=int, help="exit 0 after this many steps of an attempt")
parser.add_argument("--hold-at", type=int, help="in attempt 1, stay at this step until `go` exists")
parser.add_argument("--loss", type=float, default=2.0)
parser.add_argument("--save-at", type=int, help="keep this step's checkpoint, as `step-N`")
parser.add_argument("--init", type=Path, help="a checkpoint to start from")
args, _ = parser.parse_known_args()

run_dir = Path(os.environ["SWEEP_RUN_DIR"])
checkpoint = run_dir / "step"
attempt = int(os.environ["SWEEP_ATTEMPT"])
if os.environ["SWEEP_NODE_RANK"] != "0":
    sys.exit()
with (run_dir / "starts").open("a") as starts:
    starts.write(f"{attempt} {os.getpid()}\n")

stopping = []
handlers = {"save": lambda *_: stopping.append(1), "die": signal.SIG_DFL, "ignore": signal.SIG_IGN}
signal.signal(signal.SIGTERM, handlers[args.on_term])

if args.init and not checkpoint.exists():
    checkpoint.write_text(args.init.read_text())
first = step = int(checkpoint.read_text()) if checkpoint.exists() and not args.forget else 0
while step < args.steps and not stopping and step - first != args.quit_after:
    time.sleep(args.pace)
    if attempt == 1 and step == args.hold_at and not Path("go").exists():
        print("still here")
        time.sleep(0.1)
        continue
    step += 1
    print(json.dumps({"step": step, "total_steps": args.steps, "train_loss": args.loss + 1 / step}))
    if step == args.save_at:
        (run_dir / f"step-{step}").write_text(str(step))
    checkpoint.with_suffix(".tmp").write_text(str(step))
    checkpoint.with_suffix(".tmp").replace(checkpoint)
if step == args.steps:
    print(json.dumps({"step": step, "total_steps": args.steps, "val_loss": args.loss}))
