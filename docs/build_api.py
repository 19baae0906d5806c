"""Writes docs/api.md from the docstrings: python docs/build_api.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorae
import tensorae.plot
import tensorae.represent

PAGE = Path(__file__).with_name("api.md")
SECTION = re.compile(r"^(\w+)\n-{3,}\n", re.MULTILINE)


def signature(item: Any) -> str:
    parameters = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def prose(text: str) -> str:
    return " ".join(text.replace("``", "`").split())


def described(item: Any) -> Iterator[str]:
    """Paragraphs, and a list for each section of a numpydoc docstring."""
    opening, *sections = SECTION.split(inspect.getdoc(item) or "")
    yield from map(prose, opening.strip().split("\n\n"))
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = []
        for head, text in re.findall(r"^(\S.*)\n?((?: +.*\n?)*)", body, re.MULTILINE):
            name, _, kind = head.partition(" : ")
            entries.append(
                f"- `{name}`{f' ({kind})' * bool(kind)}{f': {prose(text)}' * bool(text)}"
            )
        yield f"**{title}**\n\n" + "\n".join(entries)


def methods(kind: type) -> Iterator[str]:
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        is_ours = method.__module__.startswith("tensorae") and method.__doc__
        if is_ours and not name.startswith("_"):
            summary = SECTION.split(inspect.getdoc(method))[0]
            yield f"- `{name}{signature(method)}`: {prose(summary)}"


def blocks() -> Iterator[str]:
    yield "# API reference\n\n`python docs/build_api.py` builds this page from the docstrings."
    for module in tensorae, tensorae.represent, tensorae.plot:
        yield f"## `{module.__name__}`"
        for name in module.__all__:
            if callable(item := getattr(module, name)):
                yield f"### {name}\n\n`{name}{signature(item)}`"
                yield from described(item)
                if inspect.isclass(item):
                    yield "**Methods**\n\n" + "\n".join(methods(item))


def page() -> str:
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
