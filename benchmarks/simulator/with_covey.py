"""One workload in covey, through its public API, with the model in JAX or in PyTorch."""

import time

import optax
from jax_models import apply, first_weights
from workloads import RATE, WORKLOADS, arguments, report

import covey as cv


def from_jax(name):
    loss = optax.softmax_cross_entropy_with_integer_labels
    return cv.models.from_jax(first_weights(name), apply, loss)


def from_pytorch(native):
    import torch_models
    from torch.nn.functional import cross_entropy

    return lambda name: cv.models.from_torch(torch_models.build(name), cross_entropy, native=native)


def main():
    args = arguments()
    workload = WORKLOADS[args.workload]
    data = workload.data()
    make = from_jax if args.model == "jax" else from_pytorch(args.model == "native" or None)
    start = time.perf_counter()
    algorithm = cv.algorithms.fedavg(
        make(workload.model), optax.sgd(RATE), batch_size=workload.batch
    )
    job = cv.Job(algorithm, cv.data.from_clients(data), rounds=args.rounds)
    ends = []
    run = cv.simulate(job, ray=args.ray, on_round=lambda record: ends.append(time.perf_counter()))
    if all(record["clients"] == workload.clients for record in run.history):
        report(start, ends)


if __name__ == "__main__":
    main()
