"""Fits a table of your own, and prints test scores and times.

    python examples/tabular.py FILE.csv --target COLUMN

A target of text is classified, and one of numbers is regressed on. Text inputs become one column
for each value. Where a file could be read in two ways, the script stops and names the option that
settles it.
"""

import argparse
import csv
import io
import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

MODELS = ("linear", "elm", "rbf")
MOST_CATEGORIES = 200
NO_NUMBER = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none")
# Digits with at most signs, marks and a short unit around them: 1,5 or $12 or 2024-01-31 or 3 kg.
LIKE_A_NUMBER = r"(?:[^\w]|[A-Z]{3} )*\d[\d\W]*(?:[eET][\d\W]+)?(?:\s\w{1,3})?"


class UnclearError(Exception):
    """The file cannot be read with certainty."""


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, names = parser.add_argument, {"nargs": "+", "default": [], "metavar": "COLUMN"}
    add("file")
    add("--target", required=True, metavar="COLUMN", help="the column to predict")
    add("--text", **names, help="columns of categories, even if they are written as numbers")
    add("--drop", **names, help="columns to leave out")
    add("--sep", help="the character between cells; by default taken from the header")
    add("--decimal", choices=".,", help="the decimal mark; the other one then groups thousands")
    add("--skip-rows", type=int, default=0, metavar="N", help="lines to pass over first")
    add("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16; by default UTF-8")
    add("--models", nargs="*", choices=MODELS, default=MODELS, help="none: only read the table")
    add("--seed", type=int, default=0, help="for the 80/20 split and the models")
    return parser.parse_args(arguments)


def read_lines(options):
    """The file from its header on. That is the first line with the target as one of its cells."""
    try:
        lines = Path(options.file).read_text(options.encoding).split("\n")[options.skip_rows :]
    except UnicodeError as error:
        raise UnclearError(f"{error}. Name the file's encoding with --encoding.") from None
    except (OSError, LookupError) as error:
        raise UnclearError(error) from None
    mark, name = re.escape(options.sep or ",;\t|"), re.escape(options.target.strip())
    cell = re.compile(rf'(^|[{mark}])[ "]*{name}[ "]*([{mark}]|$)', re.IGNORECASE)
    for index, line in enumerate(lines[:50]):
        if cell.search(line) and cell.sub("", line).strip(",;\t| "):
            if index:
                print(f"Skipped {index} lines above the header.", file=sys.stderr)
            return lines[index:]
    raise UnclearError(
        f"no header has the column {options.target!r} beside others; the file begins with "
        f"{''.join(lines[:1])[:200]!r}. Check --target, --sep and --encoding."
    )


def read_cells(options):
    """Every cell as text, under lower-case column names, without empty rows and columns."""
    text = io.StringIO("\n".join(read_lines(options)))
    try:
        cells = pd.read_csv(
            text, sep=options.sep, engine="python", header=None, dtype=str, keep_default_na=False
        )
    except (ValueError, csv.Error) as error:
        raise UnclearError(
            f"counting from the header, the lines do not form a table ({error}). Mend that line, "
            "or pass --sep, or --skip-rows N if a title was taken for the header."
        ) from None
    cells = cells.apply(lambda column: column.str.split().str.join(" "))
    filled = cells.fillna("") != ""
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    header = [plain(name) or f"unnamed{i + 1}" for i, name in enumerate(cells.iloc[0])]
    return cells.iloc[1:].set_axis(header, axis=1).set_axis(range(1, len(cells)))


def check_layout(cells, options):
    """Stops at rows and columns that are not plain data."""
    names = cells.columns
    if names.has_duplicates:
        raise UnclearError(f"two columns are named {names[names.duplicated()][0]!r}. Rename one.")
    for name in map(plain, [options.target, *options.text, *options.drop]):
        if name not in names:
            raise UnclearError(f"there is no column {name!r}; the header has {list(names)}.")
    for name in names.difference(map(plain, options.text + options.drop)):
        if name.startswith("unnamed"):
            raise UnclearError(f"a column has no name. Name it, or pass --drop {name!r}.")
    if len(cells) < 5:
        raise UnclearError(f"there are {len(cells)} rows under the header; expected at least 5.")
    if (short := cells.isna().any(axis=1)).any():
        row = short.idxmax()
        raise UnclearError(
            f"data row {row}, {cells.loc[row].dropna().tolist()}, has fewer cells than the "
            "header. Complete or delete it."
        )
    if cells.iloc[-1].str.fullmatch(r"(?i)(grand )?(totals?|sum):?").any():
        raise UnclearError(f"the last row, {cells.iloc[-1].tolist()}, holds totals. Delete it.")


def convert(column, options):
    """A column of cells as numbers or as text, with NaN where a cell is empty."""
    text = column.where(column != "")
    if column.name in map(plain, options.text):
        return text
    given = column[~column.str.casefold().isin(NO_NUMBER)]
    if given.empty:
        raise UnclearError(f"column {column.name!r} has no values. Pass --drop {column.name!r}.")
    digits = given.str.replace("−", "-")
    if options.decimal:
        point, group = options.decimal, ".,".replace(options.decimal, "")
        grouped = digits.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?")
        digits = digits.mask(grouped, digits.str.replace(group, ""))
        digits = digits.str.replace(group, "?").str.replace(point, ".")
    numbers = pd.to_numeric(digits, errors="coerce").astype(float)
    good = np.isfinite(numbers)

    def stop(where, problem):
        row = where.idxmax()
        raise UnclearError(f"column {column.name!r} has {column[row]!r} in data row {row}{problem}")

    otherwise = f"pass --text or --drop {column.name!r}"
    if good.all():
        dotted = given.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}")
        whole = given.str.fullmatch(r"-?\d{1,3}")
        if not options.decimal and dotted.any() and whole.any() and (dotted | whole).all():
            stop(dotted, ", where the point may group thousands. Pass --decimal . or --decimal ,")
        return numbers.reindex(column.index)
    if (commas := ~good & given.str.fullmatch(r"[-+]?[\d.]*,[\d.,]+([eE][-+]?\d+)?")).any():
        stop(commas, ". Pass --decimal , for a decimal comma, or --decimal . for thousands.")
    if good.any() or given.str.fullmatch(LIKE_A_NUMBER).mean() > 0.5:
        stop(~good, f", which is not a plain, finite number. Mend it, or {otherwise}.")
    if (odd := given != given.groupby(given.str.casefold()).transform("first")).any():
        stop(odd, f", and the same word in another letter case. Mend it, or {otherwise}.")
    if (repeated := given.str.casefold() == column.name).sum() == 1:
        stop(repeated, f", as if the header were repeated. Delete that row, or {otherwise}.")
    if given.nunique() > max(10, min(MOST_CATEGORIES, len(given) / 2)):
        stop(~good, f", one of {given.nunique()} different texts. If it is meant, {otherwise}.")
    return text


def plain(name):
    return " ".join(name.split()).casefold()


def read_table(options):
    """`(inputs, target)` as a data frame and a series."""
    cells = read_cells(options)
    check_layout(cells, options)
    kept = [name for name in cells if name not in map(plain, options.drop)]
    inputs = pd.DataFrame({name: convert(cells[name], options) for name in kept})
    if plain(options.target) not in inputs or len(kept) < 2:
        raise UnclearError("--drop must leave the target and at least one input.")
    target = inputs.pop(plain(options.target))
    if target.count() < 5:
        raise UnclearError(f"the target has {target.count()} values; expected at least 5.")
    if target.hasnans:
        print(f"Left out {target.isna().sum()} rows with a missing target.")
    return inputs[target.notna()], target.dropna()


def describe(column):
    if pd.api.types.is_numeric_dtype(column):
        summary = f"numbers from {column.min():.6g} to {column.max():.6g}, mean {column.mean():.6g}"
    else:
        summary = f"text, {column.nunique()} values"
    missing = f"; {column.isna().sum()} missing" if column.hasnans else ""
    return f"  {column.name}: {summary}{missing}"


def encode(inputs, train):
    """A missing number becomes the training rows' median, and a column of its own marks it."""
    numbers = inputs.select_dtypes("number")
    marks = numbers.isna().loc[:, numbers.isna().any()]
    filled = inputs.fillna(numbers.iloc[train].median().fillna(0))
    return np.hstack([pd.get_dummies(filled).to_numpy(float), marks.to_numpy(float)])


def compare_models(inputs, target, options):
    # Imported late, so that a fault in the file is reported at once.
    import jax

    import jaxelm as je

    order = np.random.default_rng(options.seed).permutation(len(target))
    test, train = np.split(order, [len(order) // 5])
    x, key = encode(inputs, train), jax.random.key(options.seed)
    if pd.api.types.is_numeric_dtype(target):
        # In float32, a target far from zero would lose its detail.
        y, classes = target.to_numpy() - target.iloc[train].mean(), None
        print(
            f"Regression. Always guessing the mean gives RMSE {np.mean(y[test] ** 2) ** 0.5:.5g}."
        )
        if target.nunique() <= 20:
            print(f"To treat its {target.nunique()} values as classes, pass --text {target.name}.")
    else:
        y, names = pd.factorize(target, sort=True)
        classes, share = len(names), np.mean(y[test] == np.bincount(y[train]).argmax())
        print(f"{classes} classes. Always guessing the commonest gives accuracy {share:.2%}.")
    print(f"{len(train)} rows to fit, {len(test)} to test. Times include compilation.")

    def fit_linear(key, x, y, classes):
        return je.fit(je.basis.linear(x), x, y, classes=classes)

    fits = {"linear": fit_linear, "elm": je.fit_elm, "rbf": je.fit_rbf}
    for name in options.models:
        start = time.perf_counter()
        model, info = jax.block_until_ready(fits[name](key, x[train], y[train], classes=classes))
        fitted = time.perf_counter()
        predicted = np.asarray((je.predict_proba if classes else je.predict)(model, x[test]))
        times = f"fit {fitted - start:.2f} s, predict {time.perf_counter() - fitted:.2f} s"
        if classes:
            score = f"accuracy {je.metrics.accuracy(predicted.argmax(axis=1), y[test]):.2%}, "
            score += f"log loss {je.metrics.log_loss(predicted, y[test]):.3f}"
        else:
            score = f"RMSE {je.metrics.rmse(predicted, y[test]):.5g}"
        flag = "" if info.ok else f"   flagged: {je.Status(int(info.status)).name}"
        print(f"{name:>8}: {score}   {times}{flag}")


def main(arguments=None):
    options = parse_arguments(arguments)
    try:
        inputs, target = read_table(options)
    except UnclearError as error:
        sys.exit(f"{options.file}: {error}")
    print(f"{len(target)} rows. Inputs:", *(describe(inputs[name]) for name in inputs), sep="\n")
    print("Target:", describe(target), sep="\n")
    if options.models:
        compare_models(inputs, target, options)


if __name__ == "__main__":
    main()
