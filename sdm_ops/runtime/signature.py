"""Reads a CUDA kernel's parameters from its source, and checks and packs arguments for them.

| Parameter                | Argument                                         |
|--------------------------|--------------------------------------------------|
| `int`, `unsigned`, `i64` | An int that fits, or a bool                      |
| `float`                  | A float                                          |
| `T*`                     | A `TensorSpec` of T, or None                     |
| `Strided<T, N>`          | The same, with N or more dimensions              |
| `Several<T, N>`          | A sequence of N of them, with N from its Config  |
| `TENSOR_MAP`             | A `TensorMapSpec`, or None                       |
| `TENSOR_MAPS<N>`         | A sequence of N of those                         |
| A struct of any of these | A NamedTuple with the same fields, in that order |

A table of records, such as `TokenInfo*`, is any tensor of 4-byte elements.
"""

import functools
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .plan import Holes
from .sizes import round_up
from .sources import expand_includes
from .tma import TENSOR_MAP_BYTES, TensorMapSpec

C_TYPES: dict[Any, str] = {
    torch.float32: "float",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.bool: "bool",
    torch.int32: "int",
    torch.int64: "i64",
}
_DTYPES = {name: dtype for dtype, name in C_TYPES.items()}
_RECORD_DTYPES = (torch.int32, torch.float32)
_SCALAR_FORMATS = {"int": "i", "unsigned": "I", "i64": "q", "float": "f"}
_WORD = 8
_COMMA_OUTSIDE_BRACKETS = r",(?![^<]*>)"


class Packing:
    """A launch's arguments, while they are being packed."""

    __slots__ = ("data", "holes", "tensor_maps")

    def __init__(
        self, data: bytearray, holes: Holes, tensor_maps: dict[int, TensorMapSpec]
    ) -> None:
        self.data = data
        self.holes = holes
        self.tensor_maps = tensor_maps


class _Scalar:
    def __init__(self, offset: int, format: str) -> None:
        self.offset = offset
        self.format = struct.Struct(format)
        self.size = self.format.size

    def pack(self, value: Any, packing: Packing) -> None:
        self.format.pack_into(packing.data, self.offset, value)


class _Tensor:
    """An address, and then `rank` strides."""

    def __init__(self, offset: int, dtypes: tuple[torch.dtype, ...], rank: int) -> None:
        self.offset = offset
        self.word = offset // _WORD
        self.dtypes = dtypes
        self.rank = rank
        self.strides = struct.Struct(f"{rank}q")
        self.size = _WORD + self.strides.size

    def pack(self, value: Any, packing: Packing) -> None:
        word = self.word
        if value is None:
            packing.holes.pop(word, None)
            return
        if value.dtype not in self.dtypes:
            raise TypeError(f"it points to {self.dtypes[0]}")
        packing.holes[word] = (word, value.buffer, value.offset)
        if self.rank:
            self.strides.pack_into(packing.data, self.offset + _WORD, *value.strides[: self.rank])


class _TensorMap:
    size = TENSOR_MAP_BYTES

    def __init__(self, offset: int) -> None:
        self.offset = offset

    def pack(self, value: Any, packing: Packing) -> None:
        if type(value) is TensorMapSpec:
            packing.tensor_maps[self.offset] = value
        elif value is not None:
            raise TypeError("it is a tensor map")


class _Several:
    """An array of `count` parameters, each as `make` gives it for an offset."""

    def __init__(
        self, offset: int, make: Callable[[int], _Tensor | _TensorMap], count: int
    ) -> None:
        item_size = make(offset).size
        self.offset = offset
        self.size = count * item_size
        self.items = [make(offset + i * item_size) for i in range(count)]

    def pack(self, values: Any, packing: Packing) -> None:
        for item, value in zip(self.items, values, strict=True):
            item.pack(value, packing)


class _Struct:
    def __init__(self, offset: int, fields: dict[str, "_Parameter"]) -> None:
        self.offset = offset
        self.names = tuple(fields)
        self.fields = list(fields.values())
        last = self.fields[-1]
        self.size: int = round_up(
            last.offset + last.size - offset, max(map(_alignment, self.fields))
        )

    def pack(self, value: Any, packing: Packing) -> None:
        if value._fields != self.names:
            raise TypeError(f"its fields are {self.names}")
        for field, item in zip(self.fields, value, strict=True):
            field.pack(item, packing)


_Parameter = _Scalar | _Tensor | _Several | _TensorMap | _Struct


def _alignment(field: _Parameter) -> int:
    return min(field.size, _WORD)


@functools.cache
def _code(path: str) -> str:
    return re.sub(r"//.*|Config::", "", expand_includes(path))


@functools.cache
def _declarations(path: str, name: str) -> dict[str, str]:
    """Each parameter's type, by name, without its qualifiers."""
    found = re.search(rf"\nKERNEL\(.*\)\n{name}\(([^)]*)\)", _code(path))
    if found is None:
        raise TypeError(f"sdm_ops: {path} has no kernel named {name}")
    unqualified = re.sub(r"\b(const|__restrict__)\b", "", found[1])
    parameters = re.split(_COMMA_OUTSIDE_BRACKETS, unqualified)
    pairs = (parameter.rsplit(None, 1) for parameter in parameters)
    return {parameter: "".join(c_type.split()) for c_type, parameter in pairs}


@functools.cache
def _struct_fields(path: str, name: str) -> dict[str, str]:
    """Each field's type, by name. The fields stand before any method or blank line."""
    found = re.search(rf"\nstruct {name} \{{((?:\n[^\n(){{}}]+;[ ]*)+)", _code(path))
    if found is None:
        raise TypeError(f"sdm_ops: a kernel's parameter cannot be a {name}")
    fields: dict[str, str] = {}
    for declaration in re.sub(r"\bconst\b", "", found[1]).split(";")[:-1]:
        first, *others = re.split(_COMMA_OUTSIDE_BRACKETS, declaration)
        c_type, first_name = first.rsplit(None, 1)
        fields |= {field.strip(): "".join(c_type.split()) for field in (first_name, *others)}
    return fields


def _struct(path: str, name: str, offset: int, settings: Mapping[str, Any]) -> _Struct:
    fields, end = {}, offset
    for field, c_type in _struct_fields(path, name).items():
        alignment = _alignment(_parameter(path, c_type, offset, settings))
        fields[field] = _parameter(path, c_type, round_up(end, alignment), settings)
        end = fields[field].offset + fields[field].size
    return _Struct(offset, fields)


def _parameter(path: str, c_type: str, offset: int, settings: Mapping[str, Any]) -> _Parameter:
    if c_type in _SCALAR_FORMATS:
        return _Scalar(offset, _SCALAR_FORMATS[c_type])
    if c_type == "TENSOR_MAP":
        return _TensorMap(offset)
    if several := re.fullmatch(r"Several<(\w+),(\w+)>", c_type):
        address = functools.partial(_Tensor, dtypes=(settings[several[1]],), rank=0)
        return _Several(offset, address, settings[several[2]])
    if maps := re.fullmatch(r"TENSOR_MAPS<(\w+)>", c_type):
        return _Several(offset, _TensorMap, settings[maps[1]])
    if tensor := re.fullmatch(r"Strided<(\w+),(\d)>|(.*)\*", c_type):
        element = tensor[1] or tensor[3]
        dtype = settings.get(element) or _DTYPES.get(element)
        return _Tensor(offset, (dtype,) if dtype else _RECORD_DTYPES, int(tensor[2] or 0))
    return _struct(path, c_type, offset, settings)


class Signature:
    """In the packed form, each parameter starts on a word of 8 bytes."""

    def __init__(self, path: str, name: str, settings: Mapping[str, Any]) -> None:
        self.name = name
        self.declarations = _declarations(path, name)
        self.parameters: dict[str, _Parameter] = {}
        self.size = 0
        for parameter, c_type in self.declarations.items():
            self.parameters[parameter] = _parameter(path, c_type, self.size, settings)
            self.size += round_up(self.parameters[parameter].size, _WORD)

    def mismatch(self, arguments: Mapping[str, Any]) -> TypeError:
        missing = sorted(self.parameters.keys() - arguments.keys())
        unknown = sorted(arguments.keys() - self.parameters.keys())
        return TypeError(f"sdm_ops: kernel {self.name} lacks {missing}, and has no {unknown}")

    def pack(self, arguments: Mapping[str, Any], packing: Packing) -> None:
        parameters = self.parameters
        try:
            for name, value in arguments.items():
                parameters[name].pack(value, packing)
        except (AttributeError, KeyError, OverflowError, TypeError, struct.error) as error:
            declared = f"{self.declarations.get(name, 'no parameter')} {name}"
            message = f"sdm_ops: kernel {self.name} takes {declared}, got {value!r}: {error}"
            raise TypeError(message) from None
