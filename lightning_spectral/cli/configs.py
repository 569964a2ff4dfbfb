"""Finding the YAML configs that ship with the package."""

import re
from pathlib import Path

DEMO = "digits"
_RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes" / "configs"
_NO_BREAK_SPACE_AS_SYNTAX = re.compile(r"[ -]*([\w.]+:)?\xa0\s*[^\s#]")


def find_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPE_DIRECTORY.glob("*.yaml"))}


def format_recipe_list() -> str:
    """Each recipe's name beside the comment on the first line of its file."""
    comments = {name: path.read_text("utf-8").splitlines()[0] for name, path in find_recipes().items()}
    return "\n".join(f"  {name:<20}{comment.removeprefix('# ')}" for name, comment in comments.items())


def find_config(name: str) -> Path:
    """The file called ``name``, or else the recipe."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        _raise_on_no_break_spaces(path)
        return path
    if recipe := find_recipes().get(name.removesuffix(".yaml")):
        return recipe
    raise FileNotFoundError(f"--config {name} is neither a file nor a recipe ({', '.join(find_recipes())}).")


def _raise_on_no_break_spaces(path: Path) -> None:
    """Text copied from a web page has them, and YAML parses them as letters. A pipe can be read only once."""
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
    for line_number, line in enumerate(lines, 1):
        if _NO_BREAK_SPACE_AS_SYNTAX.match(line):
            raise ValueError(f"{path}, line {line_number}: a no-break space is not YAML whitespace. Use a space.")
