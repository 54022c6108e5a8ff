import subprocess
import sys

import pytest

from tests.frameworks.test_logs import figures
from tests.trainer_logs.reading import read

LIGHTNING = """
import lightning, torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, _):
        self.log("train_loss", 9.0 - self.global_step, prog_bar=True, on_epoch=True)
        return self.layer(batch).sum()
    def validation_step(self, batch, _):
        self.log("val_loss", 9.5 - self.global_step, prog_bar=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

data = DataLoader(torch.ones(3, 1))
for bar in (TQDMProgressBar(), RichProgressBar()):
    print("\\nNEXT RUN", flush=True)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[bar], accelerator="cpu")
    trainer.fit(Model(), data, data)
"""


@pytest.mark.slow
def test_both_bars_of_the_real_lightning_are_read(tmp_path):
    command = [sys.executable, "-u", "-c", LIGHTNING]
    output = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT)
    _, *logs = output.decode().split("NEXT RUN")
    assert [figures(read(log)) for log in logs] == [(6, None, 4.0, 3.5, True)] * 2
