"""One workload as a PyTorch loop written by hand, with one module and one optimizer for all."""

import time

import torch
from torch_models import build
from workloads import RATE, WORKLOADS, arguments, report


def main():
    args = arguments()
    torch.set_num_threads(args.threads)
    workload = WORKLOADS[args.workload]
    clients = [[torch.from_numpy(x).to(args.device) for x in data] for data in workload.data()]
    rows, start, ends = sum(len(y) for _, y in clients), time.perf_counter(), []
    module = build(workload.model).to(args.device)
    optimizer = torch.optim.SGD(module.parameters(), RATE)
    own = [x for x in module.state_dict().values() if x.is_floating_point()]
    shared = [x.clone() for x in own]
    for _ in range(args.rounds):
        totals = list(map(torch.zeros_like, own))
        for x, y in clients:
            for mine, given in zip(own, shared, strict=True):
                mine.copy_(given)
            for xs, ys in zip(x.split(workload.batch), y.split(workload.batch), strict=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(module(xs), ys).backward()
                optimizer.step()
            for total, mine in zip(totals, own, strict=True):
                total.add_(mine, alpha=len(y) / rows)
        shared = totals
        shared[0].sum().item()  # which waits for a GPU
        ends.append(time.perf_counter())
    report(start, ends)


if __name__ == "__main__":
    main()
