"""The stage of cooldowns.toml: how often a run's last checkpoint guesses the next held-out byte."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from orchestrator.trainers.accelerate_engine import GPT
from orchestrator.trainers.corpus import Corpus
from orchestrator.trainers.recipe import Recipe

run_dir, recipe = Path(sys.argv[1]), Recipe(width=int(sys.argv[2]))
model = GPT(width=recipe.width, layers=recipe.layers, heads=recipe.heads, seq=recipe.seq)
model.load_state_dict(load_file(max(run_dir.glob("step-*")) / "model.safetensors"))
text = torch.cat(Corpus(recipe).validation_batches())
with torch.no_grad():
    right = model(text[:, :-1]).argmax(-1) == text[:, 1:]
print(json.dumps({"acc": round(right.float().mean().item(), 4)}))
