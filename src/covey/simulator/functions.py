"""Programs as Python functions: calling one simulates it."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

from covey import wire
from covey.compiler import compile_program, normalise
from covey.compiler.explaining import in_words
from covey.compiler.flows import unmasked
from covey.errors import mistake, whole_number
from covey.ir import randomness
from covey.ir.bodies import Body, Saved
from covey.ir.checker import forbidden_in
from covey.ir.interpreter import interpret
from covey.ir.outcome import Outcome, warn_of_failures
from covey.ir.program import Program, show
from covey.ir.storage import content_hash
from covey.job.job import SEEDED, Job
from covey.language.body_tracing import DeclaredFunction, as_type, name_of
from covey.language.tracing import call, trace
from covey.language.values import is_tracing
from covey.simulator.arguments import infer_type, read_arguments, shape_result
from covey.simulator.engine import Simulator
from covey.types import Function, Type


class FederatedFunction:
    """What `@federated` makes. Call it with data, or from another program; print it to read it."""

    def __init__(self, function: Callable[..., Any], program: Program | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._program = function, program
        self._simulators: dict[Program, Simulator] = {}
        self._traced: dict[tuple[Type, ...], Program] = {}
        self._seed, self._eager = 0, False
        self._clients: int | None = None

    @property
    def program(self) -> Program:
        if self._program is None:
            name = name_of(self._function)
            raise mistake(
                f"`{name}` declares no types",
                f'Give it some, as in cv.federated("{{float32}}@CLIENTS")({name}).',
            )
        return self._program

    @property
    def type(self) -> Function:
        return self.program.type

    @property
    def hash(self) -> str:
        """A SHA-256 of what the program does. Saving, loading or moving its source keeps it."""
        return content_hash(normalise(self.program))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program to a file that `cv.load_program` reads with none of its source."""
        wire.dump(normalise(self.program), path)

    def using(
        self, *, seed: int | None = None, clients: int | None = None, eager: bool | None = None
    ) -> "FederatedFunction":
        """This program with another seed for its random draws, a number of clients, or eager.

        Eager mode runs local code slowly, as plain Python, so that `print` and a debugger work.
        """
        other = copy.copy(self)
        other._seed = self._seed if seed is None else whole_number("seed", seed, 0)
        other._clients = self._clients if clients is None else whole_number("clients", clients, 0)
        other._eager = self._eager if eager is None else eager
        return other

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() and self._program is None:
            return self._function(*args, **kwargs)
        args = self._positional(args, kwargs)
        if is_tracing():
            return call(self.program, args)
        program = self._program or self._trace_for(args)
        inputs, names = read_arguments(program, args, self._clients)
        outcome = self._run(program, inputs, len(names))
        warn_of_failures(outcome, names)
        counted = [position not in outcome.left_out for position in range(len(names))]
        return shape_result(program.result, outcome.outputs, counted)

    def __str__(self) -> str:
        return repr(self) if self._program is None else show(self._program)

    def __repr__(self) -> str:
        type = "with no declared types" if self._program is None else self.type
        return f"<program {name_of(self._function)} {type}>"

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        name = name_of(self._function)
        try:
            bound = inspect.signature(self._function).bind(*args, **kwargs)
        except TypeError as error:
            raise mistake(f"cannot call `{name}`: {error}") from None
        count = len(self._program.parameters.fields) if self._program else len(bound.args)
        if bound.kwargs or len(bound.args) > count:
            raise mistake(f"cannot call `{name}`: only its first {count} arguments are data")
        bound.apply_defaults()
        if len(bound.args) < count:
            raise mistake(f"cannot call `{name}`: it takes {count} arguments")
        return bound.args[:count]

    def _trace_for(self, args: tuple[Any, ...]) -> Program:
        names = [*inspect.signature(self._function).parameters, *["..."] * len(args)]
        types = tuple(map(infer_type, args, names))
        if types not in self._traced:
            self._traced[types] = trace(self._function, types)
        return self._traced[types]

    def _run(self, program: Program, inputs: list[Any], clients: int) -> Outcome:
        seed = randomness.root_seed(self._seed)
        if self._eager:
            return interpret(program, inputs, range(clients), seed, eager=True)
        if program not in self._simulators:
            self._simulators[program] = Simulator(compile_program(program))
        return self._simulators[program](inputs, range(clients), seed)


@overload
def federated(function: Callable[..., Any], /) -> FederatedFunction: ...
@overload
def federated(*types: str | Type) -> Callable[[Callable[..., Any]], FederatedFunction]: ...
def federated(*types: Any) -> Any:
    """Make a function into a program. Give a type for each parameter, as text or as an object.

    Used bare, as `@federated`, the function is traced for the types that each call gives it.
    """
    if len(types) == 1 and callable(types[0]):
        takes_nothing = not inspect.signature(types[0]).parameters
        return FederatedFunction(types[0], trace(types[0], []) if takes_nothing else None)
    parameters = [as_type(type) for type in types]
    return lambda function: FederatedFunction(function, trace(function, parameters))


def load_program(
    path: str | os.PathLike[str], python: Iterable[DeclaredFunction] = ()
) -> FederatedFunction:
    """Read and check a saved program. `python` supplies its Python bodies, if it has any."""
    program, functions = wire.load(path), list(python)
    if not isinstance(program, Program):
        raise mistake(f"{path} holds a {type(program).__name__}, not a program")
    if not all(isinstance(function, DeclaredFunction) for function in functions):
        raise mistake("python= takes functions that are decorated with @cv.python")
    if forbidden := forbidden_in(program):
        raise mistake(
            f"the code in {path} holds {', '.join(forbidden)}, which a saved program may not",
            "It may have only operations that compute arrays from arrays, as at a site.",
            "Call the program from its source, or save it again without that.",
        )
    program = _with_python(program, {f.body.saved(): f.body for f in functions})
    return FederatedFunction(_stand_in(program), program)


def _with_python(program: Program, given: Mapping[Saved, Body]) -> Program:
    named = [body for body in program.bodies if not body.is_portable]
    for body in named:
        if body.saved() not in given:
            takes, gives = (", ".join(map(str, types)) for types in (body.takes, body.gives))
            raise mistake(
                f"`{program.name}` calls the Python body `{body.name}`, stored only by name",
                f"Pass a @cv.python function of that name from {takes or 'nothing'} to {gives}, "
                f"as python=[{body.name}].",
            )
    return program.with_bodies({body: given[body.saved()] for body in named})


def _stand_in(program: Program) -> Callable[..., Any]:
    """A function with the name and the parameters of the one that `program` was traced from."""

    def function(*args: Any) -> Any:
        return call(program, args)

    names = [name or f"_{i}" for i, name in enumerate(program.parameters.names)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    vars(function)["__signature__"] = signature
    function.__name__ = program.name
    return function


def explain(subject: FederatedFunction | Job) -> str:
    """In plain words, the stages of a program or of a job's round, and what travels each way."""
    if isinstance(subject, Job):
        return "\n".join([in_words(subject.plan), *_privacy_in_words(subject)])
    if not isinstance(subject, FederatedFunction):
        raise mistake("explain takes a cv.Job, or a function decorated with @cv.federated")
    return in_words(compile_program(subject.program))


def _privacy_in_words(job: Job) -> Iterator[str]:
    if any(exchange.masked for exchange in job.plan.exchanges):
        test = job.evaluation.plan if job.evaluation and job.evaluation.clients else None
        seen = unmasked(job.plan, other=test) + (unmasked(test, True, job.plan) if test else [])
        if seen:
            yield f"Not all that leaves a client is masked: {'; '.join(dict.fromkeys(seen))}."
        else:
            yield "At real sites, all that comes of the rows reaches the server in secure sums."
    if job.guarantee:
        yield f"{SEEDED} " * job.is_seeded + job.guarantee.in_words(job.rounds)
