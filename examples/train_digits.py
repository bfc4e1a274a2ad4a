"""Trains the digits network with jax.grad through kernels, on one process or on several.

python examples/train_digits.py
python examples/train_digits.py --processes 2
"""

import argparse
import itertools
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import modelbuilder as mb

WIDTHS, BATCH, HELD_OUT, RATE = (64, 256, 256, 10), 120, 357, 0.3


@mb.kernel
def forward(images, layers):
    for weights, bias in layers[:-1]:
        images = mb.nn.dense(images, weights, bias)
    return mb.nn.dense(images, *layers[-1], activation=None)


@mb.kernel
def cross_entropy(scores, labels):
    scores = scores - scores.max(axis=1, keepdims=True)
    right = np.where(labels[:, None] == np.arange(10), scores, 0).sum(axis=1)
    return np.mean(np.log(np.exp(scores).sum(axis=1)) - right)


def train(epochs):
    """Every process runs this. Each holds all the weights, and its own share of each batch."""
    random = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    order = random.permutation(len(images))
    images, labels = (images[order] / 16).astype(np.float32), labels[order].astype(np.int32)
    layers = [
        (random.normal(0, rows**-0.5, (rows, columns)).astype("f"), np.zeros(columns, "f"))
        for rows, columns in itertools.pairwise(WIDTHS)
    ]

    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    whole, split = PartitionSpec(), PartitionSpec("batch")

    def place(array, spec=whole):
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    @jax.shard_map(mesh=mesh, in_specs=(whole, split, split), out_specs=whole)
    def loss(layers, images, labels):
        return jax.lax.pmean(cross_entropy(forward(images, layers), labels), "batch")

    @jax.jit
    def step(layers, images, labels):
        value, gradients = jax.value_and_grad(loss)(layers, images, labels)
        return value, jax.tree.map(lambda x, gradient: x - RATE * gradient, layers, gradients)

    report = print if jax.process_index() == 0 else lambda text: None
    layers = jax.tree.map(place, layers)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in random.permutation(np.arange(HELD_OUT, len(images))).reshape(-1, BATCH):
            with jax.set_mesh(mesh):
                value, layers = step(
                    layers, place(images[batch], split), place(labels[batch], split)
                )
            losses.append(float(value))
        report(f"epoch {epoch:2}  loss {np.mean(losses):.6f}")

    # The same kernel serves NumPy arrays.
    scores = forward(images[:HELD_OUT], jax.tree.map(np.asarray, layers))
    report(f"Held-out accuracy: {np.mean(scores.argmax(axis=1) == labels[:HELD_OUT]):.1%}")


def launch(count):
    """Runs this script `count` times on this machine. On a cluster, a scheduler does that."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--rank"]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(count)]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419  (waits for every one)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--coordinator", help="HOST:PORT of rank 0, if you start the processes")
    parser.add_argument("--rank", type=int, help="this process's number, with --coordinator")
    options = parser.parse_args()
    if options.processes < 1 or BATCH % options.processes:
        parser.error(f"the number of processes must divide the batch of {BATCH}")
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    elif options.processes > 1:
        launch(options.processes)
    train(options.epochs)


if __name__ == "__main__":
    main()
