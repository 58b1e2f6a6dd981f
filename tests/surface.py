"""Lists what users rely on, one fact to a line.

`python tests/surface.py` gives the names that the manual shows, as in `surface.txt`. With the
argument `formats` it gives the fields of what is stored or sent, as in `formats.txt`.
"""

import asyncio
import dataclasses
import enum
import inspect
import re
import runpy
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Never

import msgspec
import msgspec.inspect as kinds
import typer

import covey as cv
from covey import coordinator, site
from covey.cli import app
from covey.coordinator.server import _Server
from covey.coordinator.store import Store
from covey.federation import authority
from covey.federation.identity import Identity
from covey.federation.messages import Cause
from covey.job.contract import _RESERVED
from covey.runs.settings import RunSettings
from covey.site.history import History
from covey.site.settings import _File
from covey.tabular import findings
from covey.tabular.preparation import Preparation
from covey.tabular.question import Proposal, Question
from covey.tabular.releases import Result
from covey.tabular.spec import Spec
from covey.tabular.summary import Summary
from covey.wire import registry

ROOT = Path(__file__).resolve().parents[1]
# The last name in a line for a Python name, a flag or a key.
NAMES = re.compile(r"(?:^cv\.[\w.]*?|^covey.* (?=--)|^\w+\.toml\S*\.)(--[\w-]+|(?<=\.)\w+(?= =|$))")

REFERENCE = runpy.run_path(str(ROOT / "docs/generate/reference.py"))
MEMBERS, NEVER_CALLED = REFERENCE["MEMBERS"], REFERENCE["NEVER_CALLED"]


def public(module=cv, prefix="cv"):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def parameters(name, function):
    """Each has its own line, with its position if it has one, so that adding one changes none."""
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        place = {p.KEYWORD_ONLY: "", p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}
        default = re.sub(r" at 0x\w+", "", f"={p.default!r}") * (p.default is not p.empty)
        if p.annotation is not Never and not p.name.startswith("_"):
            yield f"{name}({place.get(p.kind, f'{position}: ')}{p.name}{default})"


def names():
    for name, value in public():
        yield name
        if isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name}" for member in value)
        elif callable(value) and name not in NEVER_CALLED and not name.startswith("cv.Covey"):
            yield from parameters(name, value)
        for member in MEMBERS.get(name, "").split():
            if member in dir(value) or member in value.__annotations__:
                yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(value, member, None)):
                yield from parameters(f"{name}.{member}", method)
    job = cv.Job(cv.Algorithm(lambda state, rows: (state, {}), 0), cv.data.iid([1], 1), 1)
    yield from (f"cv.Job.{member}" for member in ("faulty", "settings") if hasattr(job, member))
    program = cv.federated("int32@SERVER")(lambda x: x)
    for member in ("hash", "save", "type", "using"):
        if callable(found := getattr(program, member)):
            yield from parameters(f"program.{member}", found)
        yield f"program.{member}"


def commands(command, name):
    yield name
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in (p for p in command.params if not getattr(p, "hidden", False)):
        place = (
            f"argument {arguments.index(p)}"
            if p in arguments
            else " ".join(p.secondary_opts or p.opts)
        )
        default = " required" if p.required else f" = {p.default}"
        yield f"{name} {place}{default}{f' ${p.envvar}' * bool(p.envvar)}"
    for part, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{name} {part}")


def fields(kind, name, outer=()):
    """Of a type as msgspec describes it, to any depth. One that holds itself is listed once."""
    if isinstance(kind, kinds.StructType | kinds.DataclassType):
        for field in kind.fields if kind.cls not in outer else ():
            default = "" if field.default is msgspec.NODEFAULT else f" = {field.default}"
            is_table = isinstance(field.default, msgspec.Struct)
            yield f"{name}.{field.encode_name}{default * (not is_table)}"
            yield from fields(field.type, f"{name}.{field.encode_name}", (*outer, kind.cls))
    elif isinstance(kind, kinds.EnumType | kinds.LiteralType):
        values = kind.values if isinstance(kind, kinds.LiteralType) else [m.value for m in kind.cls]
        yield from (f"{name} may be {value!r}" for value in values)
    for part in getattr(kind, "types", ()):
        yield from fields(part, name, outer)
    if part := getattr(kind, "item_type", None) or getattr(kind, "value_type", None):
        yield from fields(part, f"{name}[]", outer)


def messages():
    cv.wire.register(coordinator, site)  # which imports all their modules
    for tag, entry in registry.by_tag.items():
        cls = entry.declared.type
        if cls.__module__.startswith("covey."):
            yield f"wire {tag}"
            if issubclass(cls, msgspec.Struct):
                yield from fields(kinds.type_info(cls), f"wire {tag}")
            elif dataclasses.is_dataclass(cls) and not entry.declared.decompose:
                yield from (f"wire {tag}.{field.name}" for field in dataclasses.fields(cls))


async def federation(root):
    authority.create(root, ["localhost"], 1)
    with closing(Store(root)) as store, closing(History(root)):
        server = _Server(Identity(root / "coordinator"), store, 1, {}, False)
    found = [
        f"route {method} {path} for {role}"
        for method, path, roles, _ in server.routes
        for role in roles
    ]
    found += re.findall(r"# TYPE (covey_\w+(?<!_created) \w+)", server._monitor.text().decode())
    for path in root.glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            sql = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
            found += [f"{path.name} {table}.{column}" for table, column in database.execute(sql)]
    return found


def surface():
    """A line counts if the reference has an entry for it, since an entry shows every argument.

    Any other counts if the manual shows its last name, and for an argument its function too.
    """
    generated, entries = REFERENCE["pages"](), set()
    pattern = r"::: (\S+)\n.*\n +members: \[(.*)\]"
    for name, members in re.findall(pattern, "".join(generated.values())):
        entries |= {name, *(f"{name}.{member}" for member in re.findall(r"\w+", members))}
    written = (page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    shown = set(re.findall(r"--[\w-]+|\w+", " ".join([*written, generated["Commands"]])))

    def is_shown(line):
        if line.partition("(")[0] in entries:
            return True
        if found := re.match(r"[\w.]*?(\w+)\((\d+: |\*+)?(\w+)", line):  # by position, or by name
            return found[1] in shown and (bool(found[2]) or found[3] in shown)
        return all(name in shown for name in NAMES.findall(line)[:1])

    lines = [*offered(), *(f"history {key}" for key in _RESERVED)]
    return sorted({*filter(is_shown, lines), *(x for x in federated() if x.startswith("covey_"))})


def offered():
    """Every public name, command and key, whether or not the manual shows it."""
    lines = [*names(), *commands(typer.main.get_command(app), "covey")]
    for name, cls in {"job.toml": Spec, "site.toml": _File}.items():
        lines += fields(kinds.type_info(cls), name)
    return lines


def formats():
    lines = [*messages(), *fields(kinds.type_info(RunSettings), "run.json")]
    for name, cls in {"summary": Summary, "preparation": Preparation}.items():
        lines += fields(kinds.type_info(cls), f"run.json.description.{name}")
    for name, cls in {"question": Question, "proposal": Proposal, "result": Result}.items():
        lines += fields(kinds.type_info(cls), name)
    for cls in (
        findings.Fit,
        findings.SiteFits,
        findings.Description,
        findings.Curves,
        findings.Scores,
    ):
        lines += fields(kinds.type_info(cls), f"history.statistics {cls.__name__}")
    lines += [f"cause {cause.value}" for cause in Cause]
    return sorted({*lines, *(line for line in federated() if not line.startswith("covey_"))})


def federated():
    with tempfile.TemporaryDirectory() as root:
        return asyncio.run(federation(Path(root)))


if __name__ == "__main__":
    print("\n".join(formats() if sys.argv[1:] == ["formats"] else surface()))
