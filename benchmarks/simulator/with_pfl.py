"""One workload in pfl, alone or as one of several processes under torchrun."""

import os
import time

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch_models import build
from workloads import RATE, WORKLOADS, arguments, report


class Network(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self.layers(x), y)

    @torch.no_grad()
    def metrics(self, x, y):
        return {"loss": Weighted(self.loss(x, y).item() * len(y), len(y))}


class Clock(TrainingProcessCallback):
    def __init__(self):
        self.round_ends = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.round_ends.append(time.perf_counter())
        return False, Metrics()


def main():
    args = arguments()
    torch.set_num_threads(args.threads)
    workload = WORKLOADS[args.workload]
    datasets = [
        Dataset(tuple(torch.from_numpy(x).to(args.device) for x in data))
        for data in workload.data()
    ]
    start = time.perf_counter()
    network = Network(build(workload.model)).to(args.device)
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    clients = FederatedDataset(
        datasets.__getitem__,
        get_user_sampler("minimize_reuse", list(range(workload.clients))),
        # With the sizes, pfl balances uneven clients over its processes.
        user_id_to_weight=dict(enumerate(map(len, datasets))) if workload.uneven else None,
    )
    clock = Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=args.rounds,
            evaluation_frequency=args.rounds + 1,  # so only the first round evaluates
            train_cohort_size=workload.clients,
            val_cohort_size=0,
        ),
        SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=RATE, local_batch_size=workload.batch
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        report(start, clock.round_ends)


if __name__ == "__main__":
    main()
