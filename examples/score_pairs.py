"""Score two columns of sentences in a CSV file. A smaller distance is a closer pair.

python examples/score_pairs.py examples/pairs.csv first second > scored.csv
"""

import sys
from pathlib import Path

import polars as pl

from kdist.text import paired_distances

path, first, second = sys.argv[1:] or (Path(__file__).with_name("pairs.csv"), "first", "second")
table = pl.read_csv(path, infer_schema=False)
distances = paired_distances(table[first], table[second])  # NaN where a cell has no usable word
print(table.with_columns(distance=distances).write_csv(float_precision=3), end="")
