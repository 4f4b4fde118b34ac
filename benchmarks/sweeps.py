"""`jit(vmap(fit))` over four fits, against a loop of plain calls, for `fit_rbf` and `fit_rule`.

`waiting.py` has the waits of both sides.
"""

import functools

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import jaxelm as je
from benchmarks.timing import Result, take_turns
from benchmarks.waiting import INPUTS, MEMBERS, RECIPES, ROWS, sample, sweep, sweep_arguments


def loop(name, keys, x, y):
    # A plain call has threads of its own, and BLAS threads that compete with them slow it down.
    with threadpool_limits(1):
        fits = [getattr(je, name)(*own) for own in zip(keys, x, y, strict=True)]
        return jax.block_until_ready(fits)


def run():
    arguments, (x_test, y_test) = sweep_arguments(), sample(ROWS + 1)

    def error(models):
        errors = [je.metrics.rmse(je.predict(model, x_test), y_test) for model in models]
        return f"RMSE {np.mean(errors):.3g}"

    for name in RECIPES:
        sides = (
            functools.partial(sweep(name), *arguments),
            functools.partial(loop, name, *arguments),
        )
        ours, theirs = take_turns(*sides, repeats=1)
        stack = ours.value[0]
        members = [jax.tree.map(lambda leaf, at=at: leaf[at], stack) for at in range(MEMBERS)]
        yield Result(
            f"`jit(vmap({name}))`",
            f"{ROWS:,} × {INPUTS}, {MEMBERS} fits",
            "a loop of plain calls",
            ours.seconds,
            theirs.seconds,
            ours.first,
            error(members),
            error(model for model, _ in theirs.value),
        )
