"""A trainer whose ranks meet over TCP and step together. Each leaves what it saw in the run folder.

It saves only when it is told to, and holds at step 2 until the file `go` exists.
"""

import json
import os
import shutil
import signal
import socket
import time
from pathlib import Path

STEPS = 9
rank, nodes, attempt = (int(os.environ[f"SWEEP_{x}"]) for x in ("NODE_RANK", "NODES", "ATTEMPT"))
run_dir, master = Path(os.environ["SWEEP_RUN_DIR"]), os.environ["MASTER_ADDR"]
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))

if rank == 0:
    server = socket.create_server((master, int(os.environ["MASTER_PORT"])))
    peers = [server.accept() for _ in range(nodes - 1)]
else:
    while socket.socket().connect_ex((master, int(os.environ["MASTER_PORT"]))):
        time.sleep(0.1)
seen = {"env": dict(os.environ), "uid": os.getuid(), "shm": shutil.disk_usage("/dev/shm").total}
(run_dir / f"seen-{attempt}-{rank}").write_text(json.dumps(seen))
print(f"rank {rank} is up")

checkpoint = run_dir / f"step-{rank}"
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
held = False
while step < STEPS and not signals:
    if step >= 2 and held and not Path("go").exists():
        (run_dir / f"alive-{attempt}-{rank}").touch()
        time.sleep(0.1)
        continue
    step += 1
    held = True
    if rank == 0:
        print(json.dumps({"step": step, "total_steps": STEPS, "train_loss": 3 - step / 10}))
if signals:
    time.sleep(1)
    checkpoint.write_text(str(step))
    (run_dir / f"saved-{attempt}-{rank}").write_text(str(len(signals)))
elif rank == 0:
    print(json.dumps({"step": step, "total_steps": STEPS, "val_loss": 2.5}))
