"""A training run that is saved halfway, and goes on as if it had never stopped."""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxelm as je

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(parents=True, exist_ok=True)
x, y, _, _ = je.datasets.noisy_curve(jax.random.key(0), 200)
start, _ = je.fit(je.basis.radial(jax.random.key(1), x, 6), x, y, alpha=0.1)
options = {"optimizer": optax.adam, "learning_rate": 0.01, "steps": 50}

model, first = je.train(start, x, y, **options)
file = out / "run.safetensors"
je.save(file, {"model": model, "opt_state": first.opt_state}, metadata={"losses": first.losses})

run, earlier = je.load(file), je.load_metadata(file)["losses"]
_, second = je.train(run["model"], x, y, opt_state=run["opt_state"], **options)
resumed = np.r_[earlier, second.losses]
unbroken = je.train(start, x, y, **options | {"steps": 100})[1].losses

figure, ax = plt.subplots(figsize=(6, 3.2), layout="constrained")
ax.semilogy(unbroken, linewidth=5, color="0.8", label="unbroken")
ax.semilogy(resumed, label="saved at step 50, and resumed")
ax.set(xlabel="step", ylabel="loss")
ax.legend()
figure.savefig(out / "resume_run.png", dpi=70)
