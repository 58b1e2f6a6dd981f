"""Each pass, the whole pipeline and the simulator, against the reference interpreter."""

from collections.abc import Sequence

import pytest
from helpers import assert_close
from hypothesis import Phase, example, given, settings
from random_programs import STEPS, inputs_for, program_from, recipes

from covey.compiler import compile_program
from covey.compiler.lowering import lower
from covey.compiler.simplifying import deduplicate, prune
from covey.ir.checker import check
from covey.ir.interpreter import interpret
from covey.ir.randomness import root_seed
from covey.simulator import engine, tasks

SIZES, CLIENTS, SEED = [3, 0, 5, 1, 4], [7, 8, 20, 21, 40], root_seed(5)


def assert_agree(actual, expected):
    assert (actual.void, expected.void) == (None, None)
    assert actual.left_out.keys() == expected.left_out.keys()
    assert_close(
        [list(x) if isinstance(x, Sequence) else x for x in actual.outputs], expected.outputs, 1e-3
    )


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.explicit, Phase.generate])
@given(recipes)
@example([(name, [0, 1, 0, 0, 1, 0, 1, 0, 0]) for name in STEPS])
def test_every_way_of_running_a_program_agrees(recipe):
    assert_all_agree(recipe)


def test_every_way_of_training_twice_agrees():
    names = "train", "mean", "broadcast", "train again"
    assert_all_agree([(name, [1, 0, 1, 0, 0, 0, 0, 1, 0]) for name in names])


def assert_all_agree(recipe):
    program, inputs = program_from(recipe), inputs_for(SIZES)
    check(program)
    expected = interpret(program, inputs, CLIENTS, SEED)
    plan = compile_program(program)
    for changed in (deduplicate(program), prune(program), lower(program), plan.program):
        check(changed)
        assert changed.type == program.type
        assert_agree(interpret(changed, inputs, CLIENTS, SEED), expected)
    assert_agree(engine.Simulator(plan)(inputs, CLIENTS, SEED), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "can_fuse", lambda exchange: False)
        assert_agree(engine.Simulator(plan)(inputs, CLIENTS, SEED), expected)
