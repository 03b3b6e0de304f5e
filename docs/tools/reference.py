"""Rewrites the generated parts of docs/reference/ from the docstrings and the commands' help.

A part lies between `<!-- KIND: NAMES -->` and `<!-- end -->`. The pages are committed, so they read as plain files.
"""

from __future__ import annotations

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from cubinery_aot.cli import main

PAGES = sorted((Path(__file__).parents[1] / "reference").glob("*.md"))
_PART = re.compile(r"(<!-- (api|table|command): ([^>]+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_WIDTH = 120
#: Members with a docstring that are not for users.
_INTERNAL = {"tiling"}


def current(page: str) -> str:
    """A page's text, with each generated part as the code now gives it."""

    def part(match: re.Match[str]) -> str:
        render = {"api": _api, "table": _table, "command": _command}[match[2]]
        return (
            match[1] + "\n" + "".join(f"{block}\n\n" for name in match[3].split() for block in render(name)) + match[4]
        )

    return _PART.sub(part, page)


def members(owner: Any) -> dict[str, Any]:
    """The public functions of a module, or the methods and properties that a class itself describes."""
    if inspect.ismodule(owner):
        own = (name for name, it in vars(owner).items() if getattr(it, "__module__", None) == owner.__name__)
        return {name: getattr(owner, name) for name in getattr(owner, "__all__", own) if name[0] != "_"}
    found = {name: getattr(owner, name) for name in vars(owner) if name[0] != "_" or name == "__getitem__"}
    described = {name: it for name, it in found.items() if _is_property(it) or inspect.isroutine(it)}
    return {name: it for name, it in described.items() if it.__doc__ and name not in _INTERNAL}


def parameters(target: Any) -> list[inspect.Parameter]:
    """Those that a user passes. A class has some only if its docstring describes them."""
    if _is_property(target) or (inspect.isclass(target) and not _is_made_by_users(target)):
        return []
    return [it for it in inspect.signature(target).parameters.values() if it.name != "self"]


def _is_made_by_users(cls: type) -> bool:
    return "Args:" in (cls.__doc__ or "")


def _is_property(target: Any) -> bool:
    return isinstance(target, (property, cached_property))


def _by_function(module: Any) -> Iterator[tuple[list[str], Any]]:
    """Each function once, with all its names, its own first."""
    found = members(module)
    for function in dict.fromkeys(found.values()):
        names = [name for name, it in found.items() if it is function]
        yield sorted(names, key=lambda name: name != function.__name__), function


def _api(path: str) -> Iterator[str]:
    target, (*_, parent, name) = pkgutil.resolve_name(path), path.split(".")
    if inspect.ismodule(target):
        for (name, *others), function in _by_function(target):
            yield from _described("###", name, function)
            yield from [_filled(f"Also named {_as_code(others)}.")] * bool(others)
        return
    yield from _described("###", f"{parent}.{name}" if parent[0].isupper() else name, target)
    for member, it in members(target).items() if inspect.isclass(target) else ():
        # The default library's methods stand as functions of the package.
        if not (name == "Library" and hasattr(pkgutil.resolve_name("cubinery"), member)):
            yield from _described("####", f"{name}.{member}", it)


def _described(level: str, name: str, target: Any) -> Iterator[str]:
    yield f"{level} `{name}`"
    if parameters(target) or (inspect.isroutine(target) and not _is_property(target)):
        yield f"```python\n{_signature(name, target)}\n```"
    text, *sections = re.split(r"^(\w+):\n(?=    )", inspect.cleandoc(target.__doc__), flags=re.MULTILINE)
    yield text.strip()
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```python\n{body.strip()}\n```"
        elif title in ("Returns", "Yields"):
            yield _filled(f"**{title}:** {body}")
        else:
            yield from [f"**{title}:**"] * (title != "Args")
            items = re.findall(r"^(\w[\w,\s]*): (.*(?:\n    .*)*)", body, re.MULTILINE)
            yield "\n".join(_filled(f"- {_as_code(re.findall('[^, ]+', _one_line(a)))}: {b}", "  ") for a, b in items)


def _signature(name: str, target: Any) -> str:
    """Without annotations, most of which are `Any`: the text gives the types."""
    plain = inspect.Signature([it.replace(annotation=it.empty) for it in parameters(target)])
    text = re.sub(r"<([\w.]+): \d+>", r"\1", f"{name}{plain}")  # An enum's member.
    return textwrap.fill(text, 78, subsequent_indent="    ", break_on_hyphens=False)


def _table(path: str) -> Iterator[str]:
    rows = [
        (f"`{_one_line(_signature(name, it))}`", it.__doc__ + f" Also named {_as_code(others)}." * bool(others))
        for (name, *others), it in _by_function(pkgutil.resolve_name(path))
    ]
    yield _as_table(("Function", "Meaning"), sorted(rows, key=lambda row: ("gemm" not in row[0], row[0])))


def _command(name: str) -> Iterator[str]:
    command = main.commands[name]
    context = click.Context(command)
    yield f"```text\ncubinery {name} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from map(_filled, inspect.cleandoc(command.help or "").split("\n\n"))
    if options := [it for it in command.params if isinstance(it, click.Option) and "--json" not in it.opts]:
        yield _as_table(("Option", "Default", "Meaning"), [_option(it, context) for it in options])


def _option(option: click.Option, context: click.Context) -> tuple[str, str, str]:
    choices = getattr(option.type, "choices", ())
    value = "" if option.is_flag else "NAME" if choices else option.make_metavar(context).removesuffix(" RANGE")
    default = option.get_help_extra(context).get("default", "").removeprefix("(").removesuffix(")")
    meaning = f"One of {_as_code(list(choices))}. " * bool(choices) + (option.help or "")
    return f"`{', '.join(option.opts)} {value}".strip() + "`", default, meaning


def _as_table(head: tuple[str, ...], rows: list[Any]) -> str:
    lines = (
        " | ".join(_one_line(cell).replace("|", r"\|") for cell in row) for row in (head, ["---"] * len(head), *rows)
    )
    return "\n".join(f"| {line} |" for line in lines)


def _as_code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _filled(text: str, indent: str = "") -> str:
    """A line never starts inside code, where a `-` or a `+` could read as a list."""
    joined = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), _one_line(text))
    filled = textwrap.fill(joined, _WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)
    return filled.replace("\0", " ")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(current(path.read_text("utf-8")), "utf-8")
