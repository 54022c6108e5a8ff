"""Tiny trainings by the real libraries: `python real_trainers.py NAME FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch


def lightning(folder):
    from lightning.pytorch import LightningModule, Trainer, loggers

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, _):
            self.log("train_loss", 4 - self.global_step / 10, on_step=True, on_epoch=True)
            return self.weight.sum()

        def validation_step(self, batch, _):
            self.log_dict({"val_loss": 2.25, "accuracy": 0.5}, on_step=True, on_epoch=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = torch.utils.data.DataLoader(torch.zeros(10))
    both = [loggers.CSVLogger(folder, "csv", flush_logs_every_n_steps=3)]
    both.append(loggers.TensorBoardLogger(folder, "tb"))
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
    Trainer(max_epochs=2, logger=both, log_every_n_steps=1, **quiet).fit(Model(), data, data)


def lightning_that_stops(folder, how):
    """Of 100 epochs of three batches, it trains for a few. The validation loss never changes."""
    from lightning.pytorch import LightningModule, Trainer, callbacks

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, _):
            if self.global_step == 7 and how == "max_time":
                time.sleep(5)
            if self.global_step == 7 and how == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            self.log("train_loss", 4 - self.global_step / 100, prog_bar=True)
            return self.weight.sum()

        def validation_step(self, batch, _):
            self.log("val_loss", 2.25, prog_bar=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    used = [callbacks.TQDMProgressBar(), callbacks.ModelCheckpoint(folder, save_last=True)]
    if how in ("silent", "verbose"):
        used.append(callbacks.EarlyStopping("val_loss", patience=2, verbose=how == "verbose"))
    limit = {"seconds": 5} if how == "max_time" else None
    epochs = 3 if how == "never" else 100
    trainer = Trainer(
        max_epochs=epochs, max_time=limit, callbacks=used, logger=False, accelerator="cpu"
    )
    data, last = torch.utils.data.DataLoader(torch.zeros(3)), Path(folder, "last.ckpt")
    trainer.fit(Model(), data, data, ckpt_path=last if last.exists() else None)


class Scripted(torch.nn.Module):
    """A model for the Trainer, whose loss is a function of the steps that it has trained."""

    def __init__(self, loss_at):
        super().__init__()
        self.loss_at, self.weight = loss_at, torch.nn.Parameter(torch.ones(1))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, labels):
        self.steps += self.training
        return {"loss": 0 * self.weight.sum() + self.loss_at(self.steps)}


def countdown(folder, saves):
    """The Trainer's loss at each step n of 40 is 5 - n / 10, and so is its validation loss."""
    from transformers import Trainer, TrainingArguments

    data = [{"x": torch.zeros(1), "labels": torch.zeros(1)}] * 8
    every = {"eval_steps": 20, "logging_steps": 1, "eval_strategy": "steps"}
    arguments = TrainingArguments(
        folder, max_steps=40, save_strategy=saves.replace("never", "no"), use_cpu=True, **every
    )
    model = Scripted(lambda step: 5 - step / 10)
    Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()


def early_stopping(folder, keep=None):
    """The validation loss is best at step 20, so a patience of 2 ends it at step 40 of 100."""
    from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

    data = [{"x": torch.zeros(1), "labels": torch.zeros(1)}] * 8
    every = {"eval_steps": 10, "save_steps": 10, "logging_steps": 10, "eval_strategy": "steps"}
    arguments = TrainingArguments(
        folder,
        max_steps=100,
        load_best_model_at_end=True,
        save_total_limit=keep and int(keep),
        report_to="tensorboard",
        use_cpu=True,
        **every,
    )
    stopping = [EarlyStoppingCallback(2)]
    model = Scripted(lambda step: 2.5 + (step - 20).abs() / 80)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=stopping)
    trainer.train()
    if keep:
        trainer.save_state()
        print(trainer.evaluate())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
