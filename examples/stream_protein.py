"""Streams the protein table from disk, stops halfway, and resumes in a new process.

Usage: python examples/stream_protein.py [OUT_FOLDER [TABLE.csv]]
"""

import multiprocessing
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxelm as je

PROTEIN = Path(__file__).resolve().parents[2] / "shared" / "data" / "tables" / "protein.csv"
CHUNK_ROWS, HALFWAY, UNITS, ALPHA = 4096, 6 * 4096, 256, 1e-2


def chunks(table, start=0, rows=None):
    for frame in pd.read_csv(table, skiprows=range(1, start + 1), nrows=rows, chunksize=CHUNK_ROWS):
        yield frame.drop(columns="target"), frame["target"]


def first_half(table, checkpoint):
    x, y = next(chunks(table))
    basis = je.basis.random(jax.random.key(0), x, UNITS)  # One chunk is sample enough.
    state = je.stream.init(basis, x, y)
    for x, y in chunks(table, rows=HALFWAY):
        state = je.stream.update(state, x, y)
    je.save(checkpoint, state)
    print(f"saved after {state.weight:,.0f} rows")


def second_half(table, checkpoint):
    state = je.load(checkpoint)
    for x, y in chunks(table, start=HALFWAY):
        state = je.stream.update(state, x, y)
    model, info = je.stream.solve(state, alpha=ALPHA)
    print(f"resumed, and solved after {state.weight:,.0f} rows")

    # This table does fit in memory, so the batch fit can check the stream.
    x = pd.read_csv(table)
    y = x.pop("target")
    batch, _ = je.fit(model.basis, x, y, alpha=ALPHA)
    streamed, expected = je.predict(model, x), je.predict(batch, x)
    gap = np.linalg.norm(streamed - expected) / np.linalg.norm(expected - expected.mean())
    print(f"RMSE {je.metrics.rmse(streamed, y):.3f}; differs from the batch fit by {gap:.1e}")
    assert info.ok and gap < 1e-3


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
    table = Path(sys.argv[2]) if len(sys.argv) > 2 else PROTEIN
    if not table.is_file():
        sys.exit(f"No table at {table}. Name a CSV file of numbers with a `target` column.")
    out.mkdir(parents=True, exist_ok=True)
    checkpoint = out / "protein_stream.safetensors"
    earlier = multiprocessing.get_context("spawn").Process(
        target=first_half, args=(table, checkpoint)
    )
    earlier.start()
    earlier.join()
    if earlier.exitcode:
        sys.exit(earlier.exitcode)
    second_half(table, checkpoint)
