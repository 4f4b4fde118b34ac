"""Starting, feeding, merging and solving a stream."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from tqdm import tqdm

from jaxelm.basis.base import Basis, count_units
from jaxelm.basis.combined import captured, warn_if_detail_is_lost
from jaxelm.core import checks
from jaxelm.core.data import Data, Rows, as_data
from jaxelm.core.status import combine
from jaxelm.core.trees import float_type
from jaxelm.core.typing import Numbers, Table
from jaxelm.linalg import solver
from jaxelm.linalg.problem import Problem
from jaxelm.linalg.step1_summarise.summary import Summary, exact_summary
from jaxelm.linalg.step3_solve.solution import Penalty, Solution
from jaxelm.model import Model
from jaxelm.readout.fitting import as_model
from jaxelm.readout.least_squares import FitInfo, check_penalty
from jaxelm.readout.uncertainty import Posterior, as_posterior, assume_noise
from jaxelm.runtime.padding import padded_pieces
from jaxelm.runtime.placement import array_module
from jaxelm.runtime.stages import compiled, lenient, staged
from jaxelm.stream import state as stream_state
from jaxelm.stream.state import State
from jaxelm.table.frames import check_paired
from jaxelm.table.naming import by_name

# `fit` reads arrays in slices of about this size, which bounds its memory.
_BATCH_BYTES = 2**24
# An allowance for how many units × units arrays an update or a solve holds at once.
_SQUARES_HELD = 24


@by_name
def init(
    basis: Basis,
    x: Table,
    y: Table,
    *,
    classes: int | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> State:
    """Starts a stream that has seen no rows.

    Args:
        basis: the stream's basis, built on a sample that covers the range of the inputs.
        x: any number of example rows, `(rows, inputs)` or `(rows,)`. Only their shape and
            precision are used: pass them to `update` as well if they should count.
        y: their targets, `(rows,)` or `(rows, outputs)`, or their labels.
        classes: the number of classes, or `None` for regression.
        max_bytes: a stream that needs more memory than this is refused.

    Returns:
        A `State`, for `update`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> state = je.stream.init(je.basis.linear(x, standardize=False), x, x)
        >>> print(state.weight)
        0.0
    """
    examples = checks.as_array("x", x), checks.as_array("y", y)
    x, y = (np.zeros((0, *part.shape[1:])[: part.ndim], part.dtype) for part in examples)
    data = as_data(x, y, classes=classes, allow_empty=True)
    basis = captured(basis, data.x)
    units, dtype = count_units(basis, data.x), float_type(basis, data.numbers)
    needed = _SQUARES_HELD * (units + sum(data.output_shape)) ** 2 * dtype.itemsize
    checks.memory(f"A stream with {units:,} units", needed, max_bytes, "Use fewer units")
    return stream_state.empty(basis, data.x.value.shape[1], data.output_shape, data.classes, dtype)


@lenient
@by_name
def update(
    state: State, x: Table, y: Table, *, weights: Numbers | None = None, forget: ArrayLike = 1.0
) -> State:
    """Adds a chunk of any number of rows to a stream. Each row costs units², on average.

    A chunk with NaN, a negative weight or a bad label raises `ValueError`. Under a transform, or
    if the basis overflows on it, it is left out whole and `state.ok` turns false.

    Args:
        state: the stream so far, from `init`, `update` or `merge`.
        x: `(rows, inputs)`, or `(rows,)` for one input.
        y: targets or labels, in the form that `init` saw.
        weights: `(rows,)`. Rows of weight zero change nothing, so they can pad a chunk.
        forget: above 0 and up to 1. Each row multiplies the weights of all earlier rows by it,
            however the rows are cut into chunks.

    Returns:
        A new `State` of the same shapes. The one passed in is unchanged.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> state = je.stream.init(je.basis.linear(x, standardize=False), x, x)
        >>> print(je.stream.update(state, x, 2 * x).weight)
        5.0
    """
    _check_state(state)
    data = as_data(x, y, weights, state.classes, allow_empty=True)
    inputs = state.waiting.x.value.shape[1]
    if (data.x.value.shape[1], data.output_shape) != (inputs, state.output_shape):
        raise ValueError(
            f"x has shape {data.x.value.shape} and y has {data.y.shape}; expected rows of {inputs} "
            f"inputs with predictions of shape {state.output_shape}, as stream.init saw."
        )
    warn_if_detail_is_lost(state.basis, data.x)
    forget = checks.positive_number("forget", forget)
    checks.require("forget", forget, lambda xp, a: a <= 1, "at most 1")
    if len(data.y) == 0:
        return state
    rows, weights, forget = _in_one_form(data, forget, state.fade.dtype)
    # The chunk is cut and padded to pieces of these few sizes, so that few programs are compiled.
    sizes = 1, 16, stream_state.WAITING_ROWS, stream_state.block_rows(state)
    after, pieces = state, 0
    for (inputs, targets), piece_weights in padded_pieces(rows, weights, sizes):
        # Waiting for the piece before keeps the queue short, so that Ctrl-C ends the work.
        after = jax.block_until_ready(after)
        after = stream_state.add_chunk(
            after, Data(inputs, targets, piece_weights, data.classes), forget
        )
        pieces += 1
    return after if pieces == 1 else stream_state.all_or_nothing(state, after)


def merge(a: State, b: State) -> State:
    """Joins two streams, as if one had seen the rows of both with their present weights.

    They must have the same basis. Under a transform, a `b` with other numbers in its basis is left
    out and flagged.

    Args:
        a: one stream.
        b: another, with the same basis, precision and form of `y`.

    Returns:
        A `State` with the shapes of `a`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> state = je.stream.init(je.basis.linear(x, standardize=False), x, x)
        >>> state = je.stream.update(state, x, 2 * x)
        >>> print(je.stream.merge(state, state).weight)
        10.0
    """
    _check_state(a)
    _check_state(b)
    same = _layout(a) == _layout(b) and (
        checks.is_traced((a.basis, b.basis))
        or jax.tree.all(jax.tree.map(np.array_equal, a.basis, b.basis))
    )
    if not same:
        raise ValueError(
            "the streams differ in basis, precision or the form of y; expected the same in both. "
            "Build the basis once, and pass it to each stream.init."
        )
    return stream_state.join(a, b)


@by_name
def solve(
    state: State,
    *,
    alpha: Numbers | None = None,
    intercept: bool = True,
    penalty_weights: Numbers | None = None,
) -> tuple[Model, FitInfo]:
    """Fits a model to a stream's rows so far, as `jaxelm.fit` would. The stream can go on.

    If a chunk was left out, the model fits the other rows and `info.status` says why.

    Args:
        state: a stream that has seen some rows.
        alpha: the penalty, or one for each output. `None` chooses it, as in `jaxelm.fit`.
        intercept: whether to fit an intercept, which is never penalised.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.

    Returns:
        `(model, info)`, with a `FitInfo`. `model.coef` is `(units,)` or `(units, outputs)`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> state = je.stream.init(je.basis.linear(x, standardize=False), x, x)
        >>> model, info = je.stream.solve(je.stream.update(state, x, 2 * x), alpha=0.0)
        >>> print(np.round(model.coef, 2), info.ok)
        [2.] True
    """
    penalty = _check_solvable(state, alpha, penalty_weights, _check_state(state).output_shape)
    return _solve(state, penalty, checks.flag("intercept", intercept))[:2]


@by_name
def posterior(
    state: State,
    *,
    alpha: Numbers | None = None,
    noise: Numbers | None = None,
    intercept: bool = True,
    penalty_weights: Numbers | None = None,
) -> tuple[Posterior, FitInfo]:
    """Fits a posterior to a regression stream's rows so far, as `jaxelm.fit_posterior` would.

    Args:
        state: a stream that has seen some rows, and was started without `classes`.
        alpha: the penalty, one number. `None` chooses it, as in `jaxelm.fit_posterior`.
        noise: the standard deviation of the noise, or one for each output. `None` estimates it.
        intercept: whether to fit an intercept, which is never penalised.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.

    Returns:
        `(posterior, info)`: a `Posterior` for `predict_std` and `observe`, and a `FitInfo`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> state = je.stream.init(je.basis.linear(x, standardize=False), x, x)
        >>> state = je.stream.update(state, x, 2 * x)
        >>> posterior, info = je.stream.posterior(state, alpha=0.0, noise=0.1)
        >>> je.predict_std(posterior, x).shape
        (5,)
    """
    if _check_state(state).classes is not None:
        raise ValueError("state is a classifier's stream; expected one begun without classes.")
    penalty = _check_solvable(state, alpha, penalty_weights, ())
    penalty, intercept = (
        assume_noise(penalty, noise, state.output_shape),
        checks.flag("intercept", intercept),
    )
    return as_posterior(*_solve(state, penalty, intercept), penalty, intercept)


def fit(
    basis: Basis,
    x: Any,
    y: Table | None = None,
    *,
    alpha: Numbers | None = None,
    weights: Numbers | None = None,
    intercept: bool = True,
    classes: int | None = None,
    penalty_weights: Numbers | None = None,
    forget: ArrayLike = 1.0,
    progress: bool = False,
    state: State | None = None,
    max_bytes: int = checks.MAX_BYTES,
) -> tuple[Model, FitInfo]:
    """Fits as `jaxelm.fit` does, in one pass over data that need not fit in memory.

    An exception that stops the pass, from a bad batch, the source or Ctrl-C, has two attributes
    for resuming. `state` is the stream so far, or `None`, and `rows` says how many of this call's
    rows it holds.

    Args:
        basis: any basis, built on a sample that covers the range of the inputs.
        x: an array that is read slice by slice, such as `np.load(path, mmap_mode="r")`. Without
            `y`, an iterable of `(x, y)` or `(x, y, weights)` batches.
        y: the targets or labels of such an array.
        alpha: the penalty, or one for each output. `None` chooses it, as in `jaxelm.fit`.
        weights: `(rows,)` weights for such an array.
        intercept: whether to fit an intercept, which is never penalised.
        classes: the number of classes, or `None` for regression.
        penalty_weights: `(units,)` factors on the penalty. A zero leaves that unit unpenalised.
        forget: each row multiplies the weights of all earlier rows by this, as in `update`.
        progress: whether to count the rows in a progress bar.
        state: a stream to go on from.
        max_bytes: a stream that needs more memory than this is refused.

    Returns:
        `(model, info)`, with a `FitInfo`. `model.coef` is `(units,)` or `(units, outputs)`.

    Example:
        >>> x = np.linspace(-1.0, 1.0, 5)
        >>> batches = [(x, 2 * x), (x + 2, 2 * x + 4)]
        >>> model, info = je.stream.fit(je.basis.linear(x, standardize=False), batches, alpha=0.0)
        >>> print(np.round(model.coef, 2), info.ok)
        [2.] True
    """
    if y is None and (weights is not None or hasattr(x, "shape")):
        raise TypeError("y is missing; expected arrays x and y, or batches of (x, y[, weights]).")
    check_paired(x, y=y, weights=weights)
    batches, seen = x if y is None else _slices(x, y, weights), 0
    bar = tqdm(total=None if y is None else len(x), unit=" rows", disable=not progress)
    try:
        for index, batch in enumerate(batches):
            _check_batch(index, batch)
            if state is None:
                state = init(basis, *batch[:2], classes=classes, max_bytes=max_bytes)
            if index == 0:
                # A bad option should not wait for the end of a long pass.
                units = count_units(basis, _check_state(state).waiting.x)
                check_penalty(alpha, penalty_weights, units, state.output_shape)
                checks.flag("intercept", intercept)
            try:
                after = update(state, *batch[:2], weights=(*batch, None)[2], forget=forget)
            except ValueError as error:
                raise ValueError(f"In the batch that starts at row {seen}, {error}") from None
            state, seen = after, seen + len(batch[0])
            bar.update(len(batch[0]))
    except BaseException as error:
        vars(error).update(state=state, rows=seen)
        error.add_note(f"This error's .state holds the first {seen:,} rows: resume with state=.")
        raise
    finally:
        bar.close()
    if state is None:
        raise ValueError("x gave no rows; expected some. An iterator can be read only once.")
    return solve(state, alpha=alpha, intercept=intercept, penalty_weights=penalty_weights)


@staged("intercept")
def _solve(
    state: State, penalty: Penalty, intercept: bool
) -> tuple[Model, FitInfo, Solution, Problem]:
    problem, summary, sample, has_rows = _summarise(state, intercept)
    solution = solver.solve(problem, penalty, intercept, summary=summary)
    model, info = as_model(state.basis, solution, penalty, has_rows, sample, state)
    return model, replace(info, status=_combine(state.status, info.status)), solution, problem


_combine = compiled()(combine)


@compiled("intercept")
def _summarise(state: State, intercept: bool) -> tuple[Problem, Summary, Rows, Array]:
    """What a solve needs of a stream: a problem, its summary, a sample, and whether it has rows."""
    moments, reservoir = stream_state.gather(state)
    problem = moments.as_problem(count_units(state.basis, state.waiting.x), intercept)
    summary = exact_summary(*moments, roundings=len(state.levels.tally))
    return (
        problem,
        summary,
        reservoir.sample() if reservoir else state.waiting,
        moments.tally[0] > 0,
    )


def _check_solvable(state: State, alpha: Any, weights: Any, outputs: tuple[int, ...]) -> Penalty:
    penalty = check_penalty(alpha, weights, count_units(state.basis, state.waiting.x), outputs)
    activity = state.additions, state.filled, state.skipped
    if not checks.is_traced(state) and not any(jax.device_get(activity)):
        raise ValueError(
            "the stream has no rows; expected some. stream.init absorbs none: call stream.update, "
            "and keep the state that it returns."
        )
    return penalty


def _check_state(state: Any) -> State:
    if not isinstance(state, State):
        raise TypeError(f"state is a {type(state).__name__}; expected one from stream.init.")
    if jnp.ndim(state.fade):
        raise ValueError(
            f"state is a stack of shape {jnp.shape(state.fade)}; expected one stream. Use jax.vmap."
        )
    return state


def _check_batch(index: int, batch: Any) -> None:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise TypeError(
            f"batch {index} is a {type(batch).__name__} that is no pair or triple; "
            "expected (x, y) or (x, y, weights)."
        )


def _layout(state: State) -> Any:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]


def _in_one_form(data: Data, forget: Any, dtype: Any) -> Any:
    """The rows, their weights and `forget`, such that all chunks share their compiled programs."""
    xp, x = array_module(data, forget), data.x.with_remainder()
    weights = xp.ones(len(data.y)) if data.weights is None else data.weights
    return jax.tree.map(lambda part: xp.asarray(part, dtype), ((x, data.y), weights, forget))


def _slices(x: Any, y: Any, weights: Any) -> Iterator[tuple[Any, ...]]:
    """Batches of the arrays, which are read only as each is needed."""
    arrays = [x, y] if weights is None else [x, y, weights]
    if len({len(array) for array in arrays}) > 1:
        lengths = ", ".join(str(len(array)) for array in arrays)
        raise ValueError(f"x, y and any weights have {lengths} rows; expected the same number.")
    size = max(_BATCH_BYTES // (8 * max(np.size(x[:1]), 1)), 1)
    for start in range(0, len(x), size):
        yield tuple(array[start : start + size] for array in arrays)
