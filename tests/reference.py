"""The definitions in plain float64 NumPy, sharing no code with kdist."""

from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist

import kdist
from kdist.kernels import Sum

KERNELS = [
    kdist.Energy(),
    kdist.Energy(0.25),
    kdist.Energy(1.5, a=0.5),
    kdist.Geodesic(),
    kdist.Gaussian(0.3),
    kdist.Laplace(0.7),
    kdist.Poincare(),
]


def compute_matrix(kernel, x, y):
    x, y = (np.asarray(z, float).reshape(len(z), -1) for z in (x, y))
    r = cdist(x, y)
    match kernel:
        case Sum(factor, terms):
            return factor * sum(compute_matrix(term, x, y) for term in terms)
        case kdist.Energy(alpha, 0):
            return r**alpha
        case kdist.Energy(alpha, a):
            return a**alpha * np.expm1(alpha / 2 * np.log1p((r / a) ** 2))
        case kdist.Gaussian(scale):
            return -np.expm1(-(r**2) / (2 * scale**2))
        case kdist.Laplace(scale):
            return -np.expm1(-r / scale)
        case kdist.Geodesic():
            u, v = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (x, y))
            return 2 * np.arctan2(cdist(u, v), cdist(u, -v))
        case kdist.Poincare():
            gap_products = np.outer(1 - (x**2).sum(1), 1 - (y**2).sum(1))
            return 2 * np.arcsinh(r / np.sqrt(gap_products))
    return np.array([[kernel(p, q) for q in y] for p in x], float)


def compute_gradients(kernel, x, y):
    """Return the gradient of h in x for all pairs, `[n, m, d]`; 0 between equal points."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    if isinstance(kernel, Sum):
        return kernel.factor * sum(compute_gradients(term, x, y) for term in kernel.terms)
    if kernel == kdist.Geodesic():
        lengths = np.linalg.norm(x, axis=1)[:, None, None]
        u, v = x[:, None] / lengths, y / np.linalg.norm(y, axis=1, keepdims=True)
        chords = v * np.sign((u * v).sum(2, keepdims=True)) - u  # to v or to its antipode
        tangents = chords - (chords * u).sum(2, keepdims=True) * u
        tangents *= np.sign((u * v).sum(2, keepdims=True))
        tangent_norms = np.linalg.norm(tangents, axis=2, keepdims=True)
        return -tangents / np.where(tangent_norms > 1e-13, tangent_norms, np.inf) / lengths
    differences = x[:, None] - y
    r = np.linalg.norm(differences, axis=2, keepdims=True)
    inverse = 1 / np.where(r > 0, r, np.inf)
    match kernel:
        case kdist.Energy(alpha, a):
            return alpha * np.where(r > 0, a * a + r * r, 1) ** (alpha / 2 - 1) * differences
        case kdist.Gaussian(scale):
            return np.exp(-(r**2) / (2 * scale**2)) / scale**2 * differences
        case kdist.Laplace(scale):
            return np.exp(-r / scale) / scale * inverse * differences
    x_gaps, y_gaps = 1 - (x**2).sum(1)[:, None, None], 1 - (y**2).sum(1)[:, None]  # Poincare
    factors = 2 / np.sqrt(x_gaps * y_gaps + r * r)
    return factors * (inverse * differences + r * x[:, None] / x_gaps)


def normalize_weights(x, a=None):
    a = np.ones(len(x)) if a is None else np.asarray(a, float)
    return a / a.sum()


def compute_mean(kernel, x, y, a=None, b=None):
    return normalize_weights(x, a) @ compute_matrix(kernel, x, y) @ normalize_weights(y, b)


def squared_distance(kernel, x, y, a=None, b=None, unbiased=False):
    def compute_within_mean(z, w):
        pairs = np.outer(normalize_weights(z, w), normalize_weights(z, w))
        if unbiased:
            np.fill_diagonal(pairs, 0)
        return (pairs * compute_matrix(kernel, z, z)).sum() / pairs.sum()

    return (
        compute_mean(kernel, x, y, a, b)
        - compute_within_mean(x, a) / 2
        - compute_within_mean(y, b) / 2
    )


def find_best_subset(kernel, x, k, a=None, candidates=None):
    """Return the minimum d² over all k-subsets, and the first subset that has it."""
    pool = x if candidates is None else candidates
    subsets = np.array(list(combinations(range(len(pool)), k)))
    potential, h = (
        compute_matrix(kernel, pool, x) @ normalize_weights(x, a),
        compute_matrix(kernel, pool, pool),
    )
    within_means = h[subsets[:, :, None], subsets[:, None]].mean((1, 2))
    values = potential[subsets].mean(1) - within_means / 2 - compute_mean(kernel, x, x, a, a) / 2
    return values.min(), subsets[values.argmin()].tolist()


def draw_cloud(rng, n, d):
    """Draw float32 points that every kernel accepts."""
    return (rng.uniform(-0.9, 1, (n, d)) / np.sqrt(d)).astype(np.float32)


def create_hard_cases(rng, n, d):
    """Return pairs of sets, by name, on which a plain Gram matrix fails."""
    base, other, noise = draw_cloud(rng, n, d), draw_cloud(rng, n, d), draw_cloud(rng, n, d)
    centres = draw_cloud(rng, 3, d)[rng.integers(3, size=n)] * 0.9
    repeated = base[rng.integers(n // 3, size=n)]
    unit_vectors = base / np.linalg.norm(base, axis=1, keepdims=True)
    cases = {
        "plain": (base, other),
        "repeats": (repeated, rng.permutation(repeated)),
        "one rounding apart": (base, np.nextafter(base, 1)),
        "nearly equal": (base, base + 1e-4 * noise),
        "one tight cluster": (base[0] + 1e-5 * other, base[0] + 1e-5 * noise),
        "tight clusters": (centres + 1e-3 * other, centres + 1e-3 * noise),
        "loose clusters": (centres + 0.1 * other, centres + 0.1 * noise),
        "antipodes": (base[:1] + 1e-4 * other, -base[:1] + 1e-4 * noise),
        "near the boundary": (unit_vectors * 0.9999, unit_vectors[::-1] * 0.99999),
        "far from the origin": (base + 1000, other + 1000),
    }
    return {name: np.float32(pair) for name, pair in cases.items()}


def assert_within_bound(value, kernel, x, y, a=None, b=None, unbiased=False, bound=1e-5):
    error = abs(float(value) - squared_distance(kernel, x, y, a, b, unbiased))
    assert error <= bound * compute_mean(kernel, x, y, a, b)
