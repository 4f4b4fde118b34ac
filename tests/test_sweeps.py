import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.examples


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs a script, checks that it drew its picture, and gives its variables."""

    def run(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        variables = runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        return variables

    return run


def test_the_grid_finds_a_good_fit_by_vmap_and_by_map(example):
    grid = example("sweep_grid")
    np.testing.assert_allclose(grid["in_turn"], grid["errors"], atol=2e-3)
    assert np.nanmin(grid["median"]) < 0.1


def test_a_middling_learning_rate_is_best(example):
    assert 0 < np.nanargmin(example("sweep_learning_rate")["sound"]) < 5


def test_the_ensemble_beats_its_members(example):
    ensemble = example("sweep_ensemble")
    assert ensemble["together"][-1] < 0.7 * np.median(ensemble["alone"])


def test_tuning_by_gradient_widens_the_idle_inputs(example):
    tuning = example("sweep_gradient")
    assert tuning["ok"].all()
    assert tuning["test"][-1] < 0.1  # The noise.
    assert tuning["widths"][-1, 2:].min() > 5 * tuning["widths"][-1, 0]
