import jax
import numpy as np
import pytest
from sklearn import metrics as reference

from jaxelm import metrics


def test_scores_match_scikit_learn(rng, dtype):
    a, b = rng.normal(size=(2, 50, 2)).astype(dtype)
    p, y = rng.dirichlet(np.ones(3), 50).astype(dtype), rng.integers(3, size=50)
    p[0], y[0] = [1, 0, 0], 1
    scores = metrics.rmse(a, b), metrics.accuracy(p.argmax(1), y), metrics.log_loss(p, y)
    expected = (
        reference.mean_squared_error(a, b) ** 0.5,
        reference.accuracy_score(y, p.argmax(1)),
        reference.log_loss(y, p),
    )
    np.testing.assert_allclose(scores, expected, rtol=20 * np.finfo(dtype).eps)
    assert {score.dtype for score in scores} == {np.dtype(dtype)}


def test_calibration_error_by_hand():
    p = [[0.95, 0.05], [0, 1], [0.35, 0.65], [0.65, 0.35]]
    expected = (abs(0.5 - 0.975) + abs(1 - 0.65)) / 2
    assert metrics.calibration_error(p, [1, 1, 1, 0], bins=10) == pytest.approx(expected)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_rmse_in_extreme_units(unit):
    assert float(metrics.rmse([unit, -unit], [0, 0])) / unit == pytest.approx(1)


def test_bad_members_of_a_sweep_score_nan():
    p = np.array([[0.2, 0.8], [0.6, 0.4]])
    labels = np.array([[1, 0], [1, 2], [-1, 0]])
    for score in metrics.log_loss, metrics.calibration_error:
        swept = jax.vmap(score, (None, 0))(p, labels)
        np.testing.assert_allclose(swept, [score(p, labels[0]), np.nan, np.nan])
        assert np.isnan(score(p * np.nan, labels[0]))
    swept = jax.vmap(metrics.accuracy, (0, None))(labels, labels[0])
    np.testing.assert_array_equal(swept, [1, 0.5, np.nan])
    assert np.isnan(metrics.rmse([np.nan, 1], [0, 1]))


@pytest.mark.parametrize(
    ("score", "predicted", "y", "message"),
    [
        (metrics.rmse, [[1], [2]], [1, 2], r"\(2, 1\) and y has \(2,\)"),
        (metrics.accuracy, [1, 2], [[1], [2]], r"\(2,\) and y has \(2, 1\)"),
        (metrics.rmse, [], [], "at least one row"),
        (metrics.rmse, [1, 2], [1, np.nan], "y has nan in row 1"),
        (metrics.accuracy, [0.2, 0.9], [0, 1], "predict_label"),
        (metrics.log_loss, [0.2, 0.9], [0, 1], "rows, classes"),
        (metrics.log_loss, [[2.0, -1.0]], [0], "predict_proba"),
        (metrics.log_loss, [[0.5, 0.5]], [[0]], "one label per row"),
        (metrics.calibration_error, [[0.5, 0.5]], [2], "y has 2 in row 0"),
    ],
)
def test_misuse_is_refused(score, predicted, y, message):
    with pytest.raises(ValueError, match=message):
        score(predicted, y)


def test_labels_of_text_are_compared_by_name():
    assert metrics.accuracy(np.array(["b", "c", "c", "z"]), ["b", "a", "c", "c"]) == 0.5
    with pytest.raises(TypeError, match="only one"):
        metrics.accuracy([0, 1], ["a", "b"])
