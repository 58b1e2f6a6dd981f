"""One workload as a PyTorch loop written by hand, with one module and optimizer for each worker."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch_models import Augmented, build
from workloads import RATE, WORKLOADS, arguments, report


class Worker:
    def __init__(self, module, clients, threads):
        self.module, self.clients, self.threads = copy.deepcopy(module), clients, threads
        self.optimizer = torch.optim.SGD(self.module.parameters(), RATE, foreach=True)
        self.own = [x for x in self.module.state_dict().values() if x.is_floating_point()]

    def total(self, shared):
        """The sum of its clients' new weights, each times its share of all rows."""
        torch.set_num_threads(self.threads)
        totals = list(map(torch.zeros_like, self.own))
        for share, batches in self.clients:
            torch._foreach_copy_(self.own, shared)
            for x, y in batches:
                self.optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.module(x), y).backward()
                self.optimizer.step()
            torch._foreach_add_(totals, self.own, alpha=share)
        return totals


def batches_of(rows, workload, device):
    if workload.augmented:
        return torch.utils.data.DataLoader(Augmented(*rows), workload.batch, shuffle=True)
    columns = (torch.from_numpy(x).to(device).split(workload.batch) for x in rows)
    return list(zip(*columns, strict=True))


def main():
    args = arguments()
    torch.set_num_threads(args.threads)
    workload = WORKLOADS[args.workload]
    data, rows = sorted(workload.data(), key=lambda pair: len(pair[1])), workload.sizes().sum()
    clients = [(len(pair[1]) / rows, batches_of(pair, workload, args.device)) for pair in data]
    start, ends, count = time.perf_counter(), [], args.workers
    module = build(workload.model).to(args.device)
    if args.channels_last:
        module.to(memory_format=torch.channels_last)
    workers = [Worker(module, clients[i::count], args.threads) for i in range(count)]
    shared = [x.clone() for x in workers[0].own]
    with ThreadPoolExecutor(count) as pool:
        for _ in range(args.rounds):
            totals = pool.map(Worker.total, workers, [shared] * count)
            shared = [sum(parts) for parts in zip(*totals, strict=True)]
            shared[0].sum().item()  # which waits for a GPU
            ends.append(time.perf_counter())
    report(start, ends)


if __name__ == "__main__":
    main()
