"""MkDocs hooks that add the generated reference and the changelog to the site."""

import inspect
import re
from pathlib import Path

import griffe
import reference
from mkdocs.structure.files import File

CHANGELOG = Path(__file__).resolve().parents[2] / "CHANGELOG.md"


def path_of(title):
    return f"reference/{title.lower().replace('.', '-')}.md"


def on_config(config):
    section = next(item["Reference"] for item in config.nav if "Reference" in item)
    section[1:1] = [{title: path_of(title)} for title in reference.pages()]


def on_files(files, config):
    for title, text in reference.pages().items():
        files.append(File.generated(config, path_of(title), content=text))
    changelog = CHANGELOG.read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))
    add_public_names(config.plugins["mkdocstrings"].get_handler("python"))


def on_page_markdown(markdown, page, **_):
    """Pages link as they must in the repository, where the generated ones do not exist."""
    if page.file.src_uri == "reference.md":
        links = [f"- [{title}]({path_of(title)})" for title in reference.pages()]
        markdown += "\n\n" + "\n".join(links)
    return markdown.replace("](../CHANGELOG.md", "](changelog.md")


def add_public_names(handler):
    """Gives mkdocstrings a package `cv`, so that no heading or anchor names an internal module."""
    modules = handler.collect("covey", handler.get_options({})).modules_collection
    for name, _, values in reference.packages():
        modules.set_member(name, public := griffe.Module(name.rpartition(".")[2]))
        for path, value in values.items():
            short = path.rpartition(".")[2]
            if inspect.isclass(value) or inspect.isfunction(value):
                target = resolved(modules[f"{value.__module__}.{value.__qualname__}"])
                tidy(target, value, path)
                public.set_member(short, griffe.Alias(short, target))
            else:  # a constant, which its class describes
                text = griffe.Docstring(inspect.getdoc(value) or "")
                public.set_member(short, griffe.Attribute(short, docstring=text))


def tidy(target, value, path):
    """Keeps internal names out of signatures, and has examples rendered as doctest blocks."""
    if target.docstring:
        target.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", target.docstring.value)
    if target.is_class:
        members = target.all_members
        for name in ["__init__", *reference.MEMBERS.get(path, "").split()]:
            if name in members:
                tidy(resolved(members[name]), getattr(value, name, None), f"{path}.{name}")
    elif target.is_function:
        # A parameter of the type Never exists only to explain a mistake.
        kept = [p for p in target.parameters if str(p.annotation) != "Never"]
        target.parameters, target.returns = griffe.Parameters(*kept), None
        actual = inspect.signature(value).parameters if inspect.isfunction(value) else {}
        for parameter in kept:
            parameter.annotation = None
            default = getattr(actual.get(parameter.name), "default", None)
            if isinstance(default, int | float):  # and not the name of an internal constant
                parameter.default = repr(default)
    elif target.is_attribute:
        target.annotation = None


def resolved(found):
    return found.final_target if found.is_alias else found
