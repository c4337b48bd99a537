"""Plot the speedup over each job's fastest peer: python -m benchmarks.chart IN.jsonl OUT.png"""

import sys

import matplotlib.pyplot as plt
import polars as pl

from benchmarks.harness import load_jobs

if __name__ == "__main__":
    results_path, output_path = sys.argv[1:]
    jobs = load_jobs()
    speedups = (
        pl.read_ndjson(results_path, infer_schema_length=None)
        .filter(pl.col("scale") == 1, ~pl.col("contender").str.contains("^kdist|^import|^bare"))
        .unique(["job", "contender"], keep="last")
        .sort("ratio")
        .unique("job", keep="first", maintain_order=True)
    )
    figure, axes = plt.subplots(figsize=(9, 0.28 * len(speedups) + 0.8), layout="constrained")
    titles = [jobs[name].title for name in speedups["job"]]
    axes.barh(titles, speedups["ratio"] - 1, left=1, color="#3b6ea5")
    for row, (ratio, peer) in enumerate(speedups["ratio", "contender"].rows()):
        axes.text(1.04 * max(ratio, 1), row, f"{ratio:.3g}× {peer}", va="center", fontsize=8)
    axes.set(
        xscale="log", xlim=(min(1, 0.9 * speedups["ratio"].min()), 8 * speedups["ratio"].max())
    )
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_xlabel("Times as fast as the fastest peer, after the first call")
    axes.tick_params(labelsize=8)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path, dpi=110)
