import subprocess
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxelm as je
from jaxelm.basis.curves import BENDS, STEPS, Curves

X = np.linspace(1, 2, 9)
PLANE = np.array([[0.0, 0], [1, 0], [0, 4]])
LINE = je.Model(je.basis.linear(X, standardize=False), np.array([3.0]), np.array(1.0))


@pytest.fixture(autouse=True)
def close_figures(monkeypatch):
    monkeypatch.setattr(plt, "show", pytest.fail)
    yield
    plt.close("all")


def lines(ax):
    """The lines of a picture, whose axes must be labelled, by their entries in the legend."""
    assert ax.get_xlabel() and ax.get_ylabel()
    return {line.get_label(): np.transpose(line.get_xydata()) for line in ax.lines}


@pytest.mark.slow
def test_matplotlib_is_imported_on_first_use():
    code = "import sys, jaxelm; assert 'matplotlib' not in sys.modules; jaxelm.plot.fit"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not hasattr(je, "plots")


def test_a_fit_is_drawn_over_the_data_and_cropped_to_the_true_curve():
    given = plt.subplots()[1]
    assert je.plot.fit(LINE, X, X**2, curve=lambda x: 5 * x - 7, ax=given) is given
    drawn = lines(given)
    np.testing.assert_array_equal(drawn["data"], [X, X**2])
    grid, fitted = drawn["fit"]
    assert (grid[0], grid[-1]) == (1, 2)
    np.testing.assert_allclose(fitted, 3 * grid + 1, rtol=1e-6)
    np.testing.assert_allclose(drawn["true curve"], [grid, 5 * grid - 7])
    np.testing.assert_allclose(given.get_ylim(), [-2.2, 3.3])


def test_predictions_stand_beside_their_targets():
    drawn = lines(je.plot.predictions(LINE, X, -X))
    np.testing.assert_allclose(drawn["test point"], [X, -X])
    np.testing.assert_allclose(drawn["prediction"], [X, 3 * X + 1])
    plane = je.Model(je.basis.linear(PLANE, standardize=False), np.ones(2), np.array(0.0))
    ax = je.plot.predictions(plane, PLANE, [5, 6, 7])
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[5, 0], [6, 1], [7, 4]])


def test_receptive_fields_are_in_the_callers_units():
    ax = je.plot.centers(je.basis.radial_at(PLANE + 10, [[0.5, 2]]), PLANE)
    shapes = [[*patch.center, patch.width, patch.height] for patch in ax.patches]
    np.testing.assert_allclose(shapes, np.hstack([PLANE + 10, [[1, 4]] * 3]), rtol=1e-6)
    basis = je.basis.concat(LINE.basis, je.basis.radial_at([1.5], 0.2))
    grid, response = next(iter(lines(je.plot.centers(basis)).values()))
    np.testing.assert_allclose(response, np.exp(-((grid - 1.5) ** 2) / 0.08), atol=1e-5)


def test_regions_show_the_predicted_labels():
    model, _ = je.fit_votes(PLANE, [0, 1, 2], k=1, classes=3, standardize=False)
    ax = je.plot.regions(model, PLANE, [0, 1, 2])
    np.testing.assert_array_equal(lines(ax)["class 2"], [[0], [4]])
    corners = ax.collections[0].get_array()[[0, 0, -1], [0, -1, 0]]
    assert corners.tolist() == [0, 1, 2]
    assert len(je.plot.centers(model, ax=ax).patches) == 3


def test_the_rule_and_the_exceptions_add_up():
    basis = je.basis.concat(LINE.basis, je.basis.radial_at([1.5], 0.2))
    drawn = lines(je.plot.rule(replace(LINE, basis=basis, coef=np.array([3.0, 2])), X, X))
    grid = drawn["sum"][0]
    rule, bump = 3 * grid + 1, 2 * np.exp(-((grid - 1.5) ** 2) / 0.08)
    found = [drawn[name][1] for name in ("rule", "exceptions", "sum")]
    np.testing.assert_allclose(found, [rule, bump, rule + bump], atol=1e-5)


def test_each_exception_has_a_panel_over_its_own_inputs(rng):
    frame = pd.DataFrame(rng.uniform(0, 4, (300, 3)), columns=["a", "b", "c"])
    x, far = frame.to_numpy(), 1e30
    units = je.basis.radial_at([[1, 0, 3], [0, 2, 0], [0, 0, 0]], np.full((3, 3), 0.5))
    ignored = np.array([[0, 1, 0], [1, 0, 1], [1, 1, 1]]) * np.log(far, dtype="f")
    basis = je.basis.concat(je.basis.linear(x), replace(units, log_widths=ignored / 2))
    model = je.Model(basis, np.array([1.0, -3, 2, 9, -1, 0]), np.array(0.0))
    y = je.predict(model, x) + 0.25
    ax = je.plot.rule(replace(model, encoder=je.table.encoder(frame)), frame, y)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "c", "b"]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [1, 2, -3], rtol=1e-5)
    _, plane, line = ax.figure.axes
    assert (plane.get_xlabel(), plane.get_ylabel(), line.get_xlabel()) == ("a", "c", "b")
    assert line.get_title() == "-1 where b is 2 ± 0.5"
    bump = 9 * np.exp(-2 * np.square(x[:, ::2] - [1, 3]).sum(axis=1))
    np.testing.assert_allclose(plane.collections[0].get_array(), bump + 0.25, atol=1e-4)
    b, residuals = line.lines[0].get_data()
    np.testing.assert_allclose(residuals, 0.25 - np.exp(-2 * (b - 2) ** 2), atol=1e-4)

    both = np.array([-0.5, 0.5])
    classifier = je.Model(basis, np.outer(model.coef, both), 0 * both, 1.0, 2)
    given = plt.subplots()[1]
    assert je.plot.rule(classifier, x, np.ones(300), ax=given) is given
    # A classifier is drawn in log-odds, over working residuals.
    b, effect = given.figure.axes[-1].lines[1].get_data()
    np.testing.assert_allclose(effect, -np.exp(-2 * (b - 2) ** 2), atol=1e-4)
    chance = 1 / (1 + np.exp(0.25 - np.asarray(y, float)))
    working = (1 - chance) / (chance * (1 - chance) + 0.01)
    colours = given.figure.axes[1].collections[0].get_array()
    np.testing.assert_allclose(colours, bump + working, atol=1e-2)


def test_losses_and_sweeps():
    ax = je.plot.losses([[3, 2, 1], [4, 3, np.nan]], label=["slow", "fast"])
    np.testing.assert_array_equal(lines(ax)["slow"], [[0, 1, 2], [3, 2, 1]])
    ax = je.plot.sweep([100, 1], [[1, 2, 9], [4, 5, 6]], name="alpha", label="ridge")
    np.testing.assert_array_equal(lines(ax)["ridge"], [[1, 100], [5, 2]])
    assert (ax.get_xlabel(), ax.get_xscale()) == ("alpha", "log")
    assert je.plot.sweep([0, 100], [1, 2]).get_xscale() == "linear"


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("data", (PLANE, [0, 1, 2]), "x has 2 inputs; this picture takes 1"),
        ("data", (X, X[:3]), "y has shape"),
        ("fit", (LINE, X[:3], PLANE), "2 outputs"),
        ("regions", (LINE, X, X), "this picture takes 2"),
        ("regions", (LINE, PLANE, [0, 1, 2]), "expected a classifier"),
        ("centers", (LINE,), "expected radial units"),
        ("losses", (1.0,), "curves has shape"),
        ("sweep", ([1, 2], [1, 2, 3]), "errors has"),
    ],
)
def test_misuse_is_refused_before_a_figure_is_made(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(je.plot, name)(*arguments)
    assert not plt.get_fignums()


def test_axes_speak_in_a_frames_names_and_levels():
    sizes = pd.Categorical(["s", "m", "l", "s"], ["s", "m", "l"], ordered=True)
    frame = pd.DataFrame({"sex": ["f", "m", "m", "f"], "size": sizes})
    encoder = je.table.encoder(frame)
    x, labels = je.table.encode(encoder, frame), ["no", "yes", "yes", "no"]
    basis = je.basis.concat(je.basis.linear(x), je.basis.radial_at([[1, 1]], 0.5))
    model = je.Model(basis, np.eye(3, 2)[::-1], np.zeros(2), 1.0, 2, encoder, ("no", "yes"))
    shuffled = frame[["size", "sex"]]
    panel = je.plot.rule(model, shuffled, labels).figure.axes[1]
    for ax in panel, je.plot.centers(model, shuffled), je.plot.regions(model, shuffled, labels):
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("sex", "size")
        assert [tick.get_text() for tick in ax.get_xticklabels()] == ["f", "m"]
        assert [ax.yaxis.get_major_formatter()(rank) for rank in range(3)] == ["s", "m", "l"]
    np.testing.assert_array_equal(lines(ax)["yes"], [[1, 1], [1, 2]])
    line = replace(LINE, encoder=je.table.encoder(frame[["size"]]))
    for draw in je.plot.fit, je.plot.predictions, je.plot.rule:
        assert draw(line, frame, np.arange(4)).get_xlabel() == "size"


def test_a_curve_is_drawn_with_its_slope_over_its_partial_residuals(rng):
    x, zero = rng.uniform(0, 4, (300, 2)), np.zeros((2, BENDS + STEPS), "f")
    x[:, 0] = x[:, 0].round()
    line, step = je.basis.linear(x, standardize=False), zero.copy()
    step[1, BENDS] = 1
    curves = Curves(line.scaler, np.float32([[0, 0], [4, 4]]), zero + 2, 1e4 * step, zero, zero)
    basis = je.basis.concat(line, je.basis.radial_at([[1, 1]], 0.5), curves)
    model = je.Model(basis, np.r_[1, -1, 2, 1.5 * step.ravel()], np.array(0.0))
    info = je.RuleInfo(0, *[None] * 6, np.array([0.1, np.inf]), np.ones(1), np.zeros(3), [-1, -1])
    ax = je.plot.rule(model, x, je.predict(model, x) + 0.25, info=info)
    _, curve, plane = ax.figure.axes
    assert curve.get_title() == "slope -1; a step of +3 at 2"
    (_, partial), (along, effect) = (each.get_data() for each in curve.lines)
    np.testing.assert_allclose(effect, 1.5 * np.sign(along - 2) - along, atol=1e-4)
    np.testing.assert_allclose(partial, effect + 0.25, atol=1e-4)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x1 (undetermined)", "x0"]
    ends = ax.collections[0].get_segments()[1][:, 0]
    np.testing.assert_allclose(ends / x[:, 0].std(), [1 - 0.196, 1 + 0.196], rtol=1e-5)
    # Rows with the same whole number do not overprint.
    spread = plane.collections[0].get_offsets()[:, 0]
    assert len(set(spread)) == 300 and np.abs(spread - x[:, 0]).max() <= 0.3


def test_users_text_stays_text_in_every_picture():
    odd, labels = "$^$", ("$^$", "_no")
    sizes = pd.Categorical([odd, "m", "l", odd], [odd, "m", "l"], ordered=True)
    frame = pd.DataFrame({odd: [odd, "m", "m", odd], "size " + odd: sizes})
    encoder = je.table.encoder(frame)
    x, y = je.table.encode(encoder, frame), np.array(labels)[[0, 1, 1, 0]]
    basis = je.basis.concat(je.basis.linear(x), je.basis.radial_at([[1, 1]], 0.5))
    model = je.Model(basis, np.eye(3, 2)[::-1], np.zeros(2), 1.0, 2, encoder, labels)
    three = replace(model, coef=np.eye(3), intercept=np.zeros(3), classes=3, labels=(*labels, "c"))
    line = replace(LINE, encoder=je.table.encoder(frame.iloc[:, 1:]))
    drawn = [
        je.plot.regions(model, frame, y),
        je.plot.rule(model, frame, y),
        je.plot.rule(three, frame, y),
        je.plot.centers(model, frame),
        *(
            draw(line, frame, np.arange(4))
            for draw in (je.plot.fit, je.plot.predictions, je.plot.rule)
        ),
        je.plot.losses([2, 1], label=odd),
        je.plot.sweep([1, 100], [2, 1], name=odd, score=odd, label=odd),
    ]
    for ax in drawn:
        ax.figure.draw_without_rendering()  # Read as mathematics, the name would raise.
    assert [text.get_text() for text in drawn[0].get_legend().get_texts()] == list(labels)
    assert drawn[0].get_xlabel() == odd
    assert not drawn[1].figure.axes[1].patches  # No ellipse lies over a yes/no axis.
