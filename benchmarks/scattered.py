"""Local interpolation beside SciPy and ferreus_rbf: the fit and as many queries, in float64.

A case is `points:inputs:layout`, as in `python -m benchmarks.scattered 200000:2:uniform`. Each side
runs once in a process of its own, and jaxelm after one call that compiles.
"""

import argparse
import time

import numpy as np

from benchmarks.streaming import peak_bytes
from benchmarks.timing import in_new_process

SIZES = ["200000:2", "1000000:2", "200000:3"]
CASES = [f"{size}:{layout}" for size in SIZES for layout in ("uniform", "clustered")]
CLUSTERS = 20


def waves(x):
    return np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1:].mean(axis=1))


def draw(points, inputs, layout):
    """Sites and queries: in the unit cube, or in Gaussian clusters 0.005 to 0.1 wide."""
    rng = np.random.default_rng(0)
    if layout == "uniform":
        return rng.uniform(size=(2, points, inputs))
    centers = rng.uniform(size=(CLUSTERS, inputs))
    widths = np.geomspace(0.005, 0.1, CLUSTERS)[:, None]
    which = rng.integers(CLUSTERS, size=(2, points))
    return centers[which] + widths[which] * rng.normal(size=(2, points, inputs))


def by_jaxelm(x, y, queries):
    import jax

    import jaxelm as je

    with jax.enable_x64():
        model, info = je.interpolate(x, y)
        assert info.ok
        return np.asarray(je.predict(model, queries))


def by_scipy(x, y, queries):
    from scipy.interpolate import RBFInterpolator

    return RBFInterpolator(x, y, neighbors=50)(queries)


def by_ferreus(x, y, queries):
    from ferreus_rbf import RBFInterpolator
    from ferreus_rbf.interpolant_config import InterpolantSettings, RBFKernelType

    settings = InterpolantSettings(RBFKernelType.ThinPlateSpline)
    return RBFInterpolator(x, y[:, None], settings).evaluate(queries).ravel()


SIDES = {"jaxelm": by_jaxelm, "scipy": by_scipy, "ferreus": by_ferreus}


def measure(side, case):
    """The RMSE, the seconds on the clock and on the CPU, and the process's peak GiB."""
    points, inputs, layout = case.split(":")
    x, queries = draw(int(points), int(inputs), layout)
    y = waves(x)
    if side == "jaxelm":
        by_jaxelm(x, y, queries)
    clock, cpu = time.perf_counter(), time.process_time()
    found = SIDES[side](x, y, queries)
    clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
    return np.sqrt(np.mean((found - waves(queries)) ** 2)), clock, cpu, peak_bytes() / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["100000:2:uniform", *CASES])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    print("| case | side | RMSE | seconds | CPU seconds | peak GiB |\n" + "| --- " * 6 + "|")
    for case in options.cases:
        for side in options.sides:
            error, clock, cpu, peak = in_new_process(measure, side, case)
            figures = f"{error:.2e} | {clock:.1f} | {cpu:.1f} | {peak:.2f}"
            print(f"| {case} | {side} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
