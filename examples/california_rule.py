"""House values in California as a rule and its exceptions, in words and in a picture.

Usage: python examples/california_rule.py [OUT [CSV]], with the table of Pace and Barry (1997).
"""

import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxelm as je

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "tables"

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
table = pd.read_csv(sys.argv[2] if len(sys.argv) > 2 else DATA / "california_housing.csv")
held_out = np.random.default_rng(0).random(len(table)) < 0.2
value = table.pop("target") / 1000
table = table[["longitude", "latitude", "housingMedianAge", "medianIncome"]]
table.columns = ["longitude", "latitude", "age", "income"]
frame, y = table[~held_out], value[~held_out]

# Neighbouring districts are alike, so those in a square of about 5 km count as one group.
squares = frame.groupby([frame.longitude // 0.05, frame.latitude // 0.05]).ngroup()
model, info = je.fit_rule(jax.random.key(0), frame, y, groups=squares)
found = je.exceptions(model, frame, info=info)
print(found)

line, _ = je.fit(je.basis.linear(frame), frame, y)
errors = {
    name: je.metrics.rmse(je.predict(each, table[held_out]), value[held_out])
    for name, each in [("linear", line), ("rule and exceptions", model)]
}
for name, error in errors.items():
    print(f"{name}: test RMSE {error:.1f}")
print("The linear model's slopes:", je.rule(line)[0])
je.plot.rule(model, frame, y, info=info).figure.savefig(out / "california_rule.png", dpi=70)
