"""Write `api.md`, beside this file, from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning_spectral
from lightning_spectral import analysis, functional, nn, operators, recipes
from lightning_spectral.integrations import transformers
from lightning_spectral.operators.base import Operator

PACKAGES = (lightning_spectral, functional, analysis, nn, operators, transformers)
WIDTH = 120


def get_own_docstring(item: Any) -> str:
    # `inspect.getdoc` would inherit torch's text, which changes with its version.
    return inspect.cleandoc(item.__doc__ or "").replace("``", "`")


def format_signature(name: str, item: Any) -> str:
    """The signature of ``item``, without annotations, whose ``repr`` differs between Python versions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def convert_to_markdown(docstring: str) -> str:
    """Google-style sections as lists, and examples as code. Other indented text is a code block already."""

    def format_section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title in ("Args", "Attributes", "Raises"):
            body = re.sub(r"(?m)^(\w+):", r"- `\1`:", body).replace("\n    ", "\n  ")
        return f"**{'Arguments' if title == 'Args' else title}**\n\n{body}"

    text = re.sub(r"(?m)^(Args|Attributes|Returns|Raises|Example):((?:\n+    .*)+)", format_section, docstring)
    return re.sub(r"(?m)^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", text)


def render_members(owner: type) -> Iterator[str]:
    for name in vars(owner):
        member = getattr(owner, name)
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            yield f"#### `{owner.__name__}.{name if isinstance(member, property) else format_signature(name, member)}`"
            yield convert_to_markdown(get_own_docstring(member))


def render_entry(name: str, item: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not (inspect.isclass(item) and issubclass(item, Exception)):
        yield f"```text\n{textwrap.fill(format_signature(name, item), WIDTH, subsequent_indent='    ')}\n```"
    yield convert_to_markdown(get_own_docstring(item))
    # An operator's methods are for the callbacks. Users only construct one.
    if inspect.isclass(item) and not issubclass(item, Operator):
        yield from render_members(item)


def render_page() -> str:
    blocks = ["# API reference", "`python docs/write_api.py` writes this page from the docstrings."]
    package_by_name: dict[str, Any] = {}
    for package in PACKAGES:
        names = [name for name in package.__all__ if package_by_name.setdefault(name, package) is package]
        blocks += [f"## `{package.__name__}`", ", ".join(f"[`{name}`](#{name.lower()})" for name in names)]
        blocks += [block for name in names for block in render_entry(name, getattr(package, name))]
    rows = [f"| `{name}` | {get_own_docstring(getattr(recipes, name)).splitlines()[0]} |" for name in recipes.__all__]
    table = "\n".join(["| name | what it is |", "| --- | --- |", *rows])
    blocks += [f"## `{recipes.__name__}`", get_own_docstring(recipes), table]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page(), encoding="utf-8", newline="\n")
