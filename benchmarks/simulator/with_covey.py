"""One workload in covey, through its public API, with the model in JAX or in PyTorch."""

import time

import optax
from jax_models import apply, first_weights
from workloads import RATE, WORKLOADS, arguments, report

import covey as cv

RUN = 200  # the rounds of the job, of which only the first few are timed


def in_jax(workload):
    loss = optax.softmax_cross_entropy_with_integer_labels
    return cv.models.from_jax(first_weights(workload.model), apply, loss), optax.sgd(RATE)


def in_pytorch(native):
    import torch
    import torch_models

    torch.optim.SGD([torch.zeros(1)])  # whose imports no framework's clock counts

    def make(workload):
        module = torch_models.build(workload.model)
        model = cv.models.from_torch(module, torch.nn.functional.cross_entropy, native=native)
        return model, torch.optim.SGD(module.parameters(), RATE)

    return make


def main():
    args = arguments()
    workload = WORKLOADS[args.workload]
    data = workload.data()
    if workload.augmented:
        from torch_models import Augmented

        data = [Augmented(*rows) for rows in data]
    make = in_jax if args.model == "jax" else in_pytorch(args.model == "native" or None)
    start = time.perf_counter()
    algorithm = cv.algorithms.fedavg(*make(workload), batch_size=workload.batch)
    job = cv.Job(algorithm, cv.data.from_clients(data), rounds=RUN)
    ends = []

    def on_round(record):
        ends.append(time.perf_counter())
        return len(ends) == args.rounds

    run = cv.simulate(job, ray=args.ray, on_round=on_round)
    if all(record["clients"] == workload.clients for record in run.history):
        report(start, ends)


if __name__ == "__main__":
    main()
