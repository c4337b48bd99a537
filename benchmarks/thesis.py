"""Recompute Table 3.1, the comparison of section 3.5.2 and Figures 2.1 and 3.1 of the thesis.

python -m benchmarks.thesis [FILE] [--figures DIRECTORY]

FILE is any UTF-8 text. Without it, the script uses nine sentences of Alice in Wonderland.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import optax
from matplotlib.figure import Figure

import kdist
from benchmarks import data
from kdist.cli.texts import TextReader
from kdist.text import Vectors, load_vectors
from kdist.text.measures.texts import measure_texts
from kdist.text.settings import configure
from kdist.text.vectors.table import normalize_rows

ALICE = Path(__file__).parents[1] / "tests" / "alice_triplets.json"
KERNELS = {"energy": kdist.Energy(a=1e-6), "geodesic": kdist.Geodesic()}
RANDOM_DRAWS = 100


def read_sentences(path, vectors):
    """Return a measure per sentence of 3 or more distinct words, filtered as in section 3.1."""
    if path:
        blocks = TextReader(per="sentence", kind="text").blocks([path])
        texts, stop_words = [text for block in blocks for text in block["text"]], None
    else:
        texts, stop_words = [item["words"] for item in json.loads(ALICE.read_text())], []
    measures = measure_texts(texts, configure(vectors, preset="thesis", stop_words=stop_words))
    valid_indices = np.flatnonzero(measures.lengths >= 3)
    if not len(valid_indices):
        raise SystemExit(f"{path} has no sentence with five known words outside the stop list")
    context = np.unique(measures.table[measures.row], axis=0)
    return measures.batch[valid_indices], context


def gather_points(sentences, indices):
    return np.stack([sentences[i][0][item_indices] for i, item_indices in enumerate(indices)])


def compute_random_triplet_distances(sentences, kernel):
    """Return the mean distance to three different words of the sentence."""
    rng = np.random.default_rng(0)
    padding = np.arange(sentences.lengths.max()) >= sentences.lengths[:, None]
    draws = (np.argsort(rng.random(padding.shape) + padding)[:, :3] for _ in range(RANDOM_DRAWS))
    triplets = (gather_points(sentences, indices) for indices in draws)
    return np.mean([kdist.distance(sentences, t, kernel=kernel) for t in triplets], axis=0)


def compute_table_3_1(sentences, vectors, kernel):
    free_points = kdist.compress(sentences, 3, kernel=kernel).points
    projected = normalize_rows(
        vectors.array[kdist.nearest(free_points, vectors.array).indices.ravel()]
    )
    projected = projected.reshape(free_points.shape)
    return {
        "d(S, C₁)": kdist.distance(sentences, free_points, kernel=kernel),
        "d(S, C_P)": kdist.distance(sentences, projected, kernel=kernel),
        "d(S, C_R)": compute_random_triplet_distances(sentences, kernel),
        "d(C_P, C₁)": kdist.distance(projected, free_points, kernel=kernel),
        "d(S, C_T)": np.sqrt(
            kdist.select(sentences, 3, kernel=kernel, distinct=True).squared_distance
        ),
    }


def compute_section_3_5_2(sentences, context, vectors, kernel, rows):
    """Compare each sentence's best triplet with a greedy selection from all sentences' words."""

    def format_triplets(triplets):
        indices = kdist.nearest(triplets[:rows], vectors.array).indices[..., 0]
        return [", ".join(vectors.words[row] for row in triplet) for triplet in indices]

    best = kdist.select(sentences, 3, kernel=kernel, distinct=True)
    free_points = kdist.compress(sentences, 3, kernel=kernel).points
    selected = context[
        kdist.select(
            free_points, 3, candidates=context, kernel=kernel, method="greedy", distinct=True
        ).indices
    ]
    return {
        "Best triplet C_T": format_triplets(gather_points(sentences, best.indices)),
        "d(S, C_T)": np.sqrt(best.squared_distance),
        "d(S, C₁)": kdist.distance(sentences, free_points, kernel=kernel),
        "From the context C_M": format_triplets(selected),
        "d(S, C_M)": kdist.distance(sentences, selected, kernel=kernel),
    }


def print_table(title, columns, rows):
    """Print a Markdown table of the first `rows` sentences, then the mean over all."""
    cells = [
        [*column, ""]
        if isinstance(column, list)
        else [f"{x:.3f}" for x in (*column[:rows], column.mean())]
        for column in columns.values()
    ]
    row_labels = [*map(str, range(1, len(cells[0]))), "Mean"]
    print(f"\n{title}\n")
    for row in (
        ["Sentence", *columns],
        ["---"] * (len(cells) + 1),
        *zip(row_labels, *cells, strict=True),
    ):
        print("|", " | ".join(row), "|")


def plot_figure_2_1(sentences):
    first, kernel = sentences[:5], KERNELS["energy"]
    start = normalize_rows(np.random.default_rng(0).normal(size=(3 * len(first), first.dim)))
    start = start.reshape(len(first), 3, -1).astype(np.float32)
    runs = {
        "Adam(0.1) from random points": {"optimizer": optax.adam(0.1), "steps": 100, "init": start},
        "kdist's default": {},
    }
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (title, options) in zip(
        figure.subplots(1, 2, sharey=True), runs.items(), strict=True
    ):
        losses = kdist.compress(first, 3, kernel=kernel, **options).losses
        axes.plot(losses.T, label=[f"sentence {i + 1}" for i in range(len(first))])
        axes.set(title=title, xlabel="step")
    figure.axes[0].set_ylabel("d² to three free Diracs")
    axes.legend(frameon=False)
    return figure


def plot_figure_3_1(sentences, context, vectors):
    norms = np.linalg.norm(
        vectors.array[kdist.nearest(context, vectors.array).indices[:, 0]], axis=1
    )
    point_sets = (sentences[i][0] for i in range(len(sentences)))
    max_angles = [np.arccos(np.clip((points @ points.T).min(), -1, 1)) for points in point_sets]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.hist(norms, "auto", edgecolor="white")
    left.set(xlabel="length of the word's vector", ylabel="distinct words")
    right.hist(max_angles, "auto", edgecolor="white")
    right.set(xlabel="widest angle between two words (radians)", ylabel="sentences")
    right.axvline(np.pi / 2, color="black", linestyle="--", label="π/2")
    right.legend(frameon=False)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--vectors", help="a name or a file; by default GloVe 6B 50d")
    parser.add_argument("--figures", type=Path, help="the output directory for the figures")
    parser.add_argument("--rows", type=int, default=10, help="how many sentences to list")
    options = parser.parse_args(arguments)
    vectors = load_vectors(options.vectors) if options.vectors else Vectors(*data.load_glove())
    sentences, context = read_sentences(options.file, vectors)

    print(f"{len(sentences):,} sentences, {len(context):,} distinct words")
    print_table("Table 3.1", compute_table_3_1(sentences, vectors, KERNELS["energy"]), options.rows)
    for name, kernel in KERNELS.items():
        columns = compute_section_3_5_2(sentences, context, vectors, kernel, options.rows)
        print_table(f"Section 3.5.2, {name} kernel", columns, options.rows)
    if options.figures:
        options.figures.mkdir(parents=True, exist_ok=True)
        plot_figure_2_1(sentences).savefig(options.figures / "thesis-losses.png")
        plot_figure_3_1(sentences, context, vectors).savefig(
            options.figures / "thesis-geometry.png"
        )


if __name__ == "__main__":
    main()
