"""One workload in FedJAX. Its pmap backend needs an older JAX, and on a CPU is slower."""

import time

import fedjax
import jax
import optax
from jax_models import apply, first_weights
from workloads import RATE, WORKLOADS, arguments, report

# FedJAX calls these, which JAX has since removed.
jax.tree_map, jax.tree_leaves = jax.tree.map, jax.tree.leaves


def loss(params, batch, key):
    logits = apply(params, batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def main():
    args = arguments()
    workload = WORKLOADS[args.workload]
    datasets = [fedjax.ClientDataset({"x": x, "y": y}) for x, y in workload.data()]
    start = time.perf_counter()
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        jax.grad(loss),
        fedjax.optimizers.sgd(RATE),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(batch_size=workload.batch, num_epochs=1),
    )
    state, key = algorithm.init(first_weights(workload.model)), jax.random.PRNGKey(0)
    clients, ends = [(number, rows, key) for number, rows in enumerate(datasets)], []
    for _ in range(args.rounds):
        state, _ = algorithm.apply(state, clients)
        jax.block_until_ready(state.params)
        ends.append(time.perf_counter())
    report(start, ends)


if __name__ == "__main__":
    main()
