"""Flower's client app. It is a module of its own so that each Ray actor keeps its cache."""

from functools import cache

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch_models import build
from workloads import RATE, WORKLOADS

app = ClientApp()


@cache
def prepared(name, threads):
    torch.set_num_threads(threads)
    workload = WORKLOADS[name]
    data = [(torch.from_numpy(x), torch.from_numpy(y)) for x, y in workload.data()]
    return build(workload.model), data, workload.batch


@app.train()
def train(message, context):
    config = message.content["config"]
    model, data, batch = prepared(config["workload"], config["threads"])
    x, y = data[int(context.node_config["partition-id"])]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for xs, ys in zip(x.split(batch), y.split(batch), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(xs), ys).backward()
        optimizer.step()
    content = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(y)}),
    }
    return Message(RecordDict(content), reply_to=message)
