"""Writes the reference as Markdown: a page for each public package, and one for the commands."""

import inspect

import typer

import covey as cv
from covey.cli import app

# The public members of classes. A class's other attributes are covey's own.
MEMBERS = {
    "cv.Algorithm": "client_state model name own_weights round state",
    "cv.Comparison": "differences plot save table",
    "cv.Connection": "job jobs propose sites submit",
    "cv.Job": "faulty settings",
    "cv.Run": "best_round by_client client_states history settings state weights weights_of",
    "cv.Study": "connect count cox derive describe glm kaplan_meier meta_analysis mixed rehearse "
    "score stats train where",
    "cv.SubmittedJob": "cancel download resume status wait",
    "cv.aggregators.Aggregator": "__call__ mean sum",
    "cv.aggregators.Codec": "decode encode error_feedback final sparse",
    "cv.aggregators.Combiner": "combine robust",
    "cv.aggregators.Step": "apply state",
    "cv.algorithms.Training": "algorithm broadcast finish mean receive shared train",
    "cv.compression.mindspore.Block": "codes max min name",
    "cv.data.Clients": "label_counts names partition plot sizes split type",
    "cv.models.Model": "buffers loss params",
    "cv.types.Type": "accepts refusal",
    "cv.wire.Secret": "reveal",
}
# covey makes the instances of these, so their constructors are not public.
NEVER_CALLED = {
    "cv.Comparison",
    "cv.Connection",
    "cv.Run",
    "cv.SubmittedJob",
    "cv.Value",
    "cv.data.Clients",
    "cv.models.Model",
    "cv.aggregators.Aggregator",
}


def packages(module=cv, name="cv"):
    """Each public package, with its name and its public values by name."""
    values = {f"{name}.{each}": getattr(module, each) for each in module.__all__}
    yield name, module, {key: value for key, value in values.items() if not inspect.ismodule(value)}
    for key, value in values.items():
        if inspect.ismodule(value):
            yield from packages(value, key)


def entry(name, value):
    """The block that mkdocstrings fills in from a docstring."""
    members = MEMBERS.get(name, "").split()
    if inspect.isclass(value):
        members += getattr(value, "__members__", ())
    return (
        f"::: {name}\n    options:\n      members: [{', '.join(members)}]\n"
        f"      merge_init_into_class: {name not in NEVER_CALLED}"
    )


def described(parameter):
    """An argument's or an option's row in a command's table."""
    is_option = parameter.param_type_name == "option"
    names = [*parameter.opts, *parameter.secondary_opts] if is_option else [placeholder(parameter)]
    default = parameter.default
    if parameter.required:
        default = "required"
    elif default is None or isinstance(default, bool):
        default = ""
    else:
        default = f"`{', '.join(default) if isinstance(default, list) else default}`"
    meaning = (parameter.help or "").replace("|", r"\|")
    if parameter.envvar:
        meaning += f" It may be set by `{parameter.envvar}`."
    return f"| `{'`, `'.join(names)}` | {default} | {meaning} |"


def placeholder(argument):
    return (argument.metavar or argument.name.upper()) + "..." * (argument.nargs == -1)


def commands(command, name):
    """The paragraphs on a command, and on each one below it."""
    below = getattr(command, "commands", {})
    params = [p for p in command.params if not getattr(p, "hidden", False)]
    arguments = [placeholder(p) for p in params if p.param_type_name == "argument"]
    options = ["[OPTIONS]"] * (len(arguments) < len(params))
    yield f"{'#' * max(2, len(name.split()))} {name}"
    yield f"```text\n{' '.join([name, *arguments, *options, *['COMMAND'] * bool(below)])}\n```"
    yield inspect.cleandoc(command.help or "")
    if params:
        head = ["| argument | default | meaning |", "| --- | --- | --- |"]
        yield "\n".join([*head, *map(described, params)])
    for part, each in below.items():
        yield from commands(each, f"{name} {part}")


def pages():
    """The text of each page, by its title."""
    found = {
        name: [inspect.getdoc(module) or "", *(entry(*each) for each in values.items())]
        for name, module, values in packages()
        if values
    }
    found["Commands"] = commands(typer.main.get_command(app), "covey")
    return {title: "\n\n".join([f"# {title}", *parts]) + "\n" for title, parts in found.items()}
