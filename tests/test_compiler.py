"""The effect of each pass, and the faults of TensorFlow Federated's that ours must not have."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import clients_of, linear_model

import covey as cv
from covey.compiler import compile_program
from covey.compiler.fold import Fold
from covey.compiler.lowering import RUNTIME, lower
from covey.compiler.splitting import split
from covey.ir import intrinsics as op
from covey.ir.interpreter import interpret
from covey.ir.precision import full_precision
from covey.ir.randomness import root_seed
from covey.ir.schedule import Phase, schedule
from covey.types import SERVER

FLOATS, SCALAR = "{float32}@CLIENTS", "float32@SERVER"


def plan_of(function):
    return compile_program(function.program)


def names(equations):
    return [equation.intrinsic.name for equation in equations]


def types(vars):
    return [str(var.type.member) for var in vars]


def test_calls_are_inlined_even_with_no_parameter_or_unnamed_fields():
    seven = cv.federated()(lambda: cv.value(7.0, cv.SERVER))
    second = cv.federated("<a=float32,b=float32>@SERVER")(lambda pair: pair.b)
    outer = cv.federated(SCALAR)(lambda s: second((s, seven())))
    assert (names(outer.program.equations), outer(1)) == (["map"], 7)


def test_structs_and_selections_cost_no_equation():
    @cv.federated(FLOATS, "{<a=int32,b=<float32,bool>>}@CLIENTS")
    def shuffled(x, v):
        return cv.zip({"first": x, "rest": v}).rest.b[1]

    assert shuffled.program.equations == ()
    assert shuffled([1.0], [(2, (3.0, True))]) == [True]


def test_identity_maps_are_removed_however_they_are_written():
    @cv.federated("{<float32,int32>}@CLIENTS", "float32@CLIENTS")
    def same(v, shared):
        return cv.map(lambda p, s: ((p[0], p[1]), s), cv.map(lambda p: p, v), shared)

    assert plan_of(same).program.equations == ()
    assert str(plan_of(same).program.result) == "{<<float32,int32>,float32>}@CLIENTS"
    assert same([(1, 2), (3, 4)], 5) == [((1, 2), 5), ((3, 4), 5)]


def test_an_unused_value_is_neither_computed_nor_sent():
    @cv.python("float32", returns="float32")
    def explode(x):
        raise AssertionError

    @cv.federated(FLOATS, "<small=float32,large=float32[1000]>@SERVER")
    def partly(x, s):
        cv.sum(cv.map(explode, x))
        both = cv.map(lambda x, s: (x * s["small"], jnp.exp(s["large"])), x, cv.broadcast(s))
        return cv.sum(both)[0]

    (exchange,) = plan_of(partly).exchanges
    assert (types(exchange.down), types(exchange.up)) == (["float32"], ["float32"])
    assert "exp" not in str(exchange.task.equations[0].bodies[0].jaxpr)
    assert partly([1, 2], (3, np.zeros(1000))) == 9


def test_unused_state_leaves_a_loop():
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1))
    job = cv.Job(algorithm, clients_of(3), rounds=1)
    assert "key" in names(job.program.equations)  # which only a model with dropout would read
    assert "key" not in names(job.plan.program.equations)


def test_a_value_is_sent_once_however_often_it_is_broadcast_or_aggregated():
    @cv.federated(FLOATS, SCALAR)
    def twice(x, s):
        y = x * cv.broadcast(s) + cv.broadcast((s, s))[1]
        return cv.sum(y), cv.sum(y), cv.max(y)

    (exchange,) = plan_of(twice).exchanges
    assert (len(exchange.down), len(exchange.up), len(exchange.aggregations)) == (1, 1, 2)
    assert twice([1, 2], 10) == (50, 50, 30)


def test_maps_in_a_chain_or_side_by_side_are_one_task_and_each_runs_once():
    calls = []

    @cv.python("float32", returns="float32")
    def counted(x):
        calls.append(x)
        return x + 1

    @cv.federated(FLOATS)
    def chained(x):
        a = cv.map(counted, x)
        return cv.sum(cv.map(lambda arg: arg * 2, a)), cv.sum(cv.map(lambda arg: arg * 3, a))

    assert len(plan_of(chained).exchanges) == 1
    assert (chained([1, 2]), sorted(calls)) == ((10, 15), [1, 2])


def test_independent_messages_merge_wherever_they_stand():
    @cv.federated(FLOATS, SCALAR, SCALAR)
    def interleaved(x, s, t):
        mean = cv.mean(x + cv.broadcast(s))
        spread = cv.max(x - cv.broadcast(mean))
        return spread, cv.sum(x * cv.broadcast(t + 1))

    first, second = plan_of(interleaved).exchanges
    assert [len(first.down), len(first.up), len(second.down), len(second.up)] == [2, 2, 1, 1]
    assert interleaved([1, 3], 1, 1) == (0, 8)


def test_merged_aggregates_keep_their_own_totals_in_any_tree():
    @cv.federated(FLOATS, FLOATS)
    def sums(a, b):
        return cv.aggregate(a, 0.0, jnp.add, jnp.add), cv.aggregate(b, 0.0, jnp.add, jnp.add)

    assert sums([1, 2], [10, 20]) == (3, 30)
    fold = Fold(*plan_of(sums).exchanges)
    with full_precision():
        a, b, c = (fold.accumulate(fold.zero(), np.float32([i, 10 * i])) for i in (1, 2, 4))
        assert fold.report(fold.merge(fold.merge(a, b), c)) == [7, 70]
        assert fold.report(fold.merge(c, fold.merge(fold.merge(b, fold.zero()), a))) == [7, 70]


def test_empty_and_single_field_structs():
    @cv.federated(FLOATS)
    def odd(x):
        nothing = cv.broadcast(cv.sum(cv.map(lambda v: (), x)))
        return cv.mean((nothing, x)), cv.sum((x,))

    assert odd([1, 3]) == (((), 2), (4,))


def test_a_stage_takes_exactly_its_free_variables():
    @cv.federated(FLOATS, "{int32}@CLIENTS", "bool@SERVER", "int8@SERVER")
    def program(x, n, flag, small):
        return cv.sum(-x), ~flag, n, small

    plan = plan_of(program)
    assert (types(plan.opening.inputs), types(plan.exchanges[0].task.inputs)) == (
        ["bool"],
        ["float32"],
    )


def test_a_stage_that_mixes_placements_is_refused():
    program = cv.federated(FLOATS)(lambda x: -x).program
    with pytest.raises(cv.CoveyError, match=f"cannot run in a stage at {SERVER}"):
        split(program, dict.fromkeys(schedule(program), (0, Phase.SERVER)))


def test_clients_keep_only_what_they_cannot_make_later():
    @cv.federated("{float32*}@CLIENTS", SCALAR)
    def two_passes(rows, s):
        batches, start = cv.batches(rows, 2, shuffle=True), cv.broadcast(s) * 2

        def order(initial):
            return cv.reduce(lambda n, batch: n * 100 + batch[0] * 10 + batch[-1], initial, batches)

        first = cv.sum(order(0.0))
        return first, cv.sum(order(0 * start * cv.broadcast(first)))

    first, second = plan_of(two_passes).exchanges
    assert (first.down, first.remembered, len(second.down)) == ((), (), 2)
    one, other = two_passes([[1, 2, 3, 4], [5, 6, 7]], 1)
    assert one == other  # both exchanges saw one shuffle


def test_noise_is_not_shared_though_its_other_inputs_are():
    @cv.python("float32", returns="float64")
    def own_noise(x):
        return int.from_bytes(os.urandom(6))

    @cv.federated(SCALAR)
    def noisy(s):
        shared = cv.broadcast(s)
        keyed = cv.map(lambda x, key: x + jax.random.normal(key), shared, cv.key(cv.CLIENTS))
        return keyed, cv.map(own_noise, shared), cv.map(own_noise, shared)

    assert len(set(jax.tree.leaves(noisy.using(clients=4)(0)))) == 12


def test_a_server_draw_that_is_sent_and_used_later_is_drawn_once():
    @cv.python(returns="int64")
    def draw():
        return int.from_bytes(os.urandom(6))

    @cv.federated()
    def echo():
        secret = cv.eval(draw, cv.SERVER)
        return cv.max(cv.broadcast(secret)) - secret

    assert echo.using(clients=2)() == 0


def test_long_chains_and_deep_calls_meet_no_recursion_limit():
    nested = step = cv.federated("{int32}@CLIENTS")(lambda x: x + 1)
    for _ in range(1100):
        nested = cv.federated("{int32}@CLIENTS")(nested.__call__)

    @cv.federated("{int32}@CLIENTS")
    def long(x):
        for _ in range(10_000):
            x = step(x)
        return cv.sum(nested(x))

    assert len(plan_of(long).exchanges[0].task.equations) == 10_001
    assert len(str(long).splitlines()) == 10_004
    assert long.using(eager=True)([5]) == 10_006


statistics = cv.federated(FLOATS)(lambda x: (cv.mean(x), cv.sum(x), cv.min(x), cv.max(x)))


def test_reductions_are_lowered_to_aggregate_unless_a_back_end_has_them():
    def aggregations(program):
        return names(e for e in program.equations if e.intrinsic.route is op.Route.UP)

    assert aggregations(lower(statistics.program)) == ["aggregate"] * 4
    with_sums = lower(statistics.program, RUNTIME | {op.SUM})
    assert aggregations(with_sums) == ["aggregate", "sum", "aggregate", "aggregate"]


def test_a_replacement_is_lowered_in_turn_and_must_have_the_right_type():
    program = cv.federated(FLOATS)(cv.mean).program

    def by_sums(values):
        return cv.sum(values) / cv.sum(cv.value(1.0, cv.CLIENTS))

    def by_aggregate(values):
        return cv.aggregate(
            values, (0.0,), lambda a, b: (a[0] + b[0],), lambda a, b: (a[0] + b[0],)
        )

    lowered = lower(program, replacements={op.SUM: by_aggregate, op.MEAN: by_sums})
    assert set(names(lowered.equations)) == {"map", "aggregate"}
    assert interpret(lowered, [np.float32([1, 5])], [0, 1], root_seed(0)).outputs == [3]
    with pytest.raises(cv.CoveyError, match=r"replacement for cv\.mean has the wrong type"):
        lower(program, replacements={op.MEAN: lambda values: values})


def test_every_unsupported_line_is_reported():
    with pytest.raises(cv.CoveyError) as caught:
        lower(statistics.program, {op.SUM, op.MEAN}, {})
    assert re.findall(r"test_compiler.py:\d+: cv.(\w+)", str(caught.value)) == ["min", "max"]


def test_no_pass_turns_a_secure_sum_into_a_plain_one():
    secure = cv.federated("{int32}@CLIENTS")(lambda n: (cv.secure_sum(n, bound=9), cv.sum(n)))
    assert names(plan_of(secure).exchanges[0].aggregations) == ["secure_sum", "aggregate"]
    with pytest.raises(cv.CoveyError, match="drop its guarantee"):
        lower(secure.program, replacements={op.SECURE_SUM: cv.sum})
    with pytest.raises(cv.CoveyError, match=r"cannot run(.|\n)*cv.secure_sum"):
        lower(secure.program, RUNTIME - {op.SECURE_SUM})


@pytest.mark.parametrize("fused", [True, False])
def test_predicted_bytes_equal_measured_ones(fused):
    shift = (lambda x: x) if fused else cv.python("float16[3]", returns="float16[3]")(np.copy)

    def one_round(state, rows):
        rows = cv.select(state.table, cv.value(np.int32([0, 2]), cv.CLIENTS))
        mean = cv.mean(cv.map(shift, rows[0]), cv.broadcast(state.weight))
        return state, {"top": cv.max(rows - cv.broadcast(mean)), "n": cv.sum(rows[1][0] + 1)}

    state = {"table": np.ones((50, 3), "float16"), "weight": np.int64(2), "idle": np.ones(99)}
    job = cv.Job(cv.Algorithm(one_round, state), clients_of(1, 2, 3), rounds=1)
    (record,) = cv.simulate(job).history
    # Down: two rows, the weight, the mean. Up: two keys, a row, the weight, a number, two rows.
    assert "each client receives 26 bytes and sends 36 bytes" in cv.explain(job)
    assert (record["bytes_down"], record["bytes_up"]) == (3 * 26, 3 * 36)


def test_explain_counts_operations_and_parameters():
    table = np.arange(6, dtype="float32").reshape(3, 2)

    @cv.federated("{float32[3]}@CLIENTS", "float32[2]@SERVER", "{float32[?]}@CLIENTS")
    def project(x, bias, ragged):
        y = cv.map(lambda x, b: (x @ table + b).astype("int32"), x, cv.broadcast(bias))
        return cv.sum(y), cv.aggregate(ragged, 0.0, lambda total, v: total + v.sum(), jnp.add)

    text = cv.explain(project)
    assert "works: 3 array operations, with 5 parameters of known size given and 6 stored" in text
    assert "sends the server 8 bytes plus float32[?], whose size depends on the data" in text
