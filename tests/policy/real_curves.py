"""Real validation curves: 23 groups of three runs that differ only in their learning rate."""

import csv
import math
import random

from orchestrator.model.curve import PARTS, BriefCurve, loss_at
from tests.public_data import public


def groups():
    """Each group's curves, by learning rate."""
    found = {}
    with public("tables/curves.csv").open() as file:
        for line in csv.DictReader(file):
            group = found.setdefault(line["group"], {})
            curve = group.setdefault(float(line["lr"]), BriefCurve(int(line["total_steps"])))
            curve.val.append((int(line["step"]), float(line["loss"])))
    return list(found.values())


def until(curve, step):
    val, train = ([p for p in series if p[0] <= step] for series in (curve.val, curve.train))
    return BriefCurve(curve.total_steps, 0, val, train)


def as_noisy_training(curve, noise, seed, memory=0.0):
    """Each point is off by `noise`, and keeps the share `memory` of the error before it."""
    draw, error, train = random.Random(seed), 0, []
    for part in range(1, PARTS + 1):
        step = part * curve.total_steps / PARTS
        error = memory * error + math.sqrt(1 - memory**2) * draw.gauss(0, noise)
        if loss := loss_at(curve.val, step):
            train.append((step, loss * (1 + error)))
    return BriefCurve(curve.total_steps, train=train)
