"""The same work as a Flower app, for a SuperLink and its SuperNodes."""

import time

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sizes import shapes

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    moved = ArrayRecord([array + 1 for array in message.content["arrays"].to_numpy_ndarrays()])
    content = RecordDict({"arrays": moved, "metrics": MetricRecord({"num-examples": 10})})
    return Message(content, reply_to=message)


@server.main()
def serve(grid, context):
    config, ends = context.run_config, []
    result = FedAvg(fraction_evaluate=0.0, min_train_nodes=4, min_available_nodes=4).start(
        grid,
        ArrayRecord([np.zeros(shape, "float32") for shape in shapes(config["floats"])]),
        num_rounds=config["rounds"],
        evaluate_fn=lambda number, arrays: ends.append(time.perf_counter()),
    )
    assert all((array == config["rounds"]).all() for array in result.arrays.to_numpy_ndarrays())
    print("RESULT", np.median(np.diff(ends[1:])), flush=True)  # it evaluates before round 1 too
