import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, assert_same_bits, clients_of, linear_model
from random_programs import STEPS, inputs_for, program_from
from test_wire_damage import marked, sealed

import covey as cv
from covey import wire
from covey.compiler import compile_program
from covey.ir import storage
from covey.ir.interpreter import interpret
from covey.ir.randomness import root_seed
from covey.simulator.engine import Simulator
from covey.wire.layout import Form

SOURCE = """
import sys, jax, covey as cv

@cv.federated("{float32[?]}@CLIENTS", "float32@SERVER")
def share_above(readings, threshold):
    def above(r, t):
        return jax.nn.relu(r > t).mean()
    return {"share": cv.mean(cv.map(above, readings, cv.broadcast(threshold)))}

share_above.save(sys.argv[1])
print(share_above.hash)
"""


def test_a_program_runs_without_its_source_and_its_hash_ignores_where_that_lay(tmp_path):
    def save(name, source):
        (script := tmp_path / name).parent.mkdir(exist_ok=True)
        script.write_text(source)
        return subprocess.check_output(
            [sys.executable, script, f"{script}.covey"], text=True
        ).strip()

    first, moved = (
        save("a/one.py", SOURCE),
        save("elsewhere/two.py", "\n" * 9 + SOURCE.replace("above", "over")),
    )
    assert first == moved != save("a/other.py", SOURCE.replace("r > t", "r >= t"))
    saved = (tmp_path / "a/one.py.covey").read_bytes()
    assert str(tmp_path).encode() not in saved
    assert sys.prefix.encode() not in saved

    loaded = cv.load_program(tmp_path / "a/one.py.covey")
    assert loaded.hash == first
    assert loaded([[68, 70], [71]], threshold=69) == {"share": 0.75}
    assert "cv.mean (one.py:8)" in cv.explain(loaded)
    outer = cv.federated("{float32[?]}@CLIENTS")(lambda x: loaded(x, 0.0)["share"] * 2)
    assert outer([[-1, 1]]) == 1


def test_every_operation_survives_being_saved():
    steps = [(name, [0, 1, 0, 0, 1, 0, 1, 0, 0]) for name in STEPS if name != "python"]
    program, arguments = program_from(steps), (inputs_for([3, 1, 4]), range(3), root_seed(0))
    loaded = wire.loads(wire.dumps(program))
    assert loaded.type == program.type
    assert_close(interpret(loaded, *arguments).outputs, interpret(program, *arguments).outputs)


def test_a_loaded_plan_gives_the_same_bits():
    clients = clients_of(5, 8)
    job = cv.Job(cv.algorithms.fedavg(linear_model(), optax.adam(0.1), batch_size=4), clients, 1)
    arguments = [*job.initial_state, list(map(clients.table.rows, (0, 1)))], (0, 1), root_seed(0)
    loaded = wire.loads(wire.dumps(job.plan))
    assert_same_bits(Simulator(loaded)(*arguments).outputs, Simulator(job.plan)(*arguments).outputs)


def test_the_start_of_a_maximum_takes_no_room_in_a_plan():
    program = cv.federated("{float32[1000000]}@CLIENTS")(lambda x: cv.max(x)).program
    assert len(wire.dumps(compile_program(program))) < 10**5


def test_a_python_body_is_stored_by_name_alone(tmp_path):
    @cv.python("str", returns="int32")
    def length(text):
        return len(text)

    cv.federated("{str}@CLIENTS")(lambda x: cv.sum(cv.map(length, x))).save(tmp_path / "p")
    assert cv.load_program(tmp_path / "p", python=[length])(["ab", "c"]) == 3
    for wrong in ([], [cv.python("str", returns="int64")(length)]):
        with pytest.raises(cv.CoveyError, match=r"Python body `length`(.|\n)*python=\[length\]"):
            cv.load_program(tmp_path / "p", python=wrong)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: jax.lax.rng_uniform(x, x + 1, ()), "stablehlo.rng"),
        (lambda x: x + jax.lax.empty((), "float32"), "the call AllocateBuffer"),
    ],
)
def test_loading_refuses_the_operations_that_a_site_does(tmp_path, function, name):
    cv.federated("{float32}@CLIENTS")(lambda x: cv.sum(cv.map(function, x))).save(tmp_path / "p")
    with pytest.raises(cv.CoveyError, match=f"p holds {name}, which a saved program may not"):
        cv.load_program(tmp_path / "p")


def test_rarer_array_operations_load(tmp_path):
    def solved(x):
        linalg = jax.lax.linalg
        solution = linalg.tridiagonal_solve(0 * x, 2 + 0 * x, 0 * x, x[:, None])[:, 0]
        return jax.lax.approx_max_k(linalg.tridiagonal(jnp.diag(solution))[1], 1)[0]

    cv.federated("float32[3]@SERVER")(lambda x: cv.map(solved, x)).save(tmp_path / "p")
    assert cv.load_program(tmp_path / "p")([2, 8, 4]) == [4]


def replace_in_equation(position, value):
    return lambda stored: stored["content"]["equations"][0].__setitem__(position, value)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (replace_in_equation(0, "gather"), "not an operation"),
        (replace_in_equation(2, [[5]]), "used before it is defined"),
        (replace_in_equation(2, [[-1]]), "used before it is defined"),
        (replace_in_equation(3, ["{int32}@CLIENTS"]), "fits no signature of map"),
        (replace_in_equation(3, ["float32"]), "where a federated type is expected"),
        (lambda stored: stored["content"].update(outputs=[0]), "output variables"),
        (lambda stored: stored["content"].update(inputs=7), "Expected `array`"),
        (lambda stored: stored.update(format=2), "needs a newer covey"),
        (
            lambda stored: (
                stored.update(jax="0.1") or stored["content"]["bodies"][0].update(export=b"?")
            ),
            r"exported by JAX 0\.1",
        ),
    ],
)
def test_a_program_is_checked_on_loading(corrupt, message):
    program = cv.federated("{float32}@CLIENTS")(lambda x: cv.sum(cv.map(jnp.sin, x))).program
    stored = wire.loads(wire.dumps(storage.decompose(program)))
    stored["content"]["equations"] = list(map(list, stored["content"]["equations"]))
    corrupt(stored)
    with pytest.raises(cv.CoveyError, match=message):
        wire.loads(sealed(marked(Form.TAGGED, "covey.program", stored)))
