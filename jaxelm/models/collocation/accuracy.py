"""Whether the function that minimises the residuals solves the problem.

Small residuals are not enough: a problem can amplify them into a large error, and its conditions
can leave part of the solution open. The triangular factor of the last step tells of both.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxelm.basis.base import Basis
from jaxelm.linalg.products import epsilon, nonzero, norm, probes, sum_of_squares
from jaxelm.linalg.step3_solve.error import tolerance
from jaxelm.models.collocation.conditions import Condition
from jaxelm.models.collocation.gauss_newton import Iterate, Linearisation, Objective
from jaxelm.runtime.stages import compiled

# The relative error above which a solution is flagged.
MOST_ERROR = 0.01
# Kinks and noise are looked for on at most so many points, which takes milliseconds.
_SAMPLES = 512
# The next two are round figures.
# Fewer values than this are edge conditions rather than observations, and must be met.
_LEAST_OBSERVATIONS = 5
# Noise may be this part of the data's norm: a third more than the signal.
_MOST_NOISE = 0.8


@compiled()
def solution_sizes(conditions: list[Condition], at: Iterate, linear: Linearisation) -> list[Array]:
    """Three norms over all points: of two kinds of random change in the solution, and its own.

    The first changes move the residuals by one. The second move the scaled unknowns by one.
    """
    directions = probes(len(linear.scale), linear.scale.dtype)
    changes = jnp.hstack([solve_triangular(linear.triangle, directions), directions])
    many = jnp.vstack([changes.T / linear.scale[None], at.unknowns])
    values = jnp.hstack([each.values(many).swapaxes(0, 1) for each in conditions])
    return [*map(norm, jnp.split(values[:-1], 2)), norm(values[-1])]


def assess(
    basis: Basis,
    objective: Objective,
    at: Iterate,
    linear: Linearisation,
    sizes: list[Array],
    count: Array,
) -> tuple[Array, Array]:
    """The estimated relative error of a solution, and whether its `count` residuals determine it.

    The error is the residual, amplified as a random residual of its size would be. Its form was
    chosen on some 3,000 solves of equations in one and two inputs whose solutions are known.
    """
    amplification, variety, size = sizes
    # The condition that takes the most derivatives is the equation itself.
    equation = max(objective.conditions, key=lambda each: each.program.order)
    order = equation.program.order

    # The solver takes any change of the unknowns to leave a residual of this times its length.
    damping = 10 * epsilon(size)
    misfit = jnp.hypot(objective.cost(at), damping * norm(linear.scale * at.unknowns))
    # A misfit that noise or the penalty explains does not count.
    misfit *= misfit > _expected_misfit(objective, at, linear.length[0], order)
    # The fewer points are to spare, the more of the residual hides between them.
    spare = count - linear.freedom
    error = amplification * misfit * count / nonzero((spare + 1) * linear.freedom**0.5 * size)

    # Of the functions that the basis can make, this share is held by the damping alone. With
    # points to spare, more than rounding shows a function that meets the conditions everywhere.
    open_share = damping * amplification / variety
    determined = open_share <= jnp.where(spare > 1, 10 * tolerance(error.dtype), MOST_ERROR)
    # A square system leaves neither a residual nor an open direction, and so cannot be checked.
    determined &= count != len(linear.scale)
    return error, determined & (order < 2 or _is_smooth(basis, equation))


def _is_smooth(basis: Basis, equation: Condition) -> Array:
    """Whether the basis has the derivatives that the equation takes, between its points too.

    No derivative at a point sees a kink: a ReLU's second is zero at all of them. Along a line
    across the points, such a derivative does not add up to the change in the one before it.
    """
    points = equation.rows[1]
    line = jnp.linspace(points.min(axis=0), points.max(axis=0), _SAMPLES).reshape(_SAMPLES, -1)

    def derivatives(order: int, x: Array) -> tuple[Array, Array]:
        """Those of orders `order − 1` and `order`."""
        lower = basis if order == 1 else lambda x: derivatives(order - 1, x)[1]
        return jax.jvp(lower, (x,), (jnp.gradient(line, axis=0),))

    values, slopes = derivatives(equation.program.order, line)
    # A tenth of the largest value leaves room for the error of the trapezoid rule.
    jumps = values[-1] - values[0] - jnp.trapezoid(slopes, axis=0)
    return abs(jumps).max() <= abs(values).max() / 10


def _expected_misfit(objective: Objective, at: Iterate, length: Array, order: int) -> Array:
    """The cost that the penalty and noise in the data would cause, were the solution right."""
    noise = sum(
        _noise(each, residuals)
        for each, residuals in zip(objective.conditions, objective.weighted(at), strict=True)
        # Observations come with a column, and take fewer derivatives than the equation. Beyond
        # three inputs neighbours are far apart, and an equation's misfit on an edge looks rough.
        if each.rows[2:]
        and (order == 0 or (each.program.order < order and each.rows[1][0].size <= 3))
    )
    # Data that the basis cannot follow may look like noise too, but then little else is found.
    credible = (noise < _MOST_NOISE * length) | (objective.penalty.alpha > 0)
    # A penalty also draws the residuals away from zero, though by less than its own size.
    return 2 * objective.penalised(at) + noise * credible


def _noise(condition: Condition, residuals: Array) -> Array:
    """The cost that noise explains: none, unless neighbouring points have unrelated residuals."""
    count = condition.rows[0].sum()
    # The margin is for what noise does to the other conditions, which is less the more there is.
    explained = norm(residuals) * (1 + 3 / count**0.5)
    mask, points, residuals = (part[:_SAMPLES] for part in (*condition.rows[:2], residuals))
    points = points.reshape(len(points), -1)
    distances = sum_of_squares(points[:, None] - points[None], axis=2)
    neighbours = jnp.fill_diagonal(distances, jnp.inf, inplace=False).argmin(axis=1)
    # For noise the ratio of these norms is √2, and at 1 the correlation is a half.
    rough = norm(mask[:, None] * (residuals - residuals[neighbours])) > norm(residuals)
    return explained * (rough & (count >= _LEAST_OBSERVATIONS))
