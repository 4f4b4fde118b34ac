"""Tables with a known rule and known exceptions, and the oracle that is told where they are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit

SHAPES = (
    (1000, 2),
    (1000, 10),
    (2000, 6),
    (4000, 3),
    (4000, 30),
    (8000, 16),
    (20000, 8),
    (20000, 30),
)
# A bump is revealable if the oracle expects this χ² from it, and it has this many rows above
# half its height.
LEAST_EVIDENCE, LEAST_ROWS = 70, 10
# It is an exception only if those rows are at most this share of all.
MOST_SHARE = 0.2
# Effects of one standardised input, which bend or step at `at`.
CURVES = (
    lambda z, at: (z - at) ** 2 / 2,
    lambda z, at: np.sin(1.5 * (z - at)),
    lambda z, at: np.maximum(z - at, 0),
    lambda z, at: 1.0 * (z > at),
    lambda z, at: 1.0 * (z > at),
)


class Bump(NamedTuple):
    inputs: np.ndarray
    center: np.ndarray
    width: np.ndarray
    height: float

    def __call__(self, z):
        return np.exp(-np.square((z[:, self.inputs] - self.center) / self.width).sum(axis=1) / 2)


class Curve(NamedTuple):
    """One of `CURVES`, less its least-squares `line` through the training rows."""

    input: int
    shape: Callable
    at: float
    size: float
    line: np.ndarray

    def __call__(self, z):
        own = z[:, self.input]
        return self.size * (self.shape(own, self.at) - np.polyval(self.line, own))


class Planted(NamedTuple):
    """`z` is standardised. The fit sees `x = z·units + origin` and `y·y_unit`."""

    z: np.ndarray
    y: np.ndarray
    z_test: np.ndarray
    slope: np.ndarray
    bumps: list[Bump]
    noise: float
    units: np.ndarray
    origin: np.ndarray
    y_unit: float
    curves: tuple[Curve, ...] = ()

    def x(self, z):
        return z * self.units + self.origin

    def truth(self, z):
        rule = z @ self.slope + sum(curve(z) for curve in self.curves)
        return rule + sum(bump.height * bump(z) for bump in self.bumps)


def plant(seed, shape, count, kind="gaussian"):
    """`kind` is the noise: "gaussian", "heavy" (Student, 3 degrees), "uneven" or "labels".

    "curved" has Gaussian noise, and curves or thresholds on one to three inputs.
    """
    rng, (rows, inputs) = np.random.default_rng(seed), shape
    size = rows + 5000, inputs
    if rng.random() < 0.5:
        z = rng.uniform(-(3**0.5), 3**0.5, size)
    else:
        correlation = rng.choice([0, 0.4, 0.7]) ** np.abs(np.subtract.outer(*[range(inputs)] * 2))
        z = rng.normal(size=size) @ np.linalg.cholesky(correlation).T
    z, z_test = z[:rows], z[rows:]
    slope = rng.normal(size=inputs) * (rng.random(inputs) < 0.6)
    noise = np.exp(rng.uniform(np.log(0.03), 0))
    if kind == "labels":
        slope *= min(1, 1.5 / max(np.linalg.norm(slope), 1e-9))
    units = 10 ** rng.uniform(-3, 3, inputs)
    origin, y_unit = units * rng.normal(size=inputs) * 10, 10 ** rng.uniform(-3, 3)
    table = Planted(z, None, z_test, slope, [], noise, units, origin, y_unit)
    for index in rng.permutation(inputs)[: rng.integers(1, 4)] if kind == "curved" else ():
        form, at = CURVES[rng.integers(len(CURVES))], rng.uniform(-1, 1)
        line = np.polyfit(z[:, index], form(z[:, index], at), 1)
        curve = Curve(index, form, at, rng.choice([-1, 1]) * rng.uniform(1, 2), line)
        table = table._replace(curves=(*table.curves, curve))
    for _ in range(500):
        if len(table.bumps) == count:
            break
        used = np.sort(rng.permutation(inputs)[: rng.integers(1, 4)])
        center, width = rng.uniform(-1.3, 1.3, len(used)), rng.uniform(0.12, 0.5, len(used))
        height = rng.choice([-1, 1]) * (
            rng.uniform(2, 5) if kind == "labels" else rng.uniform(1, 3)
        )
        more = table._replace(bumps=[*table.bumps, Bump(used, center, width, height)])
        table = more if revealable(more, kind) else table
    truth = table.truth(z)
    if kind == "labels":
        return table._replace(y=(rng.random(rows) < expit(truth)).astype(int), y_unit=1)
    errors = rng.standard_t(3, rows) / 3**0.5 if kind == "heavy" else rng.normal(size=rows)
    if kind == "uneven":
        spread = 1 + 9 * z[:, 0].argsort().argsort() / rows
        errors *= spread / np.sqrt(np.mean(spread**2))
    return table._replace(y=truth + noise * errors)


def revealable(table, kind):
    """Whether each bump stands out from the rule, and from every change to the other bumps."""
    truth, columns = table.truth(table.z), jacobian(table.z, table.bumps)
    root = (
        np.sqrt(expit(truth) * expit(-truth)) if kind == "labels" else 0 * truth + 1 / table.noise
    )
    for at, bump in enumerate(table.bumps):
        others = np.hstack([part for j, part in enumerate(columns) if j != at + 1]) * root[:, None]
        own = bump.height * bump(table.z) * root
        own -= others @ np.linalg.solve(others.T @ others, others.T @ own)
        rows = (bump(table.z) > 0.5).sum()
        if own @ own < LEAST_EVIDENCE or not LEAST_ROWS <= rows <= MOST_SHARE * len(own):
            return False
    return True


def jacobian(z, bumps):
    """A block for the slopes and offset, and one for each bump's height, centre and log-width."""
    blocks = [np.column_stack([z, np.ones(len(z))])]
    for bump in bumps:
        gaps, value = (z[:, bump.inputs] - bump.center) / bump.width, bump(z)[:, None]
        blocks.append(
            value * np.hstack([value**0, bump.height * gaps / bump.width, bump.height * gaps**2])
        )
    return blocks


def oracle(table):
    """Least squares started at the truth: test predictions, slopes and their standard errors."""
    inputs = len(table.slope)
    parts = [np.append(table.slope, 0)]
    parts += [np.r_[bump.height, bump.center, np.log(bump.width)] for bump in table.bumps]

    def bumps_of(flat):
        own = np.split(flat, np.cumsum([len(part) for part in parts]))[1:-1]
        return [
            Bump(bump.inputs, p[1 : 1 + len(p) // 2], np.exp(p[1 + len(p) // 2 :]), p[0])
            for bump, p in zip(table.bumps, own, strict=True)
        ]

    def predict(flat, z):
        return table._replace(slope=flat[:inputs], bumps=bumps_of(flat)).truth(z) + flat[inputs]

    best = least_squares(
        lambda flat: predict(flat, table.z) - table.y,
        np.concatenate(parts),
        lambda flat: np.hstack(jacobian(table.z, bumps_of(flat))),
        method="lm",
        ftol=1e-7,
        max_nfev=30,
    )
    variances = np.diag(np.linalg.pinv(best.jac.T @ best.jac)) * np.mean(best.fun**2)
    return predict(best.x, table.z_test), best.x[:inputs], np.sqrt(variances[:inputs])
