"""Unpickling without running code: PyTorch's restricted unpickler, with placeholders for the classes that it rejects.

That unpickler reads only protocol 2, and fills only plain lists and dictionaries, so each pickle is translated first.
It is still the only interpreter: an error in the translation can make a file unreadable, but cannot run code.
"""

import io
import pickle
import pickletools
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any, Self, override

import torch
from torch import _weights_only_unpickler as restricted


class PickledObject:
    """Replaces each class or function that PyTorch does not list as safe, and records the data passed to it."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object) -> Self:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: object) -> None:
        self.state = state


class _PlainDict:
    """Replaces ``defaultdict``, ``AttributeDict`` and other classes that are filled like a dictionary."""

    def __new__(cls, *arguments: object) -> Any:
        mapping: OrderedDict[Any, Any] = OrderedDict()
        vars(mapping)["arguments"] = arguments
        return mapping


class _PlainList:
    """Replaces ``deque`` and other classes that are filled like a list."""

    def __new__(cls, items: Any = (), maxlen: int | None = None) -> Any:
        return list(items)


class Unpickler(restricted.Unpickler):
    """Reads protocols 2 to 5. An object that only code could rebuild becomes a ``PickledObject``."""

    def __init__(self, file: IO[bytes]) -> None:
        translator = _Translator()
        super().__init__(io.BytesIO(translator.translate(file.read())), encoding="utf-8")
        safe_names = restricted._get_allowed_globals().keys() | restricted._get_user_allowed_globals().keys()
        self._placeholders: list[Any] = [
            (placeholder, name) for name, placeholder in translator.placeholders.items() if name not in safe_names
        ]

    @override
    def load(self) -> Any:
        with torch.serialization.safe_globals(self._placeholders):
            return super().load()


@dataclass
class _Global:
    """A class or function on the stack, or the result of calling it."""

    name: str


_MARK = object()
_MAX_NAME_LENGTH = 512
_STRINGS = ("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8")
_BYTES = ("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8")
_FILLED_TYPES = {"APPEND": _PlainList, "APPENDS": _PlainList, "SETITEM": _PlainDict, "SETITEMS": _PlainDict}
_RETURNS_FIRST_OPERAND = (*_FILLED_TYPES, "BUILD", "REDUCE", "NEWOBJ", "NEWOBJ_EX")
# A set becomes a list and a frozenset a tuple, since the unpickler cannot fill a set.
_REPLACEMENTS = {
    "PROTO": pickle.PROTO + b"\x02",
    "FRAME": b"",
    "READONLY_BUFFER": b"",
    "EMPTY_SET": pickle.EMPTY_LIST,
    "ADDITEMS": pickle.APPENDS,
    "FROZENSET": pickle.TUPLE,
    "NEWOBJ_EX": pickle.TUPLE2 + pickle.NEWOBJ,
}


class _Translator:
    """Rewrites a pickle in protocol 2. Its stack and memo hold names, globals and None for any other value.

    Attributes:
        placeholders: For each global's name, the class that can replace it.
    """

    def __init__(self) -> None:
        self.placeholders: dict[str, type] = {}
        self._stack: list[Any] = []
        self._memo: dict[int, Any] = {}
        self._output: list[bytes] = []

    def translate(self, data: bytes) -> bytes:
        stream = io.BytesIO(data)
        for opcode, argument, start in pickletools.genops(stream):
            if code := self._translate_opcode(opcode, argument, data[start : stream.tell()]):
                self._output.append(code)
        return b"".join(self._output)

    def _translate_opcode(self, opcode: pickletools.OpcodeInfo, argument: Any, code: bytes) -> bytes:
        name, stack, memo = opcode.name, self._stack, self._memo
        # Short strings are repeated instead of memoized, so that STACK_GLOBAL can remove its two from the output.
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            index = len(memo) if argument is None else argument
            memo[index] = stack[-1]
            return b"" if isinstance(stack[-1], str) else pickle.LONG_BINPUT + index.to_bytes(4, "little")
        if name in _STRINGS:
            stack.append(argument if len(argument) <= _MAX_NAME_LENGTH else None)
            return _encode_string(argument)
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
            return _encode_string(stack[-1]) if isinstance(stack[-1], str) else code
        operands = self._pop_operands(opcode)
        if name == "STACK_GLOBAL":
            del self._output[-2:]
            return self._push_global(pickle.GLOBAL + "{}\n{}\n".format(*operands).encode())
        if name == "GLOBAL":
            return self._push_global(code)

        target = operands[0] if name in _RETURNS_FIRST_OPERAND else None
        stack += [_MARK if name == "MARK" else target] * len(opcode.stack_after)
        if isinstance(target, _Global) and name in _FILLED_TYPES:
            self.placeholders[target.name] = _FILLED_TYPES[name]
        if isinstance(target, _Global) and name == "BUILD" and self.placeholders[target.name] is _PlainList:
            return pickle.APPEND  # A plain list has no attributes, so they become its last item.
        if name in _BYTES:
            arguments = _encode_string(argument.decode("latin1")) + _encode_string("latin1") + pickle.TUPLE2
            return pickle.GLOBAL + b"_codecs\nencode\n" + arguments + pickle.REDUCE
        return _REPLACEMENTS.get(name, code)

    def _pop_operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        """Pop all that ``opcode`` takes from the stack, and return those that are not after a mark."""
        count = len(opcode.stack_before)
        if pickletools.markobject in opcode.stack_before:
            count = opcode.stack_before.index(pickletools.markobject)
            while self._stack.pop() is not _MARK:
                pass
        return [self._stack.pop() for _ in range(count)][::-1]

    def _push_global(self, code: bytes) -> bytes:
        if code[1:].partition(b"\n")[0].decode() in restricted._blocklisted_modules:
            code = pickle.GLOBAL + b"blocked." + code[1:]  # The unpickler refuses even a placeholder for these names.
        (name,) = restricted.get_globals_in_pkl(io.BytesIO(code + pickle.STOP))
        self.placeholders.setdefault(name, _PlainDict if name.lower().endswith("dict") else PickledObject)
        self._stack.append(_Global(name))
        return code


def _encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
