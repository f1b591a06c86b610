"""Writes the pages of the reference from the docstrings. `make reference` runs it."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
PAGES = ["towercore", "nn", "checkpoint", "mpi", "numba", "torch"]
OPERATORS = {"__add__", "__call__", "__enter__", "__getitem__", "__len__", "__rshift__"}
LISTS = {"Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns"}
INTRODUCTION = """This page is generated from the docstrings, which `help()` also shows. The
examples assume `import numpy as np` and `import towercore as tc`. A class lists what it adds to
its base, and anything that is not listed is private."""


class Default:
    """A parameter's default, as a signature shows it."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        if isinstance(self.value, enum.Enum):
            return f"{type(self.value).__name__}.{self.value.name}"
        if isinstance(self.value, type):
            return self.value.__name__
        return "..." if callable(self.value) or self.value is ... else repr(self.value)


def signature(function: Any) -> str:
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else Default(p.default)
        )
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def as_markdown(docstring: str | None) -> Iterator[str]:
    """The paragraphs of a docstring in NumPy's style."""
    opening, *rest = re.split(r"^(\w[\w ]*)\n---+\n", inspect.cleandoc(docstring or ""), flags=re.M)
    yield opening.strip()
    for title, text in zip(rest[::2], map(str.strip, rest[1::2]), strict=True):
        if title == "Examples":
            yield f"```pycon\n{text}\n```"
            continue
        yield f"**{title}**"
        if title in LISTS:
            text = re.sub(r"^(\S.*?)(?: : (.*))?\n(    )?", list_item, text + "\n", flags=re.M)
        yield text.replace("\n    ", "\n  ").strip()


def list_item(found: re.Match[str]) -> str:
    name, kind, indent = found.groups()
    return f"- `{name}`" + (f" ({kind})" if kind else "") + (": " if indent else "\n")


def is_public(cls: type) -> bool:
    modules = map(importlib.import_module, ["towercore", "towercore.nn", "towercore.mpi"])
    return any(getattr(module, cls.__name__, None) is cls for module in modules)


def attributes(cls: type) -> set[str]:
    """The declared attributes, and the constructor's arguments that it keeps under their names."""
    names = set(inspect.get_annotations(cls))
    init = vars(cls).get("__init__")
    if inspect.isfunction(init) and not dataclasses.is_dataclass(cls):
        code = ast.parse(textwrap.dedent(inspect.getsource(init)))
        targets = [node for node in ast.walk(code) if isinstance(node, ast.Attribute)]
        stored = {ast.unparse(node) for node in targets if isinstance(node.ctx, ast.Store)}
        names |= {name for name in inspect.signature(init).parameters if f"self.{name}" in stored}
    return names


def members(cls: type) -> dict[str, Any]:
    """What a class adds to its public bases. A plain attribute has None."""
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__)
    own = [base for base in cls.__mro__ if base.__module__.startswith("towercore")]
    found: dict[str, Any] = {name: None for base in own for name in attributes(base)}
    for base in reversed(own):
        found |= {name: getattr(value, "__func__", value) for name, value in vars(base).items()}
    inherited = {n for base in filter(is_public, own[1:]) for n in (*dir(base), *attributes(base))}
    return {
        name: value
        for name, value in sorted(found.items())
        if name not in inherited and (not name.startswith("_") or name in OPERATORS)
    }


def class_entry(name: str, cls: type) -> Iterator[str]:
    is_constructed = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    is_constructed |= hasattr(cls.__init__, "__code__") and not issubclass(cls, enum.Enum)  # type: ignore[misc]
    bases = [base.__name__ for base in cls.__mro__[1:] if is_public(base)][:1]
    bases += [base.__name__ for base in (ValueError, TimeoutError) if issubclass(cls, base)]
    yield f"class `{name}{signature(cls) if is_constructed else ''}`" + "".join(
        f", a `{base}`" for base in bases
    )
    yield from as_markdown(cls.__doc__)
    plain = []
    for member, value in members(cls).items():
        is_property = isinstance(value, property | functools.cached_property)
        if is_property or callable(value) or (inspect.isgetsetdescriptor(value) and value.__doc__):
            yield f"### {cls.__name__}.{member}".replace("__", r"\_\_")
            yield f"`{member}{signature(value)}`" if callable(value) else ""
            yield from as_markdown(value.__doc__)
        else:
            plain.append(f"`{member}`")
    if plain:
        yield f"Attributes of `{cls.__name__}`: {', '.join(plain)}."


def page(stem: str) -> str:
    suffix = "" if stem == "towercore" else f".{stem}"
    module = importlib.import_module(f"towercore{suffix}")
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    things = {name: thing for name, thing in things.items() if callable(thing)}
    others = [f"[{each}]({each}.md)" if each != stem else each for each in PAGES]
    parts = [f"# Reference: tc{suffix}", " | ".join(others), INTRODUCTION]
    parts += [*as_markdown(module.__doc__), ", ".join(f"[{n}](#{n.lower()})" for n in things)]
    for name, thing in things.items():
        parts.append(f"## {name}")
        if isinstance(thing, type):
            parts += class_entry(f"tc{suffix}.{name}", thing)
        else:
            parts += [f"`tc{suffix}.{name}{signature(thing)}`", *as_markdown(thing.__doc__)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    for stem in PAGES:
        (FOLDER / f"{stem}.md").write_text(page(stem))
