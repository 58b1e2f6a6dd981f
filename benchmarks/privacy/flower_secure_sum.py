"""The same secure mean by Flower's own workflow and client mod, with calls for a network."""

import json
import logging
import sys
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity

clients, size, shares, threshold = map(int, sys.argv[1:])
update = np.random.default_rng(0).normal(size=size).astype("float32")
nodes, dropping = range(10, 10 + clients), range(10, 10 + clients // 10)
nothing = ndarrays_to_parameters([np.zeros(1)])
seconds, sent, found = Counter(), Counter(), {}


def new_context(node):
    return Context(1, node, {}, RecordDict(), {})


def fit(message, context):
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([update]), 600, {})
    return Message(compat.fitres_to_recorddict(result, False), reply_to=message)


class Grid:
    def __init__(self):
        self.contexts, self.stage, self.outside = {n: new_context(n) for n in nodes}, -1, 0.0

    def send_and_receive(self, messages, timeout=None):
        begun, replies = time.process_time(), []
        self.stage += 1
        for message in messages:
            if (node := message.metadata.dst_node_id) in dropping and self.stage >= 2:
                continue
            own = message_from_proto(message_to_proto(message))
            start = time.process_time()
            replies.append(secaggplus_mod(own, self.contexts[node], fit))
            seconds[self.stage] += (time.process_time() - start) * (node not in dropping)
            sent[node] += message_to_proto(replies[-1]).ByteSize()
        self.ended = time.process_time()
        self.outside += self.ended - begun
        return replies


class Strategy:
    def configure_fit(self, *_):
        return [(SimpleNamespace(node_id=node), FitIns(nothing, {})) for node in nodes]

    def aggregate_fit(self, round, results, failures):
        (found["mean"],) = parameters_to_ndarrays(results[0][1].parameters)
        return None, {}


TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
logging.getLogger("flwr").setLevel(logging.ERROR)
context, grid = LegacyContext(new_context(1), strategy=Strategy()), Grid()
context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
context.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(nothing, True)
start = time.process_time()
SecAggPlusWorkflow(shares, threshold)(grid, context)
end, survivors = time.process_time(), clients - len(dropping)
figures = {
    "a client, s": sum(seconds.values()) / survivors,
    "its masking alone, s": seconds[2] / survivors,
    "the coordinator, s": end - start - grid.outside,
    "its unmasking alone, s": end - grid.ended,
    "upload over float32": sent[nodes[-1]] / update.nbytes,
    "largest error": float(abs(found["mean"] - update).max()),
}
print(json.dumps(figures))
