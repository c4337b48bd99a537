"""Move Diracs down the gradient of d², with any optax optimizer (eq. 2.38)."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import ArrayLike, Bool, Float, Int, PyTree, UInt32

from kdist._core.numerics import get_tolerance
from kdist._core.sampling import draw_sample
from kdist._ops.dense import count_flops, multiply_sets
from kdist._ops.loops import is_any_in_batch, iterate
from kdist._solvers.gains import DEFAULT_OPTIMIZER
from kdist.kernels import BaseKernel
from kdist.measures import Measure

MIN_PROGRESS = 3e-3
"""A step counts as progress once d² has fallen by this fraction."""

OSCILLATION_FACTOR = 5
"""Diracs that oscillate about a kink get this many times the usual steps without progress."""

STEP_TOLERANCE = 2**-5
"""Between the first and last steps, distances from a Dirac may err by this fraction of its radius.
Diracs converge to data points, so their distances would otherwise be recomputed at every step."""

SAMPLED_STEP_COUNT, MAX_STALLED_ROUNDS = 7, 2
"""On a large source, a round is one step on all of it and so many on a sample. The search ends
after so many rounds without progress."""


class Params(NamedTuple):
    """What the optimizer moves.

    Attributes:
        shifts: From the start, in units of each Dirac's radius.
        logits: Those of the weights, if they are fitted.
    """

    shifts: Float[Array, "k d"]
    logits: Float[Array, "1 k"] | None


class Objective(NamedTuple):
    """d² from a source to Diracs, in coordinates that give every problem about the same scale."""

    kernel: BaseKernel
    source: Measure
    start: Measure
    radii: Float[Array, " k"]

    def get_diracs(self, params: Params) -> Measure:
        """Return the Diracs that the parameters stand for."""
        points = self.kernel.project(self.start.points + self.radii[:, None] * params.shifts)
        if params.logits is None:
            return Measure(points, self.start.weights)
        return Measure(points, jax.nn.softmax(params.logits[0] + jnp.log(self.start.weights)))

    def evaluate(
        self, params: Params, is_exact: Bool[ArrayLike, ""] = False
    ) -> tuple[Float[Array, ""], Params]:
        """Return the terms of d² that depend on the Diracs, with their gradient."""
        (z, b), pull_back = jax.vjp(self.get_diracs, params)
        lengths = jnp.minimum(self.radii, self.kernel.resolution).astype(z.dtype)
        tolerances = jnp.where(is_exact, 0, STEP_TOLERANCE * lengths)
        multiply = partial(multiply_sets, self.kernel, z, with_gradient=True, tolerances=tolerances)
        cross, within = (multiply(y, weights[:, None]) for y, weights in (self.source, (z, b)))
        sums, gradient = jax.tree.map(lambda u, v: (u - v)[:, 0], cross, within)
        value = jnp.sum(b * (cross.sums - within.sums / 2)[:, 0])
        return value, pull_back(Measure(b[:, None] * gradient, sums))[0]

    @property
    def sample_size(self) -> int:
        """The size of the samples to take steps on, or 0 if the source is too small for that."""
        size = max(2048, 8 * len(self.radii))
        return size if len(self.source.points) >= 8 * size else 0


class _State(NamedTuple):
    params: Params
    optimizer_state: optax.OptState
    best: Params
    first_value: Float[Array, ""]  # of the objective
    min_loss: Float[Array, ""]
    progress_loss: Float[Array, ""]  # at the last step that made progress
    steps_left: Int[Array, " 2"]  # without progress: steps that do not oscillate, and any steps
    losses: Float[Array, " steps"]
    final_loss: Float[Array, ""]  # of the best Diracs, exactly; negative until it is evaluated


def minimize(
    objective: Objective,
    initial_loss: Float[Array, ""],
    key: UInt32[Array, " 2"],
    *,
    optimizer: optax.GradientTransformation | None,
    steps: int | None,
    fit_weights: bool,
) -> tuple[Measure, Float[Array, " steps"]]:
    """Return the best Diracs, and d² at each step from `initial_loss` on."""
    k = len(objective.radii)
    size, dim = objective.source.points.shape
    if steps or optimizer:  # the caller's optimizer may have a schedule that converges late
        step_count = steps or 1000
        limits = steps or 30, step_count
    else:
        step_count = 100 if k <= 8 else 400
        max_stalled_steps = MAX_STALLED_ROUNDS if objective.sample_size else 2 + k.bit_length()
        limits = max_stalled_steps, OSCILLATION_FACTOR * max_stalled_steps
    steps_left = jnp.array(limits, jnp.int32)
    optimizer = optimizer or DEFAULT_OPTIMIZER
    logits = jnp.zeros_like(objective.start.weights)[None] if fit_weights else None
    start = Params(jnp.zeros_like(objective.start.points), logits)
    losses = jnp.full(step_count + 1, initial_loss)
    initial = initial_loss, initial_loss, initial_loss
    state = _State(
        start,
        optimizer.init(start),
        start,
        *initial,
        steps_left,
        losses,
        -jnp.ones_like(initial_loss),
    )
    step = Partial(_Descent.step, _Descent(objective, initial_loss, key, steps_left, optimizer))
    state = iterate(step, state, step_count + 2, 3 * count_flops(k * size, dim), _is_running)
    final_loss = jnp.minimum(state.final_loss, initial_loss)
    best = optax.tree.where(final_loss < initial_loss, state.best, start)
    is_best = state.losses == state.min_loss
    losses = jnp.where(is_best, final_loss, jnp.maximum(state.losses, final_loss))
    has_diverged = jnp.isnan(losses) & ~jnp.isnan(initial_loss + state.first_value)
    losses = jnp.where(has_diverged, jnp.inf, losses).at[0].set(initial_loss)
    return objective.get_diracs(best), losses


def _is_running(state: _State) -> Bool[Array, ""]:
    return state.final_loss < 0


def _is_improving(state: _State) -> Bool[Array, ""]:
    return (state.steps_left > 0).all() & (state.min_loss > 0) & jnp.isfinite(state.losses[-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Descent:
    objective: Objective
    initial_loss: Float[Array, ""]
    key: UInt32[Array, " 2"]
    max_stalled_steps: Int[Array, " 2"]
    optimizer: optax.GradientTransformation = field(metadata={"static": True})

    def step(self, index: Int[Array, ""], state: _State) -> _State:
        """Evaluate the current Diracs, then move them. The last step evaluates the best ones."""
        is_active = _is_improving(state) & (index < len(state.losses))
        is_last = ~is_any_in_batch(is_active)
        params = optax.tree.where(is_last, state.best, state.params)
        value, gradient = self.objective.evaluate(params, is_exact=(index == 0) | is_last)
        first_value = jnp.where(index == 0, value, state.first_value)
        loss = jnp.maximum(value - first_value + self.initial_loss, 0)
        noise = get_tolerance(loss.dtype) / 8 * first_value
        is_sampled = self.optimizer is DEFAULT_OPTIMIZER and self.objective.sample_size > 0
        target = state.progress_loss * (1 - MIN_PROGRESS * (1 + is_sampled)) - noise
        has_progressed = (index == 0) | (loss < target)
        is_best = (loss < state.min_loss) & is_active
        oscillates = loss > state.min_loss * (1 + 10 * MIN_PROGRESS) + 4 * noise
        # The optimizer sees a loss whose gradient at each Dirac is of order 1.
        scale = len(self.objective.radii) / jnp.where(first_value > 0, first_value, 1)
        moved = self._move((state.params, state.optimizer_state), value, gradient, scale)
        if is_sampled:
            moved = self._move_on_sample(moved, index, state.params, gradient, scale)
        resets = jnp.stack([has_progressed | oscillates, has_progressed])
        is_later = jnp.arange(len(state.losses), dtype=index.dtype) >= index
        return _State(
            *moved,
            optax.tree.where(is_best, state.params, state.best),
            first_value,
            jnp.where(is_best, loss, state.min_loss),
            jnp.where(has_progressed, loss, state.progress_loss),
            jnp.where(resets, self.max_stalled_steps, state.steps_left - 1) * is_active,
            jnp.where(is_later & is_active, loss, state.losses),
            jnp.where(is_last, loss, state.final_loss),
        )

    def _move(
        self, current: PyTree, value: Float[Array, ""], gradient: Params, scale: Float[Array, ""]
    ) -> tuple[Params, optax.OptState]:
        @jax.custom_jvp
        def compute_loss(params: Params) -> Array:  # for optimizers that search along a line
            return scale * self.objective.evaluate(params)[0]

        @compute_loss.defjvp
        def _(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
            value, gradient = self.objective.evaluate(*primals)
            return scale * value, scale * optax.tree.vdot(gradient, *tangents)

        params, state = current
        gradient = optax.tree.scale(scale, gradient)
        updates, state = optax.with_extra_args_support(self.optimizer).update(
            gradient, state, params, value=scale * value, grad=gradient, value_fn=compute_loss
        )
        return jax.tree.map(jnp.add, params, updates), state

    def _move_on_sample(
        self, current: PyTree, index: Array, anchor: Params, gradient: Params, scale: Array
    ) -> tuple[Params, optax.OptState]:
        """Step on a sample, corrected to agree with the whole source at the anchor (SVRG)."""
        objective = self.objective
        sample = draw_sample(objective.source, self.key, index, objective.sample_size)
        objective = objective._replace(source=sample)
        correction = optax.tree.sub(gradient, objective.evaluate(anchor)[1])

        def step(_: Array, current: PyTree) -> PyTree:
            value, gradient = objective.evaluate(current[0])
            return self._move(current, value, optax.tree.add(gradient, correction), scale)

        return lax.fori_loop(0, SAMPLED_STEP_COUNT, step, current)
