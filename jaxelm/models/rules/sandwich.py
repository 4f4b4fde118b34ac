"""Standard errors for a rule plus bumps: the sandwich of Huber (1967), summed by site."""

import jax.numpy as jnp
from jax import Array, lax

from jaxelm.linalg.products import matmul, safe_sqrt
from jaxelm.models.rules.bumps import Problem, Survey, free_columns, inverse_factor, penalties
from jaxelm.runtime.stages import compiled

# Doubt about a bump's shape is counted on this many of its inputs, the narrowest.
MOST_INPUTS = 12


@compiled(cold=True)
def standard_errors(problem: Problem, at: Survey) -> tuple[Array, Array]:
    """`(outputs, inputs)` for the slopes and `(outputs, units)` for the heights.

    Each output is treated as if it alone had placed the bumps, which errs on the safe side.
    """
    (readout, centers, log_widths), used = at.fit
    inputs = used.shape[1]
    sharpest, kept = lax.top_k(-log_widths, min(MOST_INPUTS, inputs))
    gaps = problem.linear[1:][kept] - jnp.take_along_axis(centers, kept, axis=1)[..., None]
    gaps *= jnp.exp(sharpest)[..., None]
    shapes = [(at.bumps[:, None] * gaps**power).reshape(kept.size, -1) for power in (1, 2)]
    design = jnp.concatenate([problem.linear, at.bumps, *shapes])
    shaped = jnp.take_along_axis(used, kept, axis=1)
    moving = (shaped & ~problem.binary[kept]).ravel(), shaped.ravel()
    free = jnp.concatenate([free_columns(problem, used), *moving])
    left = 1 - free.sum(dtype=readout.dtype) / (problem.site_weight * problem.count)
    # Logits are known only up to their mean, which is held at zero.
    centring = 1 - problem.classify / len(readout)

    def of_output(output: tuple[Array, Array, Array]) -> Array:
        gradient, hessian, penalty = (
            problem.weights * output[0],
            problem.weights * output[1],
            output[2],
        )
        gram = matmul(design * hessian[None], design.T)
        gram += jnp.diag(jnp.pad(penalty * centring, (0, 2 * kept.size)))
        whitener = inverse_factor(gram, free)
        influence = matmul(matmul(whitener.T[1 : len(penalty)], whitener), design)
        variance = matmul(influence**2, gradient * problem.by_site(gradient)[problem.sites])
        return jnp.where(left > 0, safe_sqrt(jnp.abs(variance / left)) * centring, jnp.inf)

    spread = lax.map(of_output, (*at.errors[1:], penalties(problem, at.noise)))
    return spread[:, :inputs], spread[:, inputs:]
