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
BUILT_IN_ERRORS = (FloatingPointError, TimeoutError, ValueError)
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


def parsed(function: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def is_constructed(cls: Any) -> bool:
    """Whether users call the class. Some classes have a constructor that only raises."""
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
        return True
    if issubclass(cls, enum.Enum) or not hasattr(cls.__init__, "__code__"):
        return False
    return not (
        inspect.isfunction(cls.__init__) and isinstance(parsed(cls.__init__).body[0], ast.Raise)
    )


def attributes(cls: type) -> set[str]:
    """The declared attributes, and the constructor's arguments that it keeps under their names."""
    names = set(inspect.get_annotations(cls))
    init = vars(cls).get("__init__")
    if init is None or not hasattr(init, "__code__") or dataclasses.is_dataclass(cls):
        return names
    arguments = set(inspect.signature(init).parameters) - {"self"}
    if not inspect.isfunction(init):  # It is compiled, so its source is not at hand.
        return names | arguments
    targets = [node for node in ast.walk(parsed(init)) if isinstance(node, ast.Attribute)]
    stored = {ast.unparse(node) for node in targets if isinstance(node.ctx, ast.Store)}
    return names | {name for name in arguments if f"self.{name}" in stored}


def members(cls: type) -> dict[str, Any]:
    """What a class adds to its public bases, or documents anew. A plain attribute has None."""
    if issubclass(cls, enum.Enum):
        return dict.fromkeys(cls.__members__)
    own = [base for base in cls.__mro__ if base.__module__.startswith("towercore")]
    found: dict[str, Any] = {name: None for base in own for name in attributes(base)}
    for base in reversed(own):
        found |= {name: getattr(value, "__func__", value) for name, value in vars(base).items()}
    inherited = {n for base in filter(is_public, own[1:]) for n in (*dir(base), *attributes(base))}
    inherited -= {
        n for n, value in vars(cls).items() if inspect.isfunction(value) and value.__doc__
    }
    return {
        name: value
        for name, value in sorted(found.items())
        if name not in inherited and (not name.startswith("_") or name in OPERATORS)
    }


def link(heading: str, text: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def class_entry(name: str, cls: type, headings: dict[Any, str]) -> Iterator[str]:
    """`headings` has the page's members so far, so that one that classes share is shown once."""
    bases = [base.__name__ for base in cls.__mro__[1:] if is_public(base)][:1]
    bases += [base.__name__ for base in BUILT_IN_ERRORS if issubclass(cls, base)]
    yield f"class `{name}{signature(cls) if is_constructed(cls) else ''}`" + (
        f", a subclass of `{'` and `'.join(bases)}`" if bases else ""
    )
    yield from as_markdown(cls.__doc__)
    plain, shared, sections = [], [], []
    for member, value in members(cls).items():
        is_property = isinstance(value, property | functools.cached_property)
        is_documented = inspect.isgetsetdescriptor(value) and value.__doc__
        if not (is_property or callable(value) or is_documented):
            plain.append(f"`{member}`")
        elif value in headings:
            shared.append(link(headings[value], f"`{member}`"))
        elif value.__doc__ or member not in OPERATORS:
            headings[value] = f"{cls.__name__}.{member}"
            sections.append(f"### {headings[value]}".replace("__", r"\_\_"))
            sections.append(f"`{member}{signature(value)}`" if callable(value) else "")
            sections += as_markdown(value.__doc__)
    if plain:
        yield f"Attributes: {', '.join(plain)}."
    if shared:
        yield f"It also has {', '.join(shared)}."
    yield from sections


def page(stem: str) -> str:
    suffix = "" if stem == "towercore" else f".{stem}"
    module = importlib.import_module(f"towercore{suffix}")
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    things = {name: thing for name, thing in things.items() if callable(thing)}
    others = [f"[{each}]({each}.md)" if each != stem else each for each in PAGES]
    # Anchors ignore case, so `Device` needs another heading than `device`.
    titles = {n: f"{n} (class)" if n != n.lower() and n.lower() in things else n for n in things}
    index = ", ".join(link(title, name) for name, title in titles.items())
    parts = [f"# Reference: tc{suffix}", " | ".join(others), INTRODUCTION, index]
    parts += as_markdown(module.__doc__)
    headings: dict[Any, str] = {}
    for name, thing in things.items():
        parts.append(f"## {titles[name]}")
        if isinstance(thing, type):
            parts += class_entry(f"tc{suffix}.{name}", thing, headings)
        else:
            parts += [f"`tc{suffix}.{name}{signature(thing)}`", *as_markdown(thing.__doc__)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    for stem in PAGES:
        (FOLDER / f"{stem}.md").write_text(page(stem))
