"""Programs as Python functions: `federated`, `load_program` and `explain`."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from covey import wire
from covey.compiler import compile_program, normalise
from covey.compiler.explaining import in_words
from covey.errors import mistake, whole_number
from covey.ir import randomness
from covey.ir.bodies import Body, Saved
from covey.ir.checker import forbidden_in
from covey.ir.interpreter import interpret
from covey.ir.outcome import Outcome, warn_of_failures
from covey.ir.program import Program, show
from covey.ir.storage import content_hash
from covey.job.explaining import Explanation
from covey.job.job import Job
from covey.language.body_tracing import DeclaredFunction, as_type, name_of
from covey.language.tracing import call, trace
from covey.language.values import is_tracing
from covey.simulator.arguments import infer_type, read_arguments, shape_result
from covey.simulator.engine import Simulator
from covey.types import Function, Type


class FederatedFunction:
    """A program, as `cv.federated` returns it.

    Call it with data to simulate it, or call it from another program. Print it to see its
    equations.
    """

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
        """The program's function type, such as `({float32}@CLIENTS -> float32@SERVER)`."""
        return self.program.type

    @property
    def hash(self) -> str:
        """A SHA-256 of the program's types, equations and code.

        File names, line numbers and the names of traced functions are stored for messages, without
        folders, and are not hashed. Saving and loading keep the hash, but another version of JAX
        may trace the same source to a different one.
        """
        return content_hash(normalise(self.program))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program with its exported local code, for `cv.load_program` to read.

        A `cv.python` function is stored only by name.

        Args:
            path: The file to write.
        """
        wire.dump(normalise(self.program), path)

    def using(
        self, *, seed: int | None = None, clients: int | None = None, eager: bool | None = None
    ) -> "FederatedFunction":
        """Returns this program with other settings. Any that is not given stays as it is.

        Eager mode calls each function as plain Python on real arrays, so `print` and `breakpoint()`
        see data. It is slow, and also runs code whose result is unused. The function is still
        traced once beforehand, with no data. When it runs again, in eager mode or for an empty
        array, the variables that it names are as they were at tracing. Functions that it calls, and
        arrays changed in place, are not restored.

        Args:
            seed: Decides the keys and shuffles. It starts as 0.
            clients: The number of clients, which is needed only if no argument differs between
                clients.
            eager: Whether to run in eager mode.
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
    """Turns a Python function into a federated program, by tracing it once.

    The function receives `cv.Value` placeholders, so it cannot loop or branch on data. Python's own
    loops are unrolled. A parameter with no placement, such as `"float32"`, can be used anywhere:
    the server holds it, and broadcasts it when clients need it.

    Calling the program simulates it. Pass arguments as follows:

    - At the server, with no placement, or equal at all clients: one value.
    - `{T}@CLIENTS`: a list with an item for each client. For `{T*}@CLIENTS`, clients from `cv.data`
      work too.
    - A sequence: a list of elements, or a tuple or dict of columns.

    Arguments are checked against their types. An integer that does not fit is refused, and rounding
    a `float64` array to `float32` gives a warning. A result at the clients is a list, with `None`
    for a client that was left out.

    Args:
        *types: The type of each parameter, as text or from `cv.types`. With a bare `@cv.federated`,
            the function is traced for the types of each call: a list is then at the clients, and
            anything else is at the server.

    Returns:
        A decorator that gives the program, which has `type`, `hash`, `save` and `using`.
        `print(program)` shows its equations, and `cv.explain(program)` its plan.

    Examples:
        >>> @cv.federated("{float32}@CLIENTS")
        ... def variance(x):
        ...     return cv.mean((x - cv.broadcast(cv.mean(x))) ** 2)
        >>> print(variance([1.0, 5.0]))
        4.0
        >>> variance.type
        ({float32}@CLIENTS -> float32@SERVER)
    """
    if len(types) == 1 and callable(types[0]):
        takes_nothing = not inspect.signature(types[0]).parameters
        return FederatedFunction(types[0], trace(types[0], []) if takes_nothing else None)
    parameters = [as_type(type) for type in types]
    return lambda function: FederatedFunction(function, trace(function, parameters))


def load_program(
    path: str | os.PathLike[str], python: Iterable[DeclaredFunction] = ()
) -> FederatedFunction:
    """Reads and type-checks a saved program, without needing its source.

    - Code with an operation that sites refuse, such as `lax.rng_uniform` or `lax.empty`, is refused
      here too. Unlike at a site, a call has no limit on time or memory.
    - JAX can load exported code for about six months, and not in a version more than three weeks
      older than the one that saved it.
    - A loaded program returns tuples and dicts in place of other containers, and cannot take an
      empty array for a size written `?`.

    Args:
        path: A file that `program.save` wrote.
        python: The `cv.python` functions that the program calls, which the file only names.

    Returns:
        A program that can be called like the original.

    Examples:
        >>> @cv.federated("{int32}@CLIENTS")
        ... def total(counts):
        ...     return cv.sum(counts)
        >>> total.save("total.covey")
        >>> loaded = cv.load_program("total.covey")
        >>> print(loaded([1, 2, 3]), loaded.hash == total.hash)
        6 True
    """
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
    """Describes in words the stages of a program or a job's round, and what travels each way.

    For a job, it also states any privacy guarantee. If the job has secure sums, it says whether
    anything leaves a client unmasked.

    Args:
        subject: A `cv.Job`, or a `cv.federated` program with declared types.

    Examples:
        >>> @cv.federated("{int32[10]}@CLIENTS")
        ... def total(counts):
        ...     return cv.sum(counts)
        >>> print(cv.explain(total))
        total: 1 exchange between the server and the clients
        <BLANKLINE>
        Exchange 1
          The server sends each client nothing.
          Each client sends the server 40 bytes.
        ...
        In all, each client receives nothing and sends 40 bytes.
    """
    if isinstance(subject, Job):
        return subject.explanation
    if not isinstance(subject, FederatedFunction):
        raise mistake("explain takes a cv.Job, or a function decorated with @cv.federated")
    return Explanation(in_words(compile_program(subject.program)))
