"""Programs as text."""

from collections.abc import Iterable

from covey.ir.program import Equation, Program, Var


def show(program: Program) -> str:
    """The program, an equation a line. Variables are numbered in order, so the text is stable."""
    names: dict[Var, str] = {}

    def named(group: Iterable[Var]) -> str:
        return ", ".join(names.setdefault(var, f"v{len(names)}") for var in group)

    def declared(group: Iterable[Var]) -> str:
        return ", ".join(f"{named([var])}: {var.type}" for var in group)

    def line(equation: Equation) -> str:
        details = [body.name for body in equation.bodies]
        details += [f"{name}={value!r}" for name, value in equation.settings.items()]
        call = equation.intrinsic.name + (f"[{', '.join(details)}]" if details else "")
        call += f"({'; '.join(map(named, equation.operands))})"
        assigned = f"{declared(equation.results)} = " if equation.results else ""
        return f"  {assigned}{call}  # {equation.source}"

    header = f"program {program.name}({declared(program.inputs)}):"
    lines = list(map(line, program.equations))
    return "\n".join([header, *lines, f"  return {named(program.outputs)}"])
