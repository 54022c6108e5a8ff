"""Tables drawn from a known law."""

from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.scaling.law import Law
from orchestrator.scaling.report import charts_of_runs, report
from orchestrator.scaling.report.run_charts import by_row
from orchestrator.scaling.sources import load

TRUTH = Law(E=1.8, A=480.0, B=2100.0, alpha=0.35, beta=0.37)


def isoflop_table(budgets=(1e18, 1e19, 1e20, 1e21), sizes=7, noise=0.0, seed=0):
    compute = np.repeat(budgets, sizes)
    params = TRUTH.optimal_params(compute) * np.tile(np.geomspace(1 / 4, 4, sizes), len(budgets))
    return table_of(params, compute / 6 / params, noise, seed)


def table_of(params, tokens, noise=0.0, seed=0):
    scatter = np.exp(np.random.default_rng(seed).normal(0, noise, len(params)))
    loss = TRUTH.loss(params, tokens) * scatter
    return pd.DataFrame({"params": params, "tokens": tokens, "val_loss": loss})


class BusySweep:
    """A sweep caught half-way, with endings that a local run cannot be made to show."""

    def __init__(self, done=21):
        self.table = isoflop_table(noise=0.005).assign(idx=range(28), reason=None, stale=False)
        self.table["status"] = (["done"] * done + ["failed", "running"] + ["queued"] * 28)[:28]
        self.table.loc[done, "reason"] = "diverged"
        self.started = self.table[: done + 2]

    def report(self):
        table = self.table.assign(val_loss=self.table.val_loss.where(self.table.status == "done"))
        made = report(replace(load(table), name="busy"))
        made.gpu_hours = {"spent": 1234.5, "lost": 56.0, "left": 789.0}
        lines = self.curves().itertuples(index=False, name=None)
        made.charts += charts_of_runs(made, by_row(lines), self.attempts())
        return made

    def curves(self):
        steps = np.arange(10, 4001, 10)
        curves = []
        for row in self.started.itertuples():
            loss = row.val_loss + 25 / steps**0.55
            if row.reason:
                loss[200:] = [*np.geomspace(4, 1e6, 199), np.inf]
            curve = {"idx": row.idx, "attempt": 1, "step": steps, "train_loss": loss}
            curves.append(pd.DataFrame(curve).assign(val_loss=np.nan))
        return pd.concat(curves)

    def attempts(self):
        def at(hours):
            return pd.Timestamp.now("UTC") + pd.Timedelta(hours=hours - 40)

        attempts = []
        for row in self.started.itertuples():
            if row.idx % 3 == 0:
                reason = "timeout" if row.idx % 9 == 6 else "preempted"
                attempts.append((row.idx, at(row.idx), at(row.idx + 3), reason))
            ended = None if row.status == "running" else at(row.idx + 10)
            attempts.append((row.idx, at(row.idx + 4), ended, row.reason))
        return pd.DataFrame(attempts, columns=["idx", "started", "ended", "reason"])
