"""Streams against float64 ridge regression on the same features."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxelm as je
from jaxelm import stream
from jaxelm.linalg.step1_summarise import moments
from tests import references

ROWS, UNITS, ALPHA = 6000, 24, 1e-3


@functools.cache
def problem():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 2)).astype(np.float32)
    y = (np.sin(2 * x[:, 0]) * x[:, 1] + 0.1 * rng.normal(size=ROWS)).astype(np.float32)
    return je.basis.random(jax.random.key(0), x, UNITS), x, y


def reference(h, y, alpha, weights=None, intercept=True):
    """The fitted values of a float64 solve."""
    h, y = np.asarray(h, float), np.asarray(y, float)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    mean, level = (intercept * np.average(part, 0, weights) for part in (h, y))
    roots, units = np.sqrt(weights), h.shape[1]
    matrix = np.vstack([roots[:, None] * (h - mean), np.sqrt(alpha) * np.eye(units)])
    coef = np.linalg.lstsq(matrix, np.r_[roots * (y - level), np.zeros(units)], rcond=0)[0]
    return (h - mean) @ coef + level


def distance(predictions, expected):
    return np.sqrt(np.mean((np.asarray(predictions, float) - expected) ** 2)) / expected.std()


def check(state, weights=None, tolerance=2e-4, ok=True):
    basis, x, y = problem()
    model, info = stream.solve(state, alpha=ALPHA)
    assert bool(info.ok) == ok
    expected = reference(je.features(basis, x), y, ALPHA, weights)
    assert distance(je.predict(model, x), expected) < tolerance


def feed(state, x, y, cuts, weights=None, **options):
    for rows in np.split(np.arange(len(y)), cuts):
        own = None if weights is None else weights[rows]
        state = stream.update(state, x[rows], y[rows], weights=own, **options)
    return state


@jax.jit
def row_by_row(state, x, y, forget):
    def step(state, row):
        return stream.update(state, row[0][None], row[1][None], forget=forget), None

    return lax.scan(step, state, (x, y))[0]


@pytest.mark.parametrize("cuts", [[], [0, 1, 3, 10, 200, 1500], np.arange(7, ROWS, 61)], ids=len)
@pytest.mark.parametrize("sort", [False, True])
def test_order_and_chunk_size_do_not_matter(cuts, sort):
    basis, x, y = problem()
    order = np.argsort(y) if sort else np.arange(ROWS)
    check(feed(stream.init(basis, x, y), x[order], y[order], cuts))


def test_new_chunk_sizes_and_types_compile_nothing(no_compilation):
    basis, x, y = problem()
    state = feed(stream.init(basis, x, y), x, y, [1, 17, 273])
    on_device = jax.device_put(x[:77]), jax.device_put(y[:77])
    with no_compilation():
        state = feed(state, x, y, np.cumsum(np.arange(100)), forget=0.999)
        state = stream.update(state, x.astype(float), y.astype(int), weights=np.arange(ROWS))
        stream.update(state, *on_device)


def test_weights_and_forgetting_act_row_by_row(rng):
    basis, x, y = problem()
    weights = rng.uniform(size=ROWS) * (rng.uniform(size=ROWS) > 0.2)
    far = np.where(weights[:, None] > 0, x, np.float32(3e38))
    state = feed(stream.init(basis, x, y), far, y, [5, 100, 4500, 4800], weights, forget=0.999)
    remembered = weights * 0.999 ** ((weights > 0).sum() - np.cumsum(weights > 0))
    check(state, remembered)
    np.testing.assert_allclose(state.weight, remembered.sum(), rtol=1e-4)


def test_chosen_penalty_is_the_batch_fits():
    basis, x, y = problem()
    model, info = stream.solve(feed(stream.init(basis, x, y), x, y, [9, 700]))
    batch, batch_info = je.fit(basis, x, y)
    assert info.ok and info.alpha == pytest.approx(batch_info.alpha)
    assert distance(je.predict(model, x), np.asarray(je.predict(batch, x))) < 2e-4
    np.testing.assert_allclose(model.scale, y.std(), rtol=1e-4)


def test_fewer_rows_than_units():
    basis, x, y = problem()
    check(stream.update(stream.init(basis, x, y), x[:9], y[:9]), np.arange(ROWS) < 9)


def test_merge_equals_both_streams_in_either_order():
    basis, x, y = problem()
    empty, order = stream.init(basis, x, y), np.argsort(y)
    a, b = (stream.update(empty, x[part], y[part]) for part in np.split(order, [300]))
    for both in stream.merge(a, b), stream.merge(b, a), stream.merge(empty, stream.merge(a, b)):
        check(both)


def test_merge_refuses_another_basis():
    basis, x, y = problem()
    a = stream.update(stream.init(basis, x, y), x, y)
    b = stream.update(stream.init(je.basis.random(jax.random.key(1), x, UNITS), x, y), x, y)
    with pytest.raises(ValueError, match="differ in basis"):
        stream.merge(a, b)
    check(jax.jit(stream.merge)(a, b), ok=False)


@pytest.mark.slow
def test_rounding_does_not_build_up():
    """Two million rows, one by one. A single running factor is off by 3e-3 here."""
    basis, x, y = problem()
    state = stream.init(basis, x, y)
    for _ in range(350):
        state = row_by_row(state, x, y, 1.0)
    check(state, np.full(ROWS, 350.0))


def test_long_stream_with_forgetting_then_zeros(rng):
    t = rng.normal(size=100_000)
    x = np.c_[t, t + 0.01 * rng.normal(size=len(t))].astype(np.float32)
    y, basis = x.sum(axis=1), je.basis.linear(x, standardize=False)
    weights = 0.99 ** np.arange(len(t))[::-1]
    state = row_by_row(stream.init(basis, x, y), x, y, 0.99)

    def agrees(state):
        for alpha in 0.0, 1e-2:
            model, info = stream.solve(state, alpha=alpha)
            assert info.ok
            assert distance(je.predict(model, x), reference(x, y, alpha, weights)) < 1e-5

    agrees(state)
    state = row_by_row(state, 0 * x, 0 * y, 0.99)
    model, info = stream.solve(state, alpha=1e-2)
    assert info.ok and np.abs(je.predict(model, x)).max() < 1e-6
    agrees(row_by_row(state, x, y, 0.99))


def test_time_stamps_and_far_targets_keep_their_detail(rng):
    x = 1.7e9 + np.arange(3000.0)
    y = (1e6 + (x - x[0]) / 8).astype(np.float32)
    model, info = stream.fit(je.basis.linear(x[:100]), x, y, alpha=0.0, forget=0.99)
    assert info.ok
    np.testing.assert_allclose(je.predict(model, x[-50:]), y[-50:], atol=0.13, rtol=0)


@pytest.mark.parametrize("rows", [4, 400])
def test_bad_chunk_is_refused_or_left_out(rows):
    basis, x, y = problem()
    state = stream.update(stream.init(basis, x, y), x, y)
    bad, ones = x[:rows].copy(), np.ones(rows, np.float32)
    bad[2, 1] = np.nan
    with pytest.raises(ValueError, match="x has nan in row 2"):
        stream.update(state, bad, y[:rows])
    update = jax.jit(stream.update)
    for part, weights, forget in [(bad, ones, 0.5), (x[:rows], -ones, 0.5), (x[:rows], ones, 2.0)]:
        after = update(state, part, y[:rows], weights=weights, forget=forget)
        assert (after.status, after.skipped) == (je.Status.BAD_INPUT, 1)
        for kept in zip(jax.tree.leaves(after)[2:], jax.tree.leaves(state)[2:], strict=True):
            np.testing.assert_array_equal(*kept)
    check(stream.update(after, x, y), np.full(ROWS, 2), ok=False)


def test_chunk_that_overflows_the_basis_is_left_out_whole():
    x = np.linspace(1, 2, 3, dtype=np.float32)
    state = stream.update(stream.init(je.basis.functions(jnp.log), x, x), x, np.log(x))
    state = stream.update(state, np.float32([3, -1, 4]), np.float32([9, 9, 9]))
    model, info = stream.solve(state, alpha=0.0)
    assert (info.status, state.skipped) == (je.Status.NOT_FINITE, 1)
    np.testing.assert_allclose(model.coef, [1], rtol=1e-5)


def test_sweep_over_forgetting_with_one_bad_member():
    basis, x, y = problem()
    update = functools.partial(stream.update, stream.init(basis, x, y), x, y)
    states = jax.vmap(lambda forget: update(forget=forget))(jnp.array([1, 0.999, jnp.nan]))
    assert states.ok.tolist() == [True, True, False]
    for member, forget in enumerate([1.0, 0.999]):
        state = jax.tree.map(lambda leaf, member=member: leaf[member], states)
        check(state, forget ** np.arange(ROWS)[::-1])
    with pytest.raises(ValueError, match="stack"):
        stream.solve(states)


def test_outputs_with_their_own_penalties_and_no_intercept_in_float64(x64, rng):
    x, y = rng.normal(size=(12, 3)) + 5, rng.normal(size=(12, 2))
    basis, alphas = je.basis.linear(x, standardize=False), np.array([0.1, 10])
    model, info = stream.fit(basis, x, y, alpha=alphas, intercept=False)
    expected = [reference(x, y[:, i], alphas[i], intercept=False) for i in range(2)]
    assert info.ok
    np.testing.assert_allclose(je.predict(model, x), np.transpose(expected), atol=1e-12)


def test_gradients_match_finite_differences(x64, rng):
    x, y = rng.normal(size=(8, 2)), rng.normal(size=8)
    basis = je.basis.linear(x, standardize=False)

    def streamed(values):
        state = stream.update(stream.init(basis, x, y), x * values[2], y, forget=values[1])
        return je.predict(stream.solve(state, alpha=values[0])[0], x * values[2])[0]

    def exact(values):
        return reference(x * values[2], y, values[0], values[1] ** np.arange(8)[::-1])[0]

    at = np.array([0.5, 0.9, 1.3])
    expected = [(exact(at + step) - exact(at - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(streamed))(at), expected, rtol=1e-6)


def test_a_large_mean_leaves_the_gradient_alone(rng):
    x = np.float32(rng.uniform(-1, 1, (200, 1)))
    y = np.round(1024 * np.sin(3 * x[:, 0])) / 1024  # Float32 holds these beside 8,192 too.

    @jax.jit
    @jax.grad
    def slope(width, y):
        basis = je.basis.radial_at(np.linspace(-1, 1, 8), width)
        state = stream.update(stream.init(basis, x, y), x, y)
        return stream.solve(state, alpha=1e-3)[0].coef[0]

    np.testing.assert_allclose(slope(0.4, y + 8192), slope(0.4, y), rtol=1e-3)


@pytest.mark.slow
def test_classifier_is_calibrated_like_the_batch_fit_in_any_order(rng):
    basis, x, _ = problem()
    labels = np.digitize(x[:, 0] * x[:, 1] + 0.2 * rng.normal(size=ROWS), [-0.3, 0.3])
    batch, _ = je.fit(basis, x, labels, classes=3, alpha=ALPHA)
    empty, order = stream.init(basis, x, labels, classes=3), np.argsort(labels)
    states = [feed(empty, x, labels, [1500]), feed(empty, x[order], labels[order], [200, 2000])]
    first, second = (stream.solve(state, alpha=ALPHA)[0] for state in states)
    np.testing.assert_allclose(first.scale, second.scale, rtol=1e-4)
    np.testing.assert_allclose(je.predict_proba(first, x), je.predict_proba(batch, x), atol=0.02)

    # Repeats are counted, not crowded into the sample.
    repeats = np.repeat(np.arange(ROWS), np.where(np.arange(ROWS) < 300, 1 + 40 * labels, 0))
    repeated, _ = stream.solve(feed(empty, x[repeats], labels[repeats], []), alpha=ALPHA)
    weights = np.bincount(repeats, minlength=ROWS)
    weighted, _ = stream.solve(stream.update(empty, x, labels, weights=weights), alpha=ALPHA)
    np.testing.assert_allclose(repeated.scale, weighted.scale, rtol=1e-3)


def test_one_call_from_disk_or_from_batches(tmp_path, capsys, monkeypatch):
    basis, x, y = problem()
    expected = reference(je.features(basis, x), y, ALPHA)
    np.save(tmp_path / "x.npy", x)
    monkeypatch.setattr(stream.updates, "_BATCH_BYTES", 16 * 2500)
    mapped, _ = stream.fit(basis, np.load(tmp_path / "x.npy", mmap_mode="r"), y, alpha=ALPHA)
    assert capsys.readouterr().err == ""

    def refilled(buffer):
        for start in range(0, ROWS, 1500):
            buffer[:] = x[start : start + 1500]
            yield buffer, y[start : start + 1500]

    batched, _ = stream.fit(basis, refilled(x[:1500].copy()), alpha=ALPHA, progress=True)
    assert "6000 rows" in capsys.readouterr().err
    for model in mapped, batched:
        assert distance(je.predict(model, x), expected) < 2e-4


@pytest.mark.examples
def test_protein_resumes_in_a_new_process(data_folder, tmp_path):
    script = Path(__file__).parents[1] / "examples" / "stream_protein.py"
    printed = subprocess.check_output([sys.executable, script, tmp_path], text=True)
    assert "after 45,730 rows" in printed and float(printed.split()[-1]) < 1e-3


def test_misuse():
    basis, x, y = problem()
    state = stream.init(basis, x, y * np.nan)
    for error, message, call in [
        (ValueError, "no rows", lambda: stream.solve(state)),
        (ValueError, "no rows", lambda: stream.fit(basis, iter([]))),
        (ValueError, "rows of 2 inputs", lambda: stream.update(state, x[:, 0], y)),
        (ValueError, r"shape \(\)", lambda: stream.update(state, x, y[:, None])),
        (ValueError, "at most 1", lambda: stream.update(state, x, y, forget=1.1)),
        (ValueError, "same number", lambda: stream.fit(basis, x, y[1:])),
        (ValueError, "row 6000, y", lambda: stream.fit(basis, [(x, y), (x, y * np.nan)])),
        (ValueError, "max_bytes", lambda: stream.init(basis, x, y, max_bytes=1000)),
        (TypeError, "y is missing", lambda: stream.fit(basis, x)),
        (TypeError, "pair or triple", lambda: stream.fit(basis, [x])),
        (TypeError, "stream.init", lambda: stream.update(basis, x, y)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("rank", [50, 20])
@pytest.mark.parametrize("factor", [1, 1e4], ids=["like rows", "far larger rows"])
def test_a_triangle_takes_in_rows_as_accurately_as_qr(rng, rank, factor):
    rows = references.conditioned(rng, 800, 50, 1e5, rank)
    rows[:, 3] = 0
    rows[400:, 7] *= factor
    top = jnp.linalg.qr(np.float32(rows[:400]), mode="r")
    found = np.float64(add_rows(top, rows[400:]))
    assert not np.tril(found, -1).any()
    lengths = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    wanted = np.linalg.svdvals(rows / lengths)
    np.testing.assert_allclose(np.linalg.svdvals(found / lengths), wanted, atol=3e-7 * wanted[0])
    assert references.distance(found.T @ found, rows.T @ rows) < 1e-6


add_rows = jax.jit(moments._add_rows)


def test_many_units_choose_their_penalty_as_the_batch_fit_does():
    _, x, y = problem()
    basis = je.basis.random(jax.random.key(0), x, 520)
    model, info = stream.fit(basis, x[:4096], y[:4096])
    assert info.ok and info.alpha == pytest.approx(je.fit(basis, x[:4096], y[:4096])[1].alpha)
    expected = reference(je.features(basis, x[:4096]), y[:4096], info.alpha)
    assert distance(je.predict(model, x[:4096]), expected) < 2e-5
