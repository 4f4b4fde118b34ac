"""Fits a table of your own, and prints test scores and times.

    python examples/tabular.py FILE.csv --target COLUMN

A target of text is classified, and one of numbers is regressed on. Where a file could be read in
two ways, the script stops and names the option that settles it.
"""

import argparse
import csv
import io
import re
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxelm as je

MODELS = ("linear", "elm", "rbf")
NO_NUMBER = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none")
# Digits with at most signs, marks and a short unit around them: 1,5 or $12 or 3 kg.
LIKE_A_NUMBER = r"(?:\W|[A-Z]{3} )*\d[\d\W]*(?:[eET][\d\W]+)?(?:(?<=\d)\s\w{1,3})?"
LIKE_A_DATE = r"\w+[-/. ]\w+,?[-/. ]\d{2,4}(?:[ T]\d.*)?"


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


def plain(name):
    return " ".join(name.split()).casefold()


def read_cells(options):
    """Every cell as text, under the first line that names the target beside other columns."""
    mark, name = re.escape(options.sep or ",;\t|"), re.escape(options.target.strip())
    cell = re.compile(rf'(^|[{mark}])[ "]*{name}[ "]*([{mark}]|$)', re.IGNORECASE)
    try:
        lines = Path(options.file).read_text(options.encoding).split("\n")[options.skip_rows :]
        heads = (cell.search(line) and cell.sub("", line).strip(",;\t| ") for line in lines[:50])
        if first := next(at for at, head in enumerate(heads) if head):
            print(f"Skipped {first} lines above the header.", file=sys.stderr)
        text = io.StringIO("\n".join(lines[first:]))
        cells = pd.read_csv(
            text, sep=options.sep, engine="python", header=None, dtype=str, keep_default_na=False
        )
    except StopIteration:
        raise UnclearError(f"no header has the column {options.target!r}. Check --sep.") from None
    except (ValueError, LookupError, csv.Error) as error:
        raise UnclearError(f"{error}. Mend it, or pass --encoding, --sep or --skip-rows.") from None
    cells = cells.apply(lambda column: column.str.split().str.join(" "))
    filled = cells.fillna("") != ""
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    header = [plain(name) or f"unnamed{i + 1}" for i, name in enumerate(cells.iloc[0])]
    return cells.iloc[1:].set_axis(header, axis=1).set_axis(range(1, len(cells)))


def convert(column, options):
    """A column of cells as numbers, dates or text, with NaN where a cell is empty."""

    def refuse(where, problem):
        if where.any():
            row = where.idxmax()
            raise UnclearError(
                f"column {column.name!r} has {column[row]!r} in data row {row}{problem}"
            )

    given = column[~column.str.casefold().isin(NO_NUMBER)]
    digits, mend = (
        given.str.replace("−", "-"),
        f"Mend it, or pass --text or --drop {column.name!r}.",
    )
    if point := options.decimal:
        # read_csv(thousands=".") would take 36.5 for 365.
        group = ".,".replace(point, "")
        grouped = digits.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{point}]\d*)?")
        digits = digits.mask(grouped, digits.str.replace(group, ""))
        digits = digits.str.replace(group, "?").str.replace(point, ".")
    numbers = pd.to_numeric(digits, errors="coerce").astype(float)
    if (good := np.isfinite(numbers)).all():
        dotted, whole = map(given.str.fullmatch, [r"-?[1-9]\d{0,2}\.\d{3}", r"-?\d{1,3}"])
        if not point and whole.any() and (dotted | whole).all():
            refuse(dotted, ", where the point may group thousands. Pass --decimal . or --decimal ,")
        return numbers.reindex(column.index)
    if given.str.fullmatch(LIKE_A_DATE).all():
        orders = [False] if given.str.match(r"\d{4}").all() else [False, True]
        with warnings.catch_warnings(action="ignore"):
            read = [
                pd.to_datetime(given, errors="coerce", dayfirst=each, utc=True) for each in orders
            ]
        if read := [dates for dates in read if dates.notna().all()]:
            refuse(read[0] != read[-1], ", where day or month may come first. Write it year first.")
            return read[0].reindex(column.index)
    commas = ~good & given.str.fullmatch(r"[-+]?[\d.]*,[\d.,]+([eE][-+]?\d+)?")
    refuse(commas, ". Pass --decimal , for a decimal comma, or --decimal . for thousands.")
    # A few values that repeat, such as 18-24 and 25+, are levels.
    many = given.nunique() > min(20, len(given) / 2)
    if good.any() or (many and given.str.fullmatch(LIKE_A_NUMBER).mean() > 0.5):
        refuse(~good, f", which is not a plain, finite number. {mend}")
    first = given.groupby(given.str.casefold()).transform("first")
    refuse(given != first, f", and the same word in another letter case. {mend}")
    if (repeated := given.str.casefold() == column.name).sum() == 1:
        refuse(repeated, f", as if the header were repeated. {mend}")
    return column.where(column != "")


def read_table(options):
    """`(inputs, target)` as a data frame and a series."""
    cells, target = read_cells(options), plain(options.target)
    names, text, drop = cells.columns, [*map(plain, options.text)], [*map(plain, options.drop)]
    if names.has_duplicates:
        raise UnclearError(f"two columns are named {names[names.duplicated()][0]!r}. Rename one.")
    for name in {target, *text, *drop}.difference(names):
        raise UnclearError(f"there is no column {name!r}; the header has {list(names)}.")
    for name in names[names.str.startswith("unnamed")].difference(text + drop):
        raise UnclearError(f"a column has no name. Name it, or pass --drop {name!r}.")
    for row, short in cells[cells.isna().any(axis=1)].iterrows():
        raise UnclearError(f"data row {row}, {[*short.dropna()]}, has fewer cells than the header.")
    if cells.tail(1).stack().str.fullmatch(r"(?i)(grand )?(totals?|sum):?").any():
        raise UnclearError(f"the last row, {cells.iloc[-1].tolist()}, holds totals. Delete it.")
    kept = names.drop(drop)
    if target not in kept or len(kept) < 2:
        raise UnclearError("--drop must leave the target and at least one input.")
    table = cells[kept].where(cells != "")
    table = table.assign(
        **{name: convert(cells[name], options) for name in kept if name not in text}
    )
    if (count := table[target].count()) < 5:
        raise UnclearError(f"{count} rows have a target; expected at least 5.")
    if count < len(table):
        print(f"Left out {len(table) - count} rows with a missing target.")
    table = table.dropna(subset=target)
    return table.drop(columns=target), table[target]


def describe(column):
    span = (
        f"{column.nunique()} texts"
        if column.dtype.kind == "O"
        else f"{column.min()} to {column.max()}"
    )
    return f"  {column.name}: {span}" + f"; {column.isna().sum()} missing" * column.hasnans


def fit_linear(key, frame, y, classes):
    """Any basis takes a frame by way of an encoder."""
    encoder = je.table.encoder(frame, y, classes=classes)
    x = je.table.encode(encoder, frame, y)
    model, info = je.fit(je.basis.linear(x), x, y, classes=classes)
    return replace(model, encoder=encoder), info


def compare_models(x, target, options):
    order = np.random.default_rng(options.seed).permutation(len(target))
    test, train = np.split(order, [len(order) // 5])
    if target.dtype == float:
        # In float32, a target far from zero would lose its detail.
        y, classes = target.to_numpy() - target.iloc[train].mean(), None
        print(f"Regression. Guessing the mean gives RMSE {np.mean(y[test] ** 2) ** 0.5:.5g}.")
        if target.nunique() <= 20:
            print(f"To treat its {target.nunique()} values as classes, pass --text {target.name}.")
    else:
        y, names = pd.factorize(target, sort=True)
        classes, share = len(names), np.mean(y[test] == np.bincount(y[train]).argmax())
        if classes > max(10, len(y) / 2):
            raise UnclearError(f"the target has {classes} different texts; expected a few classes.")
        print(f"{classes} classes. Guessing the commonest gives accuracy {share:.2%}.")
    print(f"{len(train)} rows to fit, {len(test)} to test. Times include compilation.")
    for name in options.models:
        fit = {"linear": fit_linear, "elm": je.fit_elm, "rbf": je.fit_rbf}[name]
        key, start = jax.random.key(options.seed), time.perf_counter()
        model, info = jax.block_until_ready(fit(key, x.iloc[train], y[train], classes=classes))
        fitted = time.perf_counter()
        predicted = np.asarray((je.predict_proba if classes else je.predict)(model, x.iloc[test]))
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
        x, target = read_table(options)
        print(f"{len(x)} rows. Inputs:", *(describe(x[name]) for name in x), sep="\n")
        print("Target:", describe(target), sep="\n")
        if options.models:
            compare_models(x, target, options)
    except (UnclearError, OSError) as error:
        sys.exit(f"{options.file}: {error}")


if __name__ == "__main__":
    main()
