"""The end of `make demo`: the loss that the fit predicts for the held-out row, beside its own."""

import sys

from orchestrator import Sweep
from orchestrator.scaling import fit

sweep = Sweep(sys.argv[1])
law, rows = fit(sweep), sweep.records()
[run] = [row for row in rows if row["name"] == "held-out"]
predicted, loss = law.at(run["params"], run["tokens"]).loss, run["val_loss"]
larger, miss = run["params"] / law.runs.params.max(), loss / predicted.value - 1
place = "inside" if predicted.low <= loss <= predicted.high else "outside"
trained = sum(row["steps"] - (row["branch_step"] or 0) for row in rows if row is not run)
alone = sum(row["steps"] for row in rows if row["parent"])

print(f"The held-out GPT is {larger:.1f} times the size of the largest in the fit.")
print(f"  predicted  {predicted.value:.3f}  (95%: {predicted.low:.3f} to {predicted.high:.3f})")
print(f"  trained    {loss:.3f}  ({miss:+.1%}, {place} the interval)")
print(f"Branching gave {len(law.runs)} finished runs for {trained:,} steps, in place of {alone:,}.")
if not law.pinned:
    print("Runs this small leave the law's exponents loose, as `sweep fit` says. What they")
    print(f"do show is the loss of a larger model, here to within {abs(miss):.1%}.")
