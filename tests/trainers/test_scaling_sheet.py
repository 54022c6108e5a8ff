import json
import os
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pandas as pd
import pytest

from tests.trainers.processes import REPOSITORY


@pytest.mark.slow
def test_the_demos_validation_loss_falls_with_both_width_and_tokens(tmp_path):
    sheet = pd.read_csv(REPOSITORY / "sweeps/scaling.csv")
    config = tomllib.loads((REPOSITORY / "sweeps/scaling.toml").read_text())
    template = jinja2.Template(config["command"], undefined=jinja2.StrictUndefined)

    def val_loss(idx, row):
        command = template.render(row, python=sys.executable, run_dir=tmp_path / str(idx))
        output = subprocess.check_output(
            shlex.split(command), cwd=REPOSITORY, env=os.environ | config["env"]
        )
        return json.loads(output.splitlines()[-1])["val_loss"]

    with ThreadPoolExecutor(2) as pool:
        sheet["val_loss"] = list(pool.map(val_loss, sheet.index, sheet.to_dict("records")))
    table = sheet.pivot(index="width", columns="tokens", values="val_loss")

    assert table.diff(axis="index").max(axis=None) < 0, table
    assert table.diff(axis="columns").max(axis=None) < 0, table
