"""The main jobs under each kernel variant that runs here: python bench/variants.py

The harness asks each peer to keep to the same instructions. A library may not obey: MKL heeds that
only on Intel's CPUs. So the first rows give the rate of each one's float32 product.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import harness  # first: it prepares the environment

# isort: split
from harness import best_time, compared, race

from tensorae import _core


def cells() -> Iterator[tuple[str, str]]:
    import jax
    import network_peers
    import patch_peers
    import som
    import torch
    from autoencoder import peers_gain_from_bfloat16
    from call_inputs import IMAGES, MEDIUM
    from network_calls import without_compiling

    import tensorae as ta

    A = MEDIUM.reshape(-1)[: 1024**2].reshape(1024, -1)
    B, C = torch.from_numpy(A), jax.numpy.asarray(A)
    products = {
        "NumPy": lambda: A @ A,
        "PyTorch": lambda: B @ B,
        "JAX": lambda: (C @ C).block_until_ready(),
    }
    for name, product in products.items():
        yield f"{name}'s product", f"{2 * 1024**3 / best_time(product, 0.5)[0] / 1e9:.0f} GFLOP/s"

    def raced(X, ours, peers):
        calls = {name: partial(call, X) for name, call in {"ours": ours, **peers}.items()}
        took, _, ratio = compared(race(calls)[0])
        return f"{took}, {ratio}"

    model = ta.TensorAutoencoder([1200], n_epochs=2, batch_size=128, random_state=0).fit(IMAGES)
    bfloat16 = peers_gain_from_bfloat16()
    trainers = without_compiling(network_peers.trainers(network_peers.Recipe.of(model), bfloat16))
    yield (
        "`TensorAutoencoder.fit`",
        raced(IMAGES, model.fit, {k: p.fit for k, p in trainers.items()}),
    )
    encoders = without_compiling(network_peers.encoders(model, bfloat16))
    yield "`TensorAutoencoder.transform`", raced(IMAGES, model.transform, encoders)
    patches = ta.PatchAutoencoder(random_state=0).fit(IMAGES)
    encoders = without_compiling(patch_peers.encoders(patches, False))
    yield "`PatchAutoencoder.transform`", raced(IMAGES, patches.transform, encoders)
    table = MEDIUM[:, :34].repeat(4, axis=0)
    yield "`SelfOrganizingMap.fit`", raced(table, som.ours(30).fit, {"fastersom": som.peer(30).fit})


def under(variant: str) -> dict[str, str]:
    """In a process of its own, since the libraries choose their code on import."""
    environment = {**os.environ, "TENSORAE_KERNELS": variant}
    said = subprocess.check_output([sys.executable, __file__, "--here"], env=environment)
    return json.loads(said.splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        print(json.dumps(dict(cells())))
    else:
        columns = {name: under(name) for name in _core.available_variants() if name != "wide"}
        jobs = next(iter(columns.values()))
        rows = ([job, *(column[job] for column in columns.values())] for job in jobs)
        harness.print_table("variants", ["Job", *columns], rows)
