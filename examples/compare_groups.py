"""Find which treatments changed the measurements, then select rows that represent one of them."""

import numpy as np
import polars as pl

import kdist

rng = np.random.default_rng(0)
labels = np.repeat(["control", "placebo", "shifted", "wider"], 200)
points = rng.normal(size=(800, 5))
points[labels == "shifted"] += 0.3
points[labels == "wider"] *= 1.5

comparisons = kdist.compare_groups(points, labels, control="control")
print(pl.DataFrame(comparisons).drop("interval", "method"))

rows = np.flatnonzero(labels == "wider")
selection = kdist.select(points[rows], 5)
for row, share in zip(rows[selection.indices], selection.shares, strict=True):
    print(f"row {row} stands for {share:.0%} of the wider group")
