"""Frames: what each kind of column becomes, and the models that keep an encoder."""

import datetime as dt
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxelm as je

ROWS = 240


def encoded(frame, y=None, new=None, **options):
    """The `new` rows to predict, or else the frame's to fit on, under the features' names."""
    encoder = je.table.encoder(frame, y, **options)
    array = je.table.encode(encoder, frame, y) if new is None else je.table.encode(encoder, new)
    return pd.DataFrame(array, columns=map(str, encoder.features))


def mixed(seed=0):
    """A frame with every kind of column, and a target that depends on several."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(30, size=ROWS)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=ROWS),
            "side": rng.choice(["up", "down", "left"], ROWS),
            "shop": [f"s{each}" for each in shop],
            "grade": pd.Categorical(rng.choice(["low", "high"], ROWS), ["low", "high"], True),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=ROWS), "D"),
            "id": [f"{seed}-{row}" for row in range(ROWS)],
        }
    )
    frame.loc[::7, "size"] = np.nan
    y = frame["size"].fillna(2) + 2 * (frame.side == "up") + np.sin(shop)
    return frame, y.to_numpy() + 0.1 * rng.normal(size=ROWS)


@pytest.fixture(scope="module")
def model():
    return je.fit_elm(jax.random.key(0), *mixed(), units=64)[0]


CELLS = {
    "n": [1, None, 5, 2],
    "flag": [True, False, None, True],
    "zip": ["02139", "2139", None, "10_001"],
    "day": [dt.date(1970, 1, 3), None, dt.date(1970, 1, 2), dt.date(1970, 1, 5)],
    "wait": [dt.timedelta(minutes=each) for each in (1, 2, 3, 4)],
    "void": [None] * 4,
}
FEATURES = {
    "n": [1, 2, 5, 2],
    "flag": [1, 0, 1, 1],
    "zip = 02139": [1, 0, 0, 0],
    "zip = 10_001": [0, 0, 0, 1],
    "zip = 2139": [0, 1, 0, 0],
    "zip is missing": [0, 0, 1, 0],
    "day (days)": [2, 2, 1, 4],
    "wait (seconds)": [60, 120, 180, 240],
    "n is missing": [0, 1, 0, 0],
    "flag is missing": [0, 0, 1, 0],
    "day is missing": [0, 1, 0, 0],
}
LIBRARIES = {
    "pandas": pd.DataFrame,
    "nullable": lambda cells: pd.DataFrame(cells).convert_dtypes(),
    "pandas on arrow": lambda cells: pa.table(cells).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda cells: pd.DataFrame(cells, dtype=object),
    "categories": lambda cells: pd.DataFrame(cells).astype({"zip": "category"}),
    "polars": pl.DataFrame,
    "polars categories": lambda cells: pl.DataFrame(cells).cast({"zip": pl.Categorical}),
    "arrow": pa.table,
    "arrow dictionary": lambda c: pa.table(c | {"zip": pa.array(c["zip"]).dictionary_encode()}),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_gives_the_same_features(library):
    frame = LIBRARIES[library](CELLS)
    assert encoded(frame).to_dict("list") == FEATURES
    assert encoded(pd.DataFrame(CELLS), new=frame).to_dict("list") == FEATURES


def test_an_ordered_category_is_its_rank():
    order, cells = ["low", "mid", "high"], ["high", "low", "high"]
    ordered = pd.DataFrame({"a": pd.Categorical(cells, order, ordered=True)})
    for frame in ordered, pl.DataFrame({"a": pl.Series(cells, dtype=pl.Enum(order))}):
        found = encoded(frame, new=pd.DataFrame({"a": ["mid", "low", "new"]}))
        assert found.to_dict("list") == {"a (rank)": [1, 0, 2]}


def test_dates_have_cycles_and_mean_the_same_as_text_and_in_any_zone():
    times = pd.Series(pd.date_range("2023-01-01", periods=1800, freq="5h", tz="Europe/Paris"))
    frame = pd.DataFrame({"t": times})
    found = encoded(frame)
    assert found.shape[1] == 7
    hours = np.sin(2 * np.pi * times.dt.hour / 24)
    np.testing.assert_allclose(found["t (sine of the day)"], hours, atol=1e-9)
    for same in times.dt.tz_convert("Asia/Tokyo").dt.as_unit("s"), times.astype(str):
        pd.testing.assert_frame_equal(encoded(frame, new=pd.DataFrame({"t": same})), found)


def test_a_new_level_or_gap_is_an_average_one():
    frame = pd.DataFrame({"a": [1.0, 2, 9, 3], "b": list("xxyz")})
    found = encoded(frame, new=pd.DataFrame({"a": [None, 4], "b": ["new", None]}))
    np.testing.assert_array_equal(found, [[2, 0.5, 0.25, 0.25], [4, 0.5, 0.25, 0.25]])


def test_many_levels_neither_leak_nor_take_room(rng):
    rows, y = 20_000, rng.normal(size=20_000)
    levels = {"noise": rng.integers(8000, size=rows), "id": np.arange(rows)}
    frame = pd.DataFrame(levels).map("n{}".format).assign(a=rng.normal(size=rows))
    found = encoded(frame, y)
    assert list(found) == ["noise (effect on y)", "noise (frequency)", "a"]
    assert np.abs(found.corrwith(pd.Series(y))).max() < 0.03
    assert abs(encoded(frame[["noise"]], y)["noise (effect on y)"].corr(pd.Series(y))) < 0.03
    assert encoded(frame).shape[1] <= 34


def test_a_level_has_one_frequency_in_training_and_after(rng):
    level = np.repeat(np.arange(20), np.arange(20) + 2)
    frame, y = pd.DataFrame({"a": pd.Categorical(level)}), rng.normal(size=len(level))
    for step, found in (1, encoded(frame, y)), (3, encoded(frame, y, frame[::3])):
        np.testing.assert_allclose(found["a (frequency)"], np.log(level[::step] + 2), rtol=1e-6)


def test_a_levels_effect_is_its_mean_target(rng):
    level, effects = np.arange(4000) % 200, rng.normal(size=200)
    frame = pd.DataFrame({"a": pd.Categorical(level)})
    new = pd.DataFrame({"a": [*map(str, range(200)), "new"]})
    found = encoded(frame, effects[level] + 0.1 * rng.normal(size=4000), new)["a (effect on y)"]
    np.testing.assert_allclose(found, [*(effects - effects.mean()), 0], atol=0.15)


def test_a_period_is_its_first_day():
    frame = pd.DataFrame({"a": pd.period_range("1970-01", periods=3, freq="M")})
    assert encoded(frame).to_dict("list") == {"a (days)": [0, 31, 59]}


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_rows_and_columns_and_the_units_do_not_matter(seed):
    (frame, y), rng = mixed(seed), np.random.default_rng(seed)
    rows, scale, weights = rng.permutation(ROWS), 10 ** rng.uniform(-6, 6), rng.uniform(size=ROWS)
    other = frame.iloc[rows, rng.permutation(6)]
    expected = encoded(frame, y, weights=weights)
    found = encoded(other, scale * (y[rows] + 5), weights=scale * weights[rows])
    found["shop (effect on y)"] /= scale
    np.testing.assert_allclose(found[list(expected)], expected.iloc[rows], atol=1e-8)

    # A row's fold follows from its cells, so only rows to predict are free of the inputs' units.
    def rescaled(frame):
        return frame.assign(size=scale * frame["size"])

    expected = encoded(frame, y, frame[1:], weights=weights)
    found = encoded(rescaled(frame), y, rescaled(frame[1:]), weights=weights)
    found["size"] /= scale
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_weights_mean_repeats_and_a_row_of_no_weight_has_no_part(seed):
    (frame, y), new = mixed(seed), mixed(9)[0]
    weights = np.random.default_rng(seed).integers(4, size=ROWS)
    few = frame.drop(columns=["shop", "id"])
    repeated = encoded(few.loc[few.index.repeat(weights)], new=new)
    pd.testing.assert_frame_equal(encoded(few, new=new, weights=weights), repeated)
    live = weights > 0
    without = encoded(frame[live], y[live], new, weights=weights[live])
    pd.testing.assert_frame_equal(encoded(frame, y + 99 * ~live, new, weights=weights), without)


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_classes_does_not_matter(seed):
    (frame, y), new = mixed(seed), mixed(9)[0]
    y, order = np.digitize(y, [0, 2]), np.random.default_rng(seed).permutation(3)
    first, second = (
        encoded(frame, each, new, classes=3).filter(like="effect") for each in (y, order[y])
    )
    np.testing.assert_allclose(first, second.iloc[:, order], atol=1e-9)


def test_a_model_matches_columns_by_name_in_any_library(model, no_compilation):
    frame, y = mixed(1)
    expected = je.predict(model, frame)
    assert je.metrics.rmse(expected, y) < np.sin(np.arange(30)).std()  # The best without shops.
    other = frame.drop(columns="id").assign(extra=[[0]] * ROWS).iloc[:, ::-1]
    with no_compilation():
        for same in other, pl.from_pandas(other), je.table.encode(model.encoder, frame):
            np.testing.assert_array_equal(je.predict(model, same), expected)
    np.testing.assert_allclose(je.predict(model, frame[7:8]), expected[7:8], atol=1e-5)
    assert je.predict(model, frame[:0]).shape == (0,)


MISUSE = {
    "lacks the column 'side'": lambda f: f.drop(columns="side"),
    "'size' holds text, such as 'big'; expected numbers": lambda f: f.assign(size="big"),
    "'side' holds numbers .*; expected text": lambda f: f.assign(side=1),
    "'day' holds numbers; expected dates": lambda f: f.assign(day=20240101),
    "'day' has a time zone": lambda f: f.assign(day=f.day.dt.tz_localize("UTC")),
    "'size' has inf in row 0": lambda f: f.assign(size=np.inf),
    "'size' holds a list": lambda f: f.assign(size=[[1]] * ROWS),
    "unique column names, got:\n- 'size' 2 times": lambda f: f.rename(columns={"id": "size"}),
    "lazy frame": lambda f: pl.from_pandas(f).lazy(),
    "a frame of one row": lambda f: f.iloc[0],
    "Pass a frame": lambda f: np.zeros((2, 6)),
}


@pytest.mark.parametrize("message", MISUSE)
def test_a_bad_column_is_named(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.predict(model, MISUSE[message](mixed()[0]))


def test_a_numeric_frame_is_still_an_array(key, rng):
    x = rng.normal(size=(ROWS, 2)).astype(np.float32)
    frame = pd.DataFrame(x, columns=["a", "b"])
    model, plain = (je.fit_elm(key, each, x[:, 0], units=64)[0] for each in (frame, x))
    expected = je.predict(plain, x)
    np.testing.assert_array_equal(je.predict(model, x), expected)
    np.testing.assert_array_equal(je.predict(model, frame[["b", "a"]]), expected)
    with pytest.raises(ValueError, match="lacks the columns 'a', 'b'"):
        je.predict(model, pd.DataFrame(x))
    with pytest.raises(ValueError, match=r"nan in row 0.*fill"):
        je.predict(model, x * np.nan)


def test_text_labels_come_back_and_are_indices_under_a_transform(key):
    frame, y = mixed()
    names = np.where(y > 1, "yes", "no")
    model, _ = je.fit_elm(key, frame, pd.Series(names), units=64)
    assert model.labels == ("no", "yes")
    found = je.predict_label(model, frame)
    assert np.mean(found == names) > 0.9
    np.testing.assert_array_equal(
        jax.jit(lambda m: je.predict_label(m, frame))(model), found == "yes"
    )
    with pytest.raises(ValueError, match="no label in row 1"):
        je.fit_elm(key, frame[:3], ["a", None, "b"])


def test_a_stack_of_models_takes_a_frame_and_a_model_has_a_gradient(model):
    frame, _ = mixed(1)
    stack = jax.tree.map(lambda *both: np.stack(both), model, replace(model, coef=0 * model.coef))
    found = jax.jit(jax.vmap(lambda model: je.predict(model, frame)))(stack)
    np.testing.assert_allclose(found[0], je.predict(model, frame), atol=1e-4)
    gradient = jax.jit(jax.grad(lambda model: je.predict(model, frame).sum()))(model)
    assert gradient.intercept == ROWS and not np.any(jax.tree.leaves(gradient.encoder))


def test_intervals_take_frames(model):
    (frame, _), (held, y) = mixed(1), mixed(2)
    x, x_held = (je.table.encode(model.encoder, each) for each in (frame, held))
    found = je.predict_interval(model, frame, held_out=(held, y))
    np.testing.assert_array_equal(found, je.predict_interval(model, x, held_out=(x_held, y)))


def test_a_posterior_keeps_its_models_encoder(model):
    (frame, y), new = mixed(), mixed(1)[0]
    posterior, _ = je.fit_posterior(model, frame, y)
    np.testing.assert_allclose(je.predict(posterior.model, new), je.predict(model, new), atol=1e-2)
    expected = je.predict_std(posterior, je.table.encode(model.encoder, new))
    np.testing.assert_array_equal(je.predict_std(posterior, new), expected)


def test_training_takes_rows_that_are_free_of_their_own_targets(model):
    frame, y = mixed()
    cross_fitted = je.table.encode(je.table.encoder(frame, y), frame, y)
    for rows in slice(None), slice(-1, 0, -1):
        options = {"optimizer": optax.adam, "learning_rate": 1e-3, "steps": 2}
        forms = frame[rows], cross_fitted[rows]
        found, expected = (je.train(model, each, y[rows], **options)[0] for each in forms)
        np.testing.assert_array_equal(found.coef, expected.coef)
        jax.tree.map(np.testing.assert_array_equal, found.encoder, model.encoder)


def test_a_loop_of_the_callers_own_leaves_the_encoder_alone(model):
    frame, y = mixed(1)
    params, rebuild = je.partition(model)
    moved = rebuild(jax.tree.map(lambda leaf: 0.5 * leaf, params))
    jax.tree.map(np.testing.assert_array_equal, moved.encoder, model.encoder)
    assert je.loss(moved, frame, y) == je.loss(moved, je.table.encode(model.encoder, frame, y), y)


IN_A_NEW_PROCESS = """
import pathlib, sys, numpy as np, pandas as pd, jaxelm as je
for file in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    model, frame = je.load(file), pd.read_csv(je.load_metadata(file)).iloc[:50, ::-1]
    np.save(file.with_suffix(""), (je.predict_label if model.labels else je.predict)(model, frame))
"""


@pytest.mark.examples
def test_every_public_mixed_table_goes_from_csv_to_a_new_process(data_folder, key, tmp_path):
    expected = {}
    for file in (data_folder / "mixed").glob("*.csv"):
        frame = pd.read_csv(file)
        model, info = je.fit_elm(key, frame.iloc[:, :-1], frame.iloc[:, -1], units=64)
        je.save(tmp_path / f"{file.stem}.safetensors", model, metadata=str(file.resolve()))
        expected[file.stem] = (je.predict_label if model.labels else je.predict)(model, frame[:50])
        assert info.ok, file.stem
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path], check=True)
    assert len(expected) >= 12
    for name, predictions in expected.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), predictions)
