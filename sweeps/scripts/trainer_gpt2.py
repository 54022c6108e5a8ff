"""Train a tiny GPT-2 on the bytes of a Python module with Hugging Face's Trainer."""

import argparse
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

LENGTH = 32

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
examples = [{"input_ids": ids, "labels": ids} for ids in text.unfold(0, LENGTH, LENGTH)]
shape = GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=32, n_layer=2, n_head=2)
trainer = Trainer(
    GPT2LMHeadModel(shape), args, train_dataset=examples[64:], eval_dataset=examples[:64]
)
# The Trainer does not read this argument by itself.
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.evaluate()
trainer.save_state()
