"""Tables as people have them: each cell is read rightly, or refused by name."""

import datetime as dt
import io
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxelm as je
from tests.test_table import encoded

LIBRARIES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "pandas on arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}


@pytest.fixture(params=LIBRARIES.values(), ids=LIBRARIES)
def column(request):
    """Makes a frame of one column, "a", in each library."""
    return lambda cells: request.param(pd.DataFrame({"a": cells}))


def as_lists(*arguments, **options):
    return encoded(*arguments, **options).to_dict("list")


@pytest.mark.parametrize("gap", ["?", "-", " ", "n/a", "NULL", "Missing"])
@pytest.mark.parametrize("numbers", [["1.5", " 3", "-2e1"], ["7", "3", "1"]])
def test_a_word_for_missing_is_a_gap_among_numbers(column, gap, numbers):
    values = list(map(float, numbers))
    expected = {"a": [*values, np.median(values)], "a is missing": [0, 0, 0, 1]}
    assert as_lists(column([*numbers, gap])) == expected
    assert as_lists(column([*values, None]), new=column([*numbers, gap])) == expected


def test_a_file_with_one_question_mark_fits_as_well_as_one_with_an_empty_cell(key, rng):
    x = rng.uniform(0, 100, 240).round(2)
    text = pd.DataFrame({"a": [None, *x[1:]], "b": 1}).to_csv(index=False, na_rep="?")
    for frame in pd.read_csv(io.StringIO(text)), pl.read_csv(text.encode()):
        model, _ = je.fit_elm(key, frame, 3 * x, units=64)
        assert je.metrics.rmse(je.predict(model, frame[1:]), 3 * x[1:]) < 0.5


@pytest.mark.parametrize(("odd", "day"), [("unknown", 3), ("1970-01-02 ", 1)])
def test_dates_stay_dates_beside_an_odd_cell(column, odd, day):
    cells = ["1970-01-03", "1970-01-04", "1970-01-05", odd]
    assert as_lists(column(cells))["a (days)"] == [2, 3, 4, day]
    dates = pd.to_datetime(cells[:3])
    assert as_lists(column(dates), new=column([odd]))["a (days)"] == [day]


DATES = [f"2024-03-{day}" for day in range(10, 20)]
STRAYS = {
    "'12 kg'.*decimal=": ["1.5", "2", "3", "12 kg"],
    "'<0.1'": ["<0.1", *map(str, range(40))],
    "'soon'.*to_datetime": [*DATES, "soon"],
    "'2024-02-30'": [*DATES, "2024-02-30"],
    "'3/1/2024'.*to_datetime": ["3/1/2024", "3/2/2024"] * 9,
    "'31.01.2024 12:00'": ["31.01.2024 12:00"],
    "'3 Mar 2024'": ["3 Mar 2024", "4 Mar 2024"],
    "'1,5'.*decimal=": ["1,5", "2,25", "3"],
    r"'\$1,200.00'": ["$1,200.00", "$900.00"],
    "'12%'": ["12%", "15%"],
}


@pytest.mark.parametrize("message", STRAYS)
def test_a_stray_cell_is_named_with_its_column_and_the_remedy(column, message):
    cells = STRAYS[message]
    with pytest.raises(ValueError, match=f"column 'a' .*{message}.*category"):
        je.table.encoder(column(cells))
    trained = je.table.encoder(column(DATES if "20" in cells[0][:2] + cells[0][-10:] else [1.5]))
    with pytest.raises(ValueError, match="column 'a' holds text"):
        je.table.encode(trained, column(cells))


@pytest.mark.parametrize(
    "cells",
    [
        ["02139", "10001", "?"],
        pd.Categorical(["1.5", "2", "?"]),
        pd.Categorical(DATES[:3]),
        ["18-24", "25-34", "35+"],
        ["None", "NA", "Gas"],
    ],
)
def test_categories_codes_and_words_stay_levels(column, cells):
    assert sorted(encoded(column(cells))) == sorted(f"a = {cell}" for cell in cells)


def test_many_whole_numbers_as_text_are_codes_and_say_so(column):
    with pytest.warns(UserWarning, match="'a' holds whole numbers as text.*to_numeric"):
        assert "a (frequency)" in encoded(column([str(at % 20) for at in range(60)]))


BIG = 2**53


@pytest.mark.parametrize(
    ("levels", "new", "codes"),
    [
        ([False, True], [True, False, None], [1, 0, None]),
        ([BIG, BIG + 1, BIG + 2], [BIG + 1, None, BIG], [1, None, 0]),
        ([1, 2, "x"], [1, 2, "x", 2.0, 3], [0, 1, 2, 1, None]),
        ([1, 2, 3], [1, 2, "x", True], [0, 1, None, None]),
    ],
)
def test_a_level_does_not_depend_on_the_other_rows(levels, new, codes):
    frame = pd.DataFrame({"a": pd.Categorical(levels)})
    encoder, known = je.table.encoder(frame), encoded(frame).to_numpy()
    expected = [known.mean(axis=0) if code is None else known[code] for code in codes]
    forms = [pd.DataFrame({"a": new}, dtype=object)]
    if "x" not in new:
        arrow = pa.table({"a": new})
        forms += [arrow, pl.DataFrame({"a": new}), pd.DataFrame({"a": pd.array(new)})]
        forms += [arrow.to_pandas(types_mapper=pd.ArrowDtype)]
    for form in forms:
        np.testing.assert_allclose(je.table.encode(encoder, form), expected)
    alone = [je.table.encode(encoder, pd.DataFrame({"a": [cell]}))[0] for cell in new]
    np.testing.assert_allclose(alone, expected)


def test_levels_are_the_same_in_float32(column):
    levels = [0.1, 0.2, 0.3]
    for first, second in (np.float64, np.float32), (np.float32, np.float64):
        frame = pd.DataFrame({"a": pd.Categorical(first(levels))})
        np.testing.assert_array_equal(encoded(frame, new=column(second(levels))), np.eye(3))


def test_a_column_with_no_known_level_is_announced(column):
    with pytest.warns(UserWarning, match="No cell of column 'a'.*'UP'.*'up'"):
        encoded(column(["up", "down"]), new=column(["UP", None] * 20))


def test_a_letter_is_one_level_however_it_is_composed(column):
    composed, decomposed = (unicodedata.normalize(form, "Åre") for form in ("NFC", "NFD"))
    assert as_lists(column([composed, decomposed, "Ayr"])) == {f"a = {composed}": [1, 1, 0]}
    assert as_lists(column([decomposed, "Ayr"]), new=column([composed])) == {f"a = {composed}": [1]}


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Japan", "CET", "UTC", "+09:00"])
def test_a_time_with_no_zone_is_on_the_training_clock_or_refused(column, zone):
    clock = pd.Series(pd.date_range("2024-03-25", periods=50, freq="7h"))
    times = clock.dt.tz_localize(zone, nonexistent="shift_forward")
    expected = encoded(column(times))
    for same in times.dt.tz_convert("America/Lima"), times.astype(str):
        np.testing.assert_allclose(encoded(column(times), new=column(same)), expected, atol=1e-9)
    for naive in clock[:3], clock[:3].astype(str):
        try:
            np.testing.assert_allclose(encoded(column(times), new=column(naive)), expected[:3])
        except TypeError as error:
            assert zone == "+09:00" and "'a' has a time with no time zone" in str(error)


def test_text_with_offsets_needs_one_in_every_cell(column):
    with pytest.raises(TypeError, match="no time zone"):
        encoded(column(["2024-01-01 09:00+09:00"]), new=column(["2024-01-01 09:00"]))
    with pytest.raises(TypeError, match="no time zone"):
        encoded(column(["2024-01-01 09:00Z", "2024-01-01 09:00"]))


def test_far_values_are_set_apart(column):
    days = [dt.date(1970, 1, 1 + at) for at in range(5)]
    for cells in (
        [*days, dt.date.max],
        [*map(str, days), "9999-12-31"],
        [*days, dt.date(1900, 1, 1)],
    ):
        expected = {"a (days)": [0, 1, 2, 3, 4, 2], "a is far from the rest": [0] * 5 + [1]}
        assert as_lists(column(cells)) == expected
    assert as_lists(column([0, 1, 2, 3, 4] * 2 + [-999] * 3), new=column([-999, 9, 1e6])) == {
        "a": [2, 9, 1e6],
        "a is far from the rest": [1, 0, 0],
    }
    second_wave = column([*days, dt.date(1971, 1, 1), dt.date(1971, 1, 2), days[0]])
    assert as_lists(second_wave)["a (days)"] == [0, 1, 2, 3, 4, 365, 366, 0]
    for long_tail in [0, 1, 2, 3, 4, 999], [0] * 20 + [999] * 3, 3.0 ** np.arange(20):
        assert as_lists(column(long_tail)) == {"a": list(long_tail)}


def test_a_few_far_dates_do_not_flatten_the_rest(key, rng):
    days, far = rng.integers(1000, size=240), rng.random(240) < 0.05
    frame = pd.DataFrame({"a": np.where(far, "9999-12-31", days.astype("M8[D]").astype(str))})
    y = np.where(far, 20, days / 70)
    model, _ = je.fit_elm(key, frame, y + 0.1 * rng.normal(size=240), units=64)
    assert je.metrics.rmse(je.predict(model, frame), y) < 0.1


@pytest.mark.parametrize("name", [None, "row"])
def test_a_stored_index_is_no_column(name):
    frame = pd.DataFrame({"a": [1.0, 2, 3]}, pd.Index([2, 0, 5], name=name))
    table = pa.table(frame)
    for form in [table, table.to_batches()[0]] + [pl.from_arrow(table)] * (name is None):
        assert as_lists(form) == {"a": [1, 2, 3]}


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["x", None, "y"], pa.string_view()),
        pa.array(["x", None, "y"]).dictionary_encode(),
        pa.chunked_array([pa.array(part).dictionary_encode() for part in (["x", None], ["y"])]),
    ],
)
def test_every_form_of_arrow_text_is_text(cells):
    table, plain = pa.table({"a": cells}), pd.DataFrame({"a": ["x", None, "y"]})
    batch = table.combine_chunks().to_batches()[0]
    for form in table, batch, table.to_pandas(types_mapper=pd.ArrowDtype):
        assert as_lists(form) == as_lists(plain, new=form) == as_lists(plain)


def test_intervals_keep_their_order_and_names_through_arrow():
    frame = pd.DataFrame({"a": pd.cut([15, 1, np.nan, 5], [0, 2, 10, 20])})
    table, expected = pa.table(frame), {"a (rank)": [2, 0, 1, 1], "a is missing": [0, 0, 1, 0]}
    for form in frame, table, table.to_pandas(types_mapper=pd.ArrowDtype):
        assert as_lists(form) == as_lists(frame, new=form) == as_lists(form, new=frame) == expected


def test_one_common_level_may_stand_among_lone_ones_and_a_gap():
    frame = pd.DataFrame({"a": ["common"] * 20 + [f"lone{at}" for at in range(20)] + [None]})
    np.testing.assert_allclose(
        encoded(frame, np.arange(41))["a (frequency)"], [np.log(20)] * 20 + [0] * 21
    )


def test_a_table_of_counts_uses_its_levels(key, rng):
    frame = pd.DataFrame({"district": [f"d{at}" for at in range(40)]})
    y, counts = rng.normal(size=40), rng.integers(5, 200, 40)
    model, _ = je.fit_elm(key, frame, y, weights=counts, units=64)
    assert je.metrics.rmse(je.predict(model, frame), y) < 0.05


def test_a_column_that_is_left_out_is_shown():
    frame = pd.DataFrame({"id": [f"r{at}" for at in range(40)], "void": None, "a": range(40)})
    assert repr(je.table.encoder(frame)) == (
        "Encoder(3 columns, 1 features; 'id' is left out as identifier; "
        "'void' is left out as empty)"
    )


def random_cells(rng, rows):
    """Columns of every kind, with gaps, odd cells and rare levels."""

    def with_gaps(cells, gap=None):
        return [gap if rng.random() < 0.15 else cell for cell in cells]

    days = rng.integers(19_000, 20_000, rows).astype("M8[D]")
    return {
        "number": with_gaps(rng.normal(size=rows).tolist()),
        "whole": with_gaps(rng.integers(9, size=rows).tolist(), -999),
        "flag": with_gaps((rng.random(rows) < 0.5).tolist()),
        "spelled": with_gaps(map(str, rng.integers(999, size=rows)), "?"),
        "few": with_gaps(rng.choice(["up", "down", "None"], rows).tolist()),
        "many": with_gaps(f"s{each}" for each in rng.geometric(0.05, rows)),
        "code": with_gaps((BIG + rng.integers(4, size=rows)).tolist()),
        "day": with_gaps(days.tolist(), dt.date.max),
        "iso": with_gaps(map(str, days[::-1]), "unknown"),
        "time": with_gaps(
            dt.datetime.fromtimestamp(each, dt.UTC)
            for each in rng.integers(10**8, size=rows).tolist()
        ),
        "wait": with_gaps(
            dt.timedelta(minutes=each) for each in rng.integers(99, size=rows).tolist()
        ),
    }


def as_pandas(cells):
    # Left to itself, pandas rounds large integers beside a gap.
    return pd.DataFrame(cells | {"code": pd.array(cells["code"], "Int64")})


@pytest.mark.parametrize("seed", range(2))
def test_a_row_is_predicted_alike_alone_in_any_batch_in_any_library_and_after_saving(
    seed, tmp_path
):
    rng = np.random.default_rng(seed)
    frame = as_pandas(random_cells(rng, 240)).astype({"code": "category"})
    encoder = je.table.encoder(frame, rng.normal(size=240))
    # Every feature counts in this model, and models of all seeds are cheap to compile.
    basis = je.basis.functions(lambda row: row @ np.float32(1 / (1 + np.arange(len(row)))))
    model = je.Model(basis, np.ones(1, np.float32), np.float32(0), encoder=encoder)
    je.save(tmp_path / "encoder", encoder)
    loaded, cells = je.load(tmp_path / "encoder"), random_cells(rng, 30)
    features, expected = (
        je.table.encode(encoder, as_pandas(cells)),
        je.predict(model, as_pandas(cells)),
    )
    forms = [as_pandas, pl.DataFrame, pa.table, lambda cells: pd.DataFrame(cells, dtype=object)]
    forms += [lambda cells: pa.table(cells).to_pandas(types_mapper=pd.ArrowDtype)]
    batches = [[row] for row in range(12)] + [rng.integers(30, size=size) for size in (2, 3, 8, 30)]
    for rows in batches:
        names = rng.permutation(list(cells)).tolist()
        batch = {name: [cells[name][row] for row in rows] for name in names}
        for form in forms:
            np.testing.assert_array_equal(je.table.encode(loaded, form(batch)), features[rows])
        found = je.predict(model, forms[rows[0] % len(forms)](batch))
        np.testing.assert_allclose(found, np.asarray(expected)[rows], rtol=1e-5)
