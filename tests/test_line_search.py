import jax
import jax.numpy as jnp
import numpy as np

from jaxelm.training.line_search import backtrack


def test_the_longest_step_that_helps_is_found_or_none():
    def search(move):
        """From 1 towards the minimum of x², which is NaN below −5."""

        def value_at(length):
            x = 1 + length * move
            return jnp.where(x < -5, jnp.nan, x**2)

        return backtrack(value_at, jnp.float32(1), 0.1 * abs(move))

    lengths = jax.vmap(search)(np.float32([-1, -2, -100, 1, np.nan]))
    assert lengths.tolist() == [1, 1 / 2, 1 / 64, 0, 0]
