"""Two processes fit and train one model, each holding half of the rows.

Run it with no arguments: it starts both on this machine, listening on the loopback address only.
On a cluster, run `work` on each host, with `jax.distributed.initialize()` for your scheduler.
"""

import ipaddress
import socket
import subprocess
import sys

import jax
import numpy as np
import optax

import jaxelm as je

PROCESSES, ROWS_EACH = 2, 5000


def read_rows(process):
    """Stands for reading one's own part of a data set."""
    x = np.random.default_rng(process).normal(process, 1, (ROWS_EACH, 3)).astype(np.float32)
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 4


def learn(x, y):
    """The same calls, wherever the rows are."""
    basis = je.basis.random(jax.random.key(0), x, 32)
    model, info = je.fit(basis, x, y, alpha=0.1)
    model, training = je.train(model, x, y, optimizer=optax.sgd(1e-3), steps=5)
    assert info.ok and training.ok
    return jax.device_get(model)


def work():
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    by_rows = jax.NamedSharding(mesh, jax.P("rows"))
    model = learn(*jax.make_array_from_process_local_data(by_rows, read_rows(jax.process_index())))

    if jax.process_index() == 0:
        x, y = map(np.concatenate, zip(*map(read_rows, range(PROCESSES)), strict=True))
        gap = np.abs(je.predict(model, x) - je.predict(learn(x, y), x)).max() / y.std()
        print(f"{jax.process_count()} processes differ from one device by {gap:.1e}")
        assert gap < 1e-3


def join(process, address):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        PROCESSES,
        process,
        coordinator_bind_address=address,  # JAX's default is every interface.
        cluster_detection_method="deactivate",
    )
    work()
    jax.distributed.shutdown()


def stays_on_loopback():
    """JAX's CPU collectives listen at the host name's address, and have no setting for it."""
    found = socket.getaddrinfo(socket.gethostname(), None)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def launch():
    if not (stays_on_loopback() or "--trust-network" in sys.argv):
        sys.exit("This host's name is no loopback address. To listen there, add --trust-network.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, str(process), address])
        for process in range(PROCESSES)
    ]
    try:
        sys.exit(any(worker.wait() for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    join(int(sys.argv[1]), sys.argv[2]) if len(sys.argv) == 3 else launch()
