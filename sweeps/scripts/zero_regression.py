"""Fit a line with DeepSpeed's ZeRO, and resume from its checkpoints."""

import argparse
import json

import deepspeed
import torch

STEPS = 60

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--out", required=True)
parser.add_argument("--local_rank", type=int)  # DeepSpeed's launcher adds it.
args = parser.parse_args()

model = torch.nn.Linear(8, 1)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=args.lr),
    config={"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": args.stage}},
)
engine.load_checkpoint(args.out)
while engine.global_steps < STEPS:
    torch.manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
    inputs = torch.randn(16, 8, device=engine.device)
    loss = (engine(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    engine.backward(loss)
    engine.step()
    if engine.global_steps % 20 == 0:
        report = {"step": engine.global_steps, "total_steps": STEPS, "train_loss": loss.item()}
        if engine.global_rank == 0:
            print(json.dumps(report | {"world_size": engine.world_size}))
        engine.save_checkpoint(args.out)
