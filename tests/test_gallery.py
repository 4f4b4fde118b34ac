import runpy
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

pytestmark = pytest.mark.examples

EXAMPLES = Path(__file__).parents[1] / "examples"
# The quartiles of the test RMSE over 200 draws in NumPy float64.
QUARTILES = {
    ("5 powers", 0.0): (0.39, 0.55),
    ("8 powers", 0.0): (0.32, 0.44),
    ("4 powers", 1e-4): (1.11, 1.40),
    ("5 powers", 1e-4): (0.44, 0.60),
    ("8 powers", 1e-4): (0.32, 0.44),
    ("100 neurons", 1e-3): (0.14, 0.27),
    ("100 neurons", 1e-4): (0.12, 0.22),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script, checks that it wrote its pictures, and gives its variables."""

    def run_script(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "pictures")])
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        pictures = list(tmp_path.glob(f"pictures/{name}*.png"))
        assert pictures and all(plt.imread(picture).std() > 0.05 for picture in pictures)
        return variables

    yield run_script
    plt.close("all")
    jax.config.update("jax_enable_x64", False)  # Some scripts turn it on.


def test_the_tutorials_models_rank_as_its_page_says(run):
    found = run("tutorial")
    errors = found["errors"]
    assert errors["rule"] < errors["scale = 5"] < errors["scale = 0.3"] < errors["alpha = 1"]
    assert errors["after training"] < errors["scale = 5"] < errors["before training"]
    assert found["found"].active.sum() == 2
    assert 3 < found["scales"][np.nanargmax(found["scores"])] < 10


def test_a_moderate_penalty_beats_the_exact_solve(run, capsys):
    errors = run("gallery_1_ridge")["errors"]
    assert "sends (1, 2) to -999.000" in capsys.readouterr().out
    assert 2 * errors.min() < min(errors[0], errors[-1])


def test_the_medians_of_200_draws_lie_within_numpys_quartiles(run):
    quartiles = run("gallery_2_elm")["quartiles"]
    for experiment, (low, high) in QUARTILES.items():
        assert low < quartiles[experiment][1] < high, experiment


def test_the_full_network_does_worst_on_noisy_labels(run):
    scores = run("gallery_3_radial")["scores"]
    assert 0.7 < scores.pop("Full network") < min(scores.values())


def test_training_improves_both_models(run):
    scores = run("gallery_4_training")["scores"]
    assert scores["RMSE", "after"] < scores["RMSE", "before"] / 2
    assert scores["accuracy", "before"] < 0.95 < scores["accuracy", "after"]


def test_other_losses_find_the_curve_the_quantile_and_the_rate(run):
    errors = run("losses")["errors"]
    assert errors["Huber"] < errors["squared error"] / 5
    assert errors["pinball"] < 0.2 and errors["Poisson"] < 0.25


def test_joint_training_finds_the_rule_and_staged_keeps_the_plain_line(run):
    found = run("gallery_5_rule")
    np.testing.assert_allclose(found["rules"]["joint"], [2, -0.5], atol=0.05)
    plain_line = np.polyfit(found["x"], found["y"], 1)
    np.testing.assert_allclose(found["rules"]["staged"], plain_line, atol=0.02)
    assert found["errors"]["joint"] < 0.03


def test_equations_on_an_l_and_in_time_reach_their_closed_forms(run):
    assert max(run("equation_domains")["errors"].values()) < 1e-8


def test_fresh_residuals_choose_a_good_scale_and_readings_give_the_coefficient(run):
    found = run("equation_inverse")
    assert found["errors"][found["residuals"].argmin()] < 1e-8 < found["errors"].max()
    assert found["guesses"][-1] == pytest.approx(0.2, abs=0.005)


def test_a_trained_network_is_a_better_basis_than_random_layers(run, data_folder):
    errors = run("layers")["errors"]
    assert errors["Equinox, last layer solved"] < errors["Equinox"] < 0.7 * errors["ELM"]
    assert max(errors.values()) < 0.15  # The targets' own deviation is 0.26.


def test_banded_ridge_orders_the_groups_and_beats_one_penalty(run):
    found = run("sweep_bands")
    assert (np.diff(found["penalties"][-1]) > 0).all()
    assert found["errors"][-1] < 0.7 * found["plain"]


def test_active_learning_beats_random_readings(run):
    actively, at_random = run("active_learning")["errors"][:, -1]
    assert actively < 0.7 * at_random


def test_a_terrain_of_100000_points_is_met_to_centimetres(run):
    found = run("scattered_terrain")
    assert found["info"].ok and found["error"] < 0.02 and np.isfinite(found["gradients"]).all()


def test_thompson_sampling_nears_branins_least_value(run):
    by_sampling, at_random = run("bayesian_optimisation")["gaps"][:, -1]
    assert by_sampling < 0.1 < at_random


def test_a_resumed_run_follows_the_unbroken_one(run):
    found = run("resume_run")
    np.testing.assert_allclose(found["resumed"], found["unbroken"], rtol=1e-4)


def test_exceptions_to_californias_rule_are_places_and_lower_its_error(run, data_folder):
    found = run("california_rule")
    assert "where longitude is" in str(found["found"])
    assert found["errors"]["rule and exceptions"] < 0.9 * found["errors"]["linear"]


def test_the_closed_loop_error_chooses_a_better_forecaster_than_the_one_step_error(run):
    errors = run("forecast_chaos")["test_errors"]
    # The series' own deviation is 0.23.
    assert errors["closed loop"] < min(0.03, errors["one step"])
