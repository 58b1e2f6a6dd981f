"""Estimating whether converting a module to JAX would shorten a run.

Conversion saves the time that PyTorch spends between operators, and costs that of compiling. The
estimate comes from counts and never from a clock, so that every machine makes the same choice. Its
constants were fitted to the models of `benchmarks/simulator` on two cores.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from covey.backends.pytorch.compat import ThreadMode, tree_leaves
from covey.backends.pytorch.modules import ModuleTensors, Objective
from covey.backends.pytorch.replica import Replica, TrialRaised, trying
from covey.models import trials

_ROWS = 2
_FEW_OPERATORS = 64
_OF_A_RECURRENCE = 14  # further operators that a recurrent layer counts as
# In seconds.
_SAVED_A_CLIENT = 1e-3
_SAVED_AN_OPERATOR = 1e-4  # of the forward pass, with its part of the backward pass and the step
_LOST_A_PRODUCT = 2.5e-11  # for each multiplication, at which PyTorch's kernels are quicker
_TO_CONVERT = 2
_TO_COMPILE_AN_OPERATOR = 0.05  # once for the run, and three times more for the proof
_FOR_A_FURTHER_SIZE = 0.1  # of that: the proof tries each size of batch, but training pads them
_PATIENCE = 10  # a longer wait for the first round must be repaid ten times over


@dataclass(frozen=True)
class Cost:
    """A forward pass's `operators`, and its multiplications for each row.

    `has_unused` says that the loss gave some parameter no gradient.
    """

    operators: int
    products: float
    has_unused: bool

    def pays(self, work: trials.Work, training: bool) -> bool:
        saved = self.operators * _SAVED_AN_OPERATOR - self.products * work.rows * _LOST_A_PRODUCT
        share = 1 if training else 1 / 3
        unpadded = 0 if training else 1  # scoring compiles each size
        passes = 4 + (work.sizes - 1) * (_FOR_A_FURTHER_SIZE + unpadded)
        compiling = _TO_CONVERT + share * self.operators * passes * _TO_COMPILE_AN_OPERATOR
        each = _SAVED_A_CLIENT + share * saved * work.steps
        if work.clients == math.inf:  # at real sites, where a converted module needs no PyTorch
            return saved > 0 and self.operators <= _FEW_OPERATORS
        return saved > 0 and each * work.clients > compiling * (1 if compiling < _PATIENCE else 10)


class _Counter(ThreadMode):
    operators = products = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        self.operators += not function.is_view
        size = sum(x.numel() for x in tree_leaves(result)[:1] if isinstance(x, torch.Tensor))
        if name == "convolution":
            size *= args[1][0].numel()
        elif name in ("mm", "addmm", "bmm", "baddbmm"):
            size *= args[-1].size(-2)
        elif name == "mkldnn_rnn_layer":
            size *= 4 * (args[1].size(1) + args[2].size(1))
            self.operators += _OF_A_RECURRENCE
        elif "attention" in name:
            size *= 2 * args[1].size(-2)
        self.products += 0 if function.is_view else size
        return result


def cost_of(objective: Objective, weights: ModuleTensors, like: Any, training: bool) -> Cost:
    replica = Replica(objective, weights)
    for source in (trials.batch, trials.made_up):
        replica.load([*weights.params.values(), *weights.buffers.values()], training)
        try:
            with warnings.catch_warnings(action="ignore"), trying(source(like, _ROWS)) as (x, y):
                with _Counter() as counter:
                    loss = replica.objective.loss_alone(x, y)
                if training and loss.requires_grad:
                    loss.backward()
        except TrialRaised:
            continue
        has_unused = training and any(parameter.grad is None for parameter in replica.params)
        return Cost(counter.operators, counter.products / _ROWS, has_unused)
    return Cost(0, math.inf, True)
