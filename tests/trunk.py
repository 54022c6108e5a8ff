"""A trainer that takes no time to start, keeps only its last checkpoint and can grow from one."""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--every", type=int, default=5, help="steps between checkpoints")
parser.add_argument("--pace", type=float, default=0.01, help="seconds a step")
parser.add_argument("--keep", type=int, default=99, help="checkpoints")
parser.add_argument("--init", type=Path, help="a checkpoint to start from, if it has none")
parser.add_argument("--hold-at", type=int, help="stay at this step until `go` exists")
parser.add_argument("--fail-at", type=int, help="fail at this step, unless `go` exists")
parser.add_argument("--forget", action="store_true", help="never resume")
parser.add_argument("--scribble", action="store_true", help="save over --init at the end")
args, _ = parser.parse_known_args()

run_dir, idx = Path(os.environ["SWEEP_RUN_DIR"]), int(os.environ["SWEEP_IDX"])


def saved():
    whole = (path.parent for path in run_dir.glob("ckpt-*/weights"))
    return sorted(whole, key=lambda path: int(path.name[5:]))


start = None if args.forget else (saved() or [args.init])[-1]
weights = json.loads((start / "weights").read_text()) if start else []  # Who trained each step.
while (step := len(weights)) < args.steps:
    time.sleep(args.pace)
    if step == args.fail_at and not Path("go").exists():
        raise RuntimeError("the data is corrupt")
    if step == args.hold_at and not Path("go").exists():
        continue
    weights.append(idx)
    step += 1
    print(json.dumps({"step": step, "total_steps": args.steps, "train_loss": 2 + idx + 1 / step}))
    if step % args.every == 0 or step == args.steps:
        (run_dir / f"ckpt-{step}").mkdir(exist_ok=True)
        (run_dir / "draft").write_text(json.dumps(weights))
        (run_dir / "draft").replace(run_dir / f"ckpt-{step}/weights")
        for old in saved()[: -args.keep]:
            shutil.rmtree(old)
(run_dir / "final").write_text(json.dumps(weights))
if args.scribble:
    (args.init / "weights").write_text(json.dumps(weights))
