"""Every fit keeps the names of a frame's columns and of its targets, and matches by them."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxelm as je
from jaxelm.sklearn import ELMRegressor
from tests.test_table_cells import LIBRARIES

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = np.float32(RNG.normal(size=(40, 2)) * [1, 5])
Y = X[:, 0] - np.sin(X[:, 1])
FRAME = pd.DataFrame(X, columns=["a", "b"])
SWAPPED = FRAME[["b", "a"]]
LABELS = np.int32(Y > 0)
LINEAR = je.basis.linear


def streamed(x):
    state = je.stream.update(je.stream.init(LINEAR(X), x, Y), x, Y)
    return je.stream.solve(state, alpha=0.1)[0]


FITS = {
    "fit": lambda x: je.fit(LINEAR(X), x, Y, alpha=0.1)[0],
    "path": lambda x: jax.tree.map(lambda leaf: leaf[0], je.path(LINEAR(X), x, Y, [0.1, 1])[0]),
    "prune": lambda x: je.prune(je.basis.random(KEY, X, 4), x, Y, units=2, alpha=0.1)[0],
    "fit_posterior": lambda x: je.fit_posterior(LINEAR(X), x, Y, alpha=0.1)[0].model,
    "fit_softmax": lambda x: je.fit_softmax(LINEAR(X), x, LABELS, classes=2)[0],
    "interpolate": lambda x: je.interpolate(x, Y)[0],
    "fit_svm": lambda x: je.keep_support_vectors(je.fit_svm(x, LABELS, gamma=0.1)[0]),
    "fit_votes": lambda x: je.fit_votes(x, Y, k=3)[0],
    "stream": streamed,
    "stream.fit": lambda x: je.stream.fit(LINEAR(X), [(x, Y)], alpha=0.1)[0],
}


@pytest.mark.parametrize("name", FITS)
def test_every_fit_matches_columns_by_name(name, no_compilation, tmp_path):
    expected = je.predict(FITS[name](X), X)
    je.save(tmp_path / "model", FITS[name](FRAME))
    model = je.load(tmp_path / "model")
    with no_compilation():
        for same in X, *(library(SWAPPED) for library in LIBRARIES.values()):
            np.testing.assert_allclose(je.predict(model, same), expected, atol=1e-5)
    with pytest.raises(ValueError, match="lacks the columns 'a', 'b'"):
        je.predict(model, pd.DataFrame(X))
    with pytest.raises(ValueError, match="nan in row 0"):
        je.predict(model, FRAME.assign(a=np.nan))


BASES = {
    "linear": LINEAR,
    "polynomial": lambda x: je.basis.polynomial(x, 2),
    "random": lambda x: je.basis.random(KEY, x, 4),
    "radial": lambda x: je.basis.radial(KEY, x, 4),
    "autoencoder": lambda x: je.basis.autoencoder(KEY, x, 4),
    "concat": lambda x: je.basis.concat(je.basis.constant(), LINEAR(x), LINEAR(x)),
}


@pytest.mark.parametrize("name", BASES)
def test_a_basis_keeps_the_names_of_its_frame(name, no_compilation):
    plain, named = map(BASES[name], (X, FRAME))
    expected = je.features(plain, X)
    with no_compilation():
        np.testing.assert_array_equal(je.features(named, SWAPPED), expected)


def test_fits_read_a_frame_in_the_order_of_their_basis(no_compilation):
    expected, basis = FITS["fit"](X), LINEAR(FRAME)
    with no_compilation():
        model, _ = je.fit(basis, SWAPPED, Y, alpha=0.1)
    np.testing.assert_array_equal(model.coef, expected.coef)
    by_hand = je.Model(basis, model.coef, model.intercept)
    np.testing.assert_array_equal(je.predict(by_hand, SWAPPED), je.predict(expected, X))
    halves = [(FRAME[:20], Y[:20]), (SWAPPED[20:], Y[20:])]
    model, _ = je.stream.fit(LINEAR(X), halves, alpha=0.1)
    np.testing.assert_allclose(model.coef, expected.coef, rtol=1e-4)
    with pytest.raises(ValueError, match="frames with different columns"):
        je.fit(je.basis.concat(basis, LINEAR(SWAPPED)), FRAME, Y)
    with pytest.raises(ValueError, match="column 'a' holds text, such as 'up'"):
        je.fit(basis, FRAME.assign(a="up"), Y)


def test_names_pass_through_transforms():
    def error(alpha):
        model, _ = je.fit(LINEAR(FRAME), SWAPPED, Y, alpha=alpha)
        return je.metrics.rmse(je.predict(model, SWAPPED), Y), model

    slopes, models = jax.jit(jax.vmap(jax.grad(error, has_aux=True)))(np.float32([0.1, 10]))
    assert (slopes > 0).all() and [str(each) for each in models.encoder.features] == ["a", "b"]
    np.testing.assert_allclose(models.coef[0], FITS["fit"](X).coef, rtol=1e-4)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_frames_own_array_does_not_pass_for_an_encoded_one(ordered):
    frame = FRAME.assign(b=pd.Categorical(1 + LABELS, ordered=ordered))
    model, _ = je.fit_elm(KEY, frame, Y, units=4)
    with pytest.raises(ValueError, match="Pass a frame"):
        je.predict(model, frame[frame.b == 1].to_numpy())
    x = je.table.encode(model.encoder, frame)
    np.testing.assert_array_equal(je.predict(model, x), je.predict(model, frame))


def test_an_array_cannot_stand_for_a_frame_with_gaps():
    model, _ = je.fit_elm(KEY, FRAME.assign(a=[None, *X[1:, 0]]), Y, units=4)
    with pytest.raises(ValueError, match="x has 2 inputs; the model takes 3"):
        je.predict(model, X)


PAIRINGS = {
    "fit_elm": lambda y: je.fit_elm(KEY, FRAME, y),
    "weights": lambda y: je.fit_elm(KEY, FRAME, Y, weights=y.abs()),
    "fit": lambda y: je.fit(LINEAR(X), FRAME, y),
    "series": lambda y: je.interpolate(FRAME.a, y.to_frame()),
    "stream": lambda y: je.stream.fit(LINEAR(X), FRAME, y),
    "encoder": lambda y: je.table.encoder(FRAME, y),
    "encode": lambda y: je.table.encode(je.table.encoder(FRAME), FRAME, y),
    "loss": lambda y: je.loss(FITS["fit"](X), FRAME, y),
    "interval": lambda y: je.predict_interval(FITS["fit"](X), X, held_out=(FRAME, y)),
    "rmse": lambda y: je.metrics.rmse(FRAME.a, y),
    "sklearn": lambda y: ELMRegressor().fit(FRAME, y),
}


@pytest.mark.parametrize("name", PAIRINGS)
def test_one_index_in_two_orders_is_refused(name):
    with pytest.raises(ValueError, match=r"in another order.*\.loc\[x.index\]"):
        PAIRINGS[name](pd.Series(Y).sort_values())


def test_unrelated_indexes_are_paired_by_position():
    model, _ = je.fit(LINEAR(X), FRAME, pd.Series(Y, range(1, 41)), alpha=0.1)
    np.testing.assert_array_equal(model.coef, FITS["fit"](X).coef)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_a_frame_of_targets_is_matched_by_name(library):
    y = pd.DataFrame({"u": Y, "v": 9 * X[:, 1]})
    turned = library(y[["v", "u"]])
    posterior, _ = je.fit_posterior(LINEAR(X), X, library(y), alpha=0.1)
    for model in posterior.model, je.fit_elm(KEY, X, library(y), units=4)[0]:
        assert model.labels == ("u", "v")
        assert je.loss(model, X, turned) == je.loss(model, X, y.to_numpy())
    found, expected = (je.observe(posterior, X, each).model for each in (turned, y.to_numpy()))
    np.testing.assert_array_equal(found.coef, expected.coef)
    assert found.labels == ("u", "v") and je.metrics.rmse(y, turned) == 0
    with pytest.raises(ValueError, match="lacks the column 'v'"):
        je.loss(model, X, y.rename(columns={"v": "w"}))


GRADES = np.where(X[:, 0] > 0, 30, -1)


@pytest.mark.parametrize(
    "y",
    [
        pd.Categorical(GRADES),
        pd.Series(GRADES, dtype="category"),
        pd.DataFrame({"y": pd.Categorical(GRADES, ordered=True)}),
        pa.chunked_array([pa.array(GRADES).dictionary_encode()]),
    ],
)
def test_a_category_of_numbers_makes_a_classifier_with_those_labels(y, tmp_path):
    je.save(tmp_path / "model", je.fit(LINEAR(X), X, y, alpha=0.1)[0])
    model = je.load(tmp_path / "model")
    assert model.labels == je.fit_elm(KEY, X, y, units=4)[0].labels == (-1, 30)
    found = je.predict_label(model, X)
    assert 0.9 <= np.mean(found == GRADES) == pytest.approx(float(je.metrics.accuracy(found, y)))
    np.testing.assert_array_equal(found, np.asarray(jax.jit(je.predict_label)(model, X)))
    expected = -np.log(je.predict_proba(model, X)[np.arange(40), 1 * (GRADES > 0)]).mean()
    np.testing.assert_allclose(je.metrics.log_loss(je.predict_proba(model, X), y), expected, 1e-5)
    np.testing.assert_allclose(je.loss(model, X, y), jax.jit(je.loss)(model, X, GRADES), 1e-5)
    with pytest.raises(ValueError, match=r"y has 0 in row 0.*\[-1, 30\]"):
        je.loss(model, X, 0 * GRADES)


def test_a_stream_keeps_labels_that_a_later_batch_lacks():
    names = np.where(Y > 0, "yes", "no")
    model, _ = je.stream.fit(LINEAR(X), [(X, names), (X[Y > 0], names[Y > 0])], alpha=0.1)
    assert je.metrics.accuracy(je.predict_label(model, X), names) > 0.7


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize(
    "y",
    [list(map(str, Y)), list(map(str, range(40))), ["1", "2", "3", "?"] * 10, ["1,5", "2,5"] * 20],
)
def test_targets_that_are_numbers_as_text_are_refused(form, y):
    with pytest.raises(ValueError, match=r"y holds numbers or dates as text.*to_numeric"):
        je.fit_elm(KEY, X, form(y))
