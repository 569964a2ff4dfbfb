"""Formatting an error as one line. jsonargparse reports a tree of every type that it tried."""

import re

from lightning_spectral.nn.patterns import format_class_name

_KEY = re.compile(r'Parser key "(.*)":')
_IGNORED_LINES = re.compile(
    r"Does not validate against any|Subtypes: |Errors:|Given value type: |Problem with given class_path"
    r"|Expected a <class 'NoneType'>|Expected a path but|Not a valid subclass of|Subclass types expect"
    r"|a class path \(str\)|a dict (with|without) "
)
_SUBSTITUTIONS = {
    r"<class '(collections\.abc\.Sequence|list|tuple)'>": "list such as [1, 2]",
    r"a <class 'int'>": "an integer",
    r"<class '(?:\w+\.)*_*(\w+)'>": r"\1",
    r"(?:a )?typing\.Literal\[(.*?)\]": r"one of [\1]",
    r"Expected a dot import path string: (\S+)": r"no class is called \1. Give a known name or its full import path",
    r'in "<unicode string>", ': "at ",
    r"character that cannot start any token": "a tab, a backtick or another character that YAML forbids here",
    r"^Unexpected config:\s*$": "The config is empty.",
}


def get_public_name(value: object) -> str:
    """The name of the class of ``value``, without the underscore of a private class."""
    return format_class_name(type(value)).lstrip("_")


def format_error(error: BaseException) -> str:
    keys: list[str] = []
    reasons: list[str] = []
    given_value = ""
    for line in str(error).splitlines():
        line = line.strip().removeprefix("- ")
        if key := _KEY.fullmatch(line):
            keys.append(key[1])
        elif line.startswith("Given value: "):
            given_value = given_value or line.removeprefix("Given value: ")
        elif line and not _IGNORED_LINES.match(line):
            reasons.append(line)
    expected = [reason.removeprefix("Expected ") for reason in reasons if reason.startswith("Expected ")]
    if (
        given_value
        and len(expected) == len(reasons) > 0
        and not given_value.startswith(("NestedArg", "Namespace", "[Namespace"))
    ):
        reasons = [f"Expected {' or '.join(dict.fromkeys(expected))}. Got value: {given_value}"]
    message = " ".join(dict.fromkeys(reasons)) or " ".join(str(error).split()) or get_public_name(error)
    for pattern, replacement in _SUBSTITUTIONS.items():
        message = re.sub(pattern, replacement, message)
    return f"{'.'.join(keys)}: {message}" if keys else message
