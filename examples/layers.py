"""Deep and wrapped bases beside a shallow ELM, on the kin8nm table.

Usage: python examples/layers.py [OUT_FOLDER [TABLE.csv]]
"""

import sys
from pathlib import Path

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxelm as je

KIN8NM = Path(__file__).resolve().parents[2] / "shared" / "data" / "tables" / "kin8nm.csv"
out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
table = np.loadtxt(sys.argv[2] if len(sys.argv) > 2 else KIN8NM, "f", delimiter=",", skiprows=1)
train, test = np.split(np.random.default_rng(0).permutation(table), [len(table) * 4 // 5])
x, y, keys = train[:, :-1], train[:, -1], jax.random.split(jax.random.key(0), 4)

# A multilayer ELM: an autoencoder's layer under random neurons.
first = je.basis.autoencoder(keys[0], x, 64)
multilayer = je.basis.chain(first, je.basis.random(keys[1], je.features(first, x), 512))

# A deep RVFL: each layer sees the inputs and all earlier layers, and so does the readout.
deep = je.basis.linear(x)
for key in keys[:2]:
    hidden = je.features(deep, x)
    layer = je.basis.concat(je.basis.linear(hidden), je.basis.random(key, hidden, 256))
    deep = je.basis.chain(deep, layer)

# An Equinox network, trained with its last layer, which is then solved exactly.
network = eqx.nn.MLP(x.shape[1], 64, 64, 1, jax.nn.gelu, jax.nn.gelu, key=keys[2])
wrapped = je.basis.wrap(lambda net, rows: jax.vmap(net)(rows), network)
model, _ = je.fit(je.basis.chain(je.basis.linear(x), wrapped), x, y, alpha=1.0)
model, _ = je.train(
    model, x, y, optimizer=optax.adam(3e-3), steps=3000, batch_size=256, key=keys[3]
)

bases = {
    "ELM": je.basis.random(keys[1], x, 512),
    "Multilayer ELM": multilayer,
    "Deep RVFL": deep,
    "Equinox, last layer solved": model.basis,
}
models = {name: je.fit(basis, x, y)[0] for name, basis in bases.items()} | {"Equinox": model}
errors = {
    name: float(je.metrics.rmse(je.predict(each, test[:, :-1]), test[:, -1]))
    for name, each in models.items()
}
print(errors)

figure, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
ax.bar_label(ax.barh(list(errors), errors.values()), fmt="%.3f")
ax.set(xlabel="test RMSE", xlim=(0, 1.1 * max(errors.values())))
ax.invert_yaxis()
figure.savefig(out / "layers.png", dpi=80)
