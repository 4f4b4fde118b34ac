"""Runs the speed benchmarks, each in a process of its own, and writes a table and a picture."""

import argparse
import os
from pathlib import Path

import jax

from benchmarks import footprint, summary, waiting
from benchmarks.timing import in_new_process, processor, run_module

COMPARISONS = ["elm", "online", "training", "selection", "clustering", "interpolation"]
COMPARISONS += ["against_erbf"]
COMPARISONS += ["solver"]
COMPARISONS += ["sweeps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*COMPARISONS, "footprint", "waiting"])
    parser.add_argument("--out", type=Path, default=Path("out"))
    options = parser.parse_args()
    names = options.only or [*COMPARISONS, "footprint", "waiting"]
    options.out.mkdir(parents=True, exist_ok=True)
    # NumPy and SciPy each bring an OpenBLAS, and one's idle threads would spin on the other's
    # cores: that slows hpelm up to tenfold. The processes below read this as they start.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

    results = [r for name in names if name in COMPARISONS for r in in_new_process(run_module, name)]
    lines = [f"JAX {jax.__version__} on {processor()}", ""]
    if results:
        lines += [*summary.tables(results), ""]
        summary.picture(results, options.out / "speed.png")
    if "footprint" in names:
        lines += [*footprint.tables(), ""]
    if "waiting" in names:
        lines += waiting.first_waits()
    (options.out / "speed.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
