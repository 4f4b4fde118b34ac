"""Columns of many levels: no row's target is in its features, and a new level is a modest one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxelm as je
from jaxelm.table.learning import from_table
from tests.test_table import encoded
from tests.test_table_cells import LIBRARIES

ROWS = 6000
TARGETS = {
    "values": lambda signal: signal,
    "text": lambda signal: np.where(signal > 0, "yes", "no"),
}


def shops(rng, levels, alone):
    level = rng.integers(levels, size=ROWS)
    frame = pd.DataFrame({"shop": [f"s{each}" for each in level]})
    return frame if alone else frame.assign(size=rng.normal(size=ROWS)), level


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("alone", [True, False])
def test_no_subset_order_or_batch_leaks_its_targets(rng, alone, target):
    (frame, _), noise = shops(rng, 1000, alone), rng.normal(size=ROWS)
    y, order = TARGETS[target](noise), rng.permutation(ROWS)
    encoder = je.table.encoder(frame, y)
    as_number = noise if target == "values" else noise > 0
    whole = je.table.encode(encoder, frame, y)[:, 0]
    for batches in [order], [np.arange(1, ROWS)], [order[:4000]], np.split(order, 60):
        rows = np.concatenate(batches)
        found = np.vstack([je.table.encode(encoder, frame.iloc[at], y[at]) for at in batches])[:, 0]
        assert abs(np.corrcoef(found, as_number[rows])[0, 1]) < 0.05
        if not alone or target == "values":
            np.testing.assert_array_equal(found, whole[rows])
    for library in LIBRARIES.values():
        np.testing.assert_array_equal(je.table.encode(encoder, library(frame), y)[:, 0], whole)
    # As rows to predict, they do hold their targets.
    assert np.corrcoef(je.table.encode(encoder, frame[1:])[:, 0], as_number[1:])[0, 1] > 0.3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("alone", [True, False])
def test_rows_to_fit_on_keep_the_levels_signal(rng, alone, target):
    (frame, level), effects = shops(rng, 200, alone), rng.normal(size=200)
    found = encoded(frame, TARGETS[target](effects[level] + rng.normal(size=ROWS)))
    assert np.corrcoef(found.iloc[:, 0], effects[level])[0, 1] > 0.9


def test_a_rows_own_target_has_no_part_in_its_effect(rng):
    frame, level = shops(rng, 200, alone=False)
    # Levels this distinct are shrunk by the least prior, whatever one row holds.
    y = 100.0 * level
    other = y + np.r_[50, -50, np.zeros(ROWS - 2)]
    before, after = (encoded(frame, each).iloc[:, 0] for each in (y, other))
    np.testing.assert_allclose(after[:2], before[:2], rtol=1e-12)
    assert np.abs(after - before).max() > 1


def test_the_training_frame_without_y_is_cross_fitted_or_refused(rng):
    (frame, _), y = shops(rng, 1000, alone=False), rng.normal(size=ROWS)
    encoder = je.table.encoder(frame, y)
    expected = je.table.encode(encoder, frame, y)
    np.testing.assert_array_equal(je.table.encode(encoder, frame[::-1]), expected[::-1])
    narrow = frame.astype({"size": np.float32})
    np.testing.assert_allclose(je.table.encode(encoder, narrow), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"encode\(encoder, frame, y\)"):
        je.table.encode(je.table.encoder(frame[["shop"]], y), frame[::-1])


def test_an_encoder_that_was_saved_without_folds_says_so():
    encoder = je.load(Path(__file__).parent / "fixtures" / "v2_encoder.safetensors")
    row = {"size": 1, "shop": "s1", "side": "up", "grade": "low", "day": "2024-01-01"}
    with pytest.warns(UserWarning, match="learn it again"):
        je.table.encode(encoder, pd.DataFrame([row]), [1.0])


def test_a_posterior_of_part_of_the_training_frame_covers_what_it_says(key, rng):
    (frame, _), y = shops(rng, 1000, alone=True), rng.normal(size=ROWS)
    model, _ = je.fit_elm(key, frame[:2000], y[:2000], units=64)
    posterior, _ = je.fit_posterior(model, frame[1:2000], y[1:2000])
    errors = je.predict(posterior.model, frame[2000:]) - y[2000:]
    covered = np.abs(errors) < 1.645 * je.predict_std(posterior, frame[2000:])
    assert abs(covered.mean() - 0.9) < 0.025


def test_groups_are_cross_fitted_whole(rng):
    # Each customer keeps to one shop, and has one target in all rows.
    customer = np.arange(ROWS) // 6
    frame = pd.DataFrame({"shop": pd.Categorical(customer % 200), "size": rng.normal(size=ROWS)})
    y = rng.normal(size=1000)[customer]
    apart, together = (from_table(frame, y, None, None, each)[0] for each in (None, customer))
    assert np.corrcoef(apart[:, 0], y)[0, 1] > 0.3 > 0.1 > np.corrcoef(together[:, 0], y)[0, 1]
    encoder = from_table(frame, y, None, None, customer)[3]
    again = je.table.encode(encoder, frame[::-7], y[::-7], groups=customer[::-7])
    np.testing.assert_array_equal(again, together[::-7])
    for arguments in (frame,), (frame[1:], y[1:]):
        with pytest.raises(ValueError, match="groups=groups"):
            je.table.encode(encoder, *arguments)

    # A shop within one group gets no effect, even beside a shop that spans many.
    frame["shop"] = pd.Categorical(np.where(customer < 500, customer % 40, -1))
    groups = np.where(customer < 500, customer % 40, customer)
    encoder = from_table(frame, y, None, None, groups)[3]
    assert not je.table.encode(encoder, frame[:3000])[:, 0].any()
    x, _, _, encoder, _ = from_table(frame, y, None, None, frame.shop)
    assert not x[:, 0].any() and not je.table.encode(encoder, frame[1:], y[1:])[:, 0].any()


@pytest.fixture
def stores(rng):
    store = np.repeat(np.arange(20), 100)[1:]
    frame = pd.DataFrame({"store": [f"s{each}" for each in store], "a": rng.normal(size=1999)})
    return frame, 50 + rng.normal(size=20)[store] + frame.a + rng.normal(size=1999)


NEW = pd.DataFrame({"store": ["new", None], "a": 0.0})


@pytest.mark.parametrize("lone_rows", [0, 1, 50])
def test_no_stand_in_lies_outside_what_training_saw(stores, lone_rows):
    frame, y = stores
    frame.loc[: lone_rows - 1, "store"] = [f"lone{at}" for at in range(lone_rows)]
    seen, found = encoded(frame, y), encoded(frame, y, NEW)
    assert ((seen.min() <= found) & (found <= seen.max())).all(axis=None)
    typical = 0 if lone_rows == 50 else np.log(100)
    np.testing.assert_allclose(found["store (frequency)"], typical, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No cell")
def test_held_out_cities_are_predicted_about_as_well_as_without_the_column(key, data_folder):
    frame = pd.read_csv(data_folder / "mixed" / "texas_housing.csv")
    y, cities = frame.pop("median"), frame.city.unique()
    held = frame.city.isin(cities[::5])
    with_city, without = (
        je.metrics.rmse(je.predict(je.fit_elm(key, x[~held], y[~held])[0], x[held]), y[held])
        for x in (frame, frame.drop(columns="city"))
    )
    assert with_city < 1.5 * without


@pytest.mark.parametrize("fit", [je.fit_elm, pytest.param(je.fit_rule, marks=pytest.mark.slow)])
def test_a_new_store_gets_an_ordinary_prediction(key, stores, fit):
    model, _ = fit(key, *stores, units=64 if fit is je.fit_elm else 2)
    np.testing.assert_allclose(je.predict(model, NEW), stores[1].mean(), atol=1)
