"""Plain float64 NumPy answers to compare with."""

import numpy as np


def ridge(a, b, alpha, weights=None, penalty_weights=None, intercept=False):
    """`(coef, intercept)` from the SVD of the matrix with the penalty's rows below it."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    weights = np.ones(len(a)) if weights is None else np.asarray(weights, float)
    a_mean, b_mean = (intercept * np.average(v, axis=0, weights=weights) for v in (a, b))
    roots = np.sqrt(weights)
    diagonal = np.ones(a.shape[1]) if penalty_weights is None else np.asarray(penalty_weights)
    left = np.vstack([roots[:, None] * (a - a_mean), np.diag(np.sqrt(float(alpha) * diagonal))])
    right = np.concatenate([(roots * (b - b_mean).T).T, np.zeros((a.shape[1], *b.shape[1:]))])
    coef = np.linalg.lstsq(left, right, rcond=1e-13)[0]
    return coef, b_mean - a_mean @ coef


def distance(found, wanted):
    """The relative Euclidean distance."""
    found, wanted = np.asarray(found, float), np.asarray(wanted, float)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def conditioned(rng, rows, columns, condition, rank=None):
    """A random matrix whose `rank` singular values fall from 1 to `1 / condition`."""
    rank = min(rows, columns, rank or columns)
    left, right = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in (rows, columns))
    return left * np.geomspace(1, 1 / condition, rank) @ right.T


def evidence(a, b, alpha, weights=None, penalty_weights=None, intercept=True, noise=None):
    """The log marginal likelihood of the centred `√weights · b`, with weights as precisions."""
    a, b = np.asarray(a, float), np.asarray(b, float).reshape(len(b), -1)
    weights = np.ones(len(a)) if weights is None else np.asarray(weights, float)
    diagonal = float(alpha) * (np.ones(a.shape[1]) if penalty_weights is None else penalty_weights)
    coef, level = ridge(a, b, alpha, weights, penalty_weights, intercept)
    least = weights @ (a @ coef + level - b) ** 2 + diagonal @ coef**2
    a = a - intercept * np.average(a, axis=0, weights=weights)
    log_det = np.linalg.slogdet(a.T * weights @ a + np.diag(diagonal))[1]
    log_det -= np.log(diagonal[diagonal > 0]).sum()
    spare = np.count_nonzero(weights) - intercept - np.sum(diagonal == 0)
    variance = least / spare if noise is None else np.square(noise)
    return -0.5 * np.sum(spare * np.log(2 * np.pi * variance) + least / variance + log_det)


def slopes(function, at, step=1e-5):
    """The gradient by central differences."""
    steps = step * np.eye(len(at))
    return np.array([function(at + each) - function(at - each) for each in steps]) / (2 * step)
