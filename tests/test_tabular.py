import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tabular.py"))

CLEAN = """\
district,area,lot,price
Old town,36.5,2294,1500.25
Süd,120,454,900
None,77.25,1200,2000.5
Süd,-3.5,999,1000
Old town,50,3955,750
Süd,61.5,800,1250
"""
EXPECTED = pd.DataFrame(
    {
        "district": ["Old town", "Süd", "None", "Süd", "Old town", "Süd"],
        "area": [36.5, 120, 77.25, -3.5, 50, 61.5],
        "lot": [2294.0, 454, 1200, 999, 3955, 800],
        "price": [1500.25, 900, 2000.5, 1000, 750, 1250],
    },
    index=range(1, 7),
)
SEMICOLONS = CLEAN.replace(",", ";")
DECIMAL_COMMA = SEMICOLONS.replace(".", ",")
POINT_GROUPS = SEMICOLONS.replace("2294", "2.294").replace("1200", "1.200").replace("3955", "3.955")


@pytest.fixture
def read(tmp_path):
    def read(content, *options):
        file = tmp_path / "table.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = script["parse_arguments"]([str(file), "--target", "price", *options])
        return pd.concat(script["read_table"](arguments), axis=1)

    return read


SAME = {
    "clean": [CLEAN],
    "semicolons": [SEMICOLONS],
    "tabs": [CLEAN.replace(",", "\t")],
    "byte-order mark": ["\ufeff" + CLEAN],
    "windows lines": [CLEAN.replace("\n", "\r\n")],
    "header case": [CLEAN.replace("price", " PRICE").replace("area", "Area")],
    "empty rows": ["\n" + CLEAN.replace("\nSüd", "\n\n,,,\nSüd")],
    "empty last column": [CLEAN.replace("\n", ",\n")],
    "title in a cell": ["House prices,,,\n,,,\n" + CLEAN],
    "title line": ["Houses, by price paid\n\nprice;;\n" + SEMICOLONS],
    "title like a header": ["Price, by district\n" + CLEAN, "--skip-rows", "1"],
    "spaces": [CLEAN.replace("Old town", " Old\xa0town", 1)],
    "decimal comma": [DECIMAL_COMMA, "--decimal", ","],
    "thousands points": [DECIMAL_COMMA.replace("1500", "1.500"), "--decimal", ","],
    "thousands commas": [CLEAN.replace("2294", '"2,294"'), "--decimal", "."],
    "other encoding": [CLEAN.encode("cp1252"), "--encoding", "cp1252"],
}
STOPPED = {
    "title like a header": ("--skip-rows", "Price, by district\n" + CLEAN),
    "no header": ("no header has the column 'price'", CLEAN.partition("\n")[2]),
    "decimal comma": ("'36,5' in data row 1. Pass --decimal ,", DECIMAL_COMMA),
    "wrong decimal mark": ("'36.5' in data row 1", SEMICOLONS, "--decimal", ","),
    "points that may group": ("'2.294' in data row 1, where the point may group", POINT_GROUPS),
    "other encoding": ("--encoding", CLEAN.encode("cp1252")),
    "error cell": ("'#DIV/0!' in data row 2", CLEAN.replace("120,", "#DIV/0!,")),
    "infinity": ("'inf' in data row 2", CLEAN.replace("120,", "inf,")),
    "percentages": ("'1500.25%'", CLEAN.replace("\n", "%\n").replace("price%", "price")),
    "label case": ("another letter case", CLEAN.replace("Süd", "süd", 1)),
    "totals": ("holds totals", CLEAN + "Total,1,2,3\n"),
    "short row": ("data row 7, .* fewer cells", CLEAN + "Süd,1,2\n"),
    "long row": ("Expected 4 fields in line 8", CLEAN + "Süd,1,5,2,3\n"),
    "repeated header": ("'district' in data row 7", CLEAN + CLEAN),
    "repeated name": ("two columns are named 'area'", CLEAN.replace("lot", "Area")),
    "no name": ("--drop 'unnamed1'", CLEAN.replace("district", "")),
    "no rows": ("0 rows", CLEAN.partition("\n")[0]),
    "no such column": ("no column 'size'", CLEAN, "--drop", "size"),
}


@pytest.mark.parametrize("form", SAME)
def test_spreadsheet_forms_give_the_clean_table(read, form):
    pd.testing.assert_frame_equal(read(*SAME[form]), EXPECTED, check_dtype=False)


@pytest.mark.parametrize("form", STOPPED)
def test_unclear_forms_name_their_cause(read, form):
    cause, *arguments = STOPPED[form]
    with pytest.raises(script["UnclearError"], match=cause):
        read(*arguments)


def test_missing_cells_stay_missing_and_a_missing_target_drops_its_row(read, capsys):
    table = read(CLEAN.replace("120,", "NA,").replace("None", "").replace(",1250", ","))
    assert "Left out 1 rows with a missing target" in capsys.readouterr().out
    assert np.argwhere(table.isna()).tolist() == [[1, 1], [2, 0]]


def with_column(cells):
    return "".join(
        f'{row},"{cell}"\n' for row, cell in zip(CLEAN.split("\n"), ["c", *cells], strict=False)
    )


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%b %d, %Y"])
def test_dates_are_read_in_either_order(read, form):
    dates = pd.date_range("2024-03-04", periods=6, freq="5D", tz="UTC")
    assert read(with_column(dates.strftime(form))).c.tolist() == dates.tolist()


def test_dates_that_fit_both_orders_are_refused(read):
    with pytest.raises(script["UnclearError"], match="'01/02/2024' in data row 1, where day or"):
        read(with_column(["01/02/2024", "03/02/2024"] * 3))


@pytest.mark.parametrize("levels", [["1. Yes", "2. No"], ["18-24", "25+"]])
def test_levels_may_begin_with_digits(read, levels):
    assert read(with_column(levels * 3)).c.tolist() == levels * 3


@pytest.mark.examples
@pytest.mark.parametrize("target", ["size", "kind"])
def test_the_script_fits_numbers_and_text_labels(tmp_path, rng, capsys, target):
    table = pd.DataFrame({"a": rng.uniform(-1, 1, 200), "side": rng.choice(["up", "down"], 200)})
    size = table.a**2 + (table.side == "up")
    table[target] = 1e9 + size if target == "size" else np.where(size > 0.5, "big", "small")
    table.to_csv(tmp_path / "table.csv", index=False)
    models = ["--models", "elm"] if target == "kind" else []
    script["main"]([str(tmp_path / "table.csv"), "--target", target, *models])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    scores = {line[0]: float(line[2].strip("%,")) for line in lines if "predict" in line}
    if target == "size":
        assert max(scores["elm:"], scores["rbf:"]) < 0.05 < scores["linear:"]
    else:
        assert scores["elm:"] > 90
