"""Finds the linear layers whose `.weight` a model reads itself, in place of calling them.

Such code would take FP8 values for the weight, or cast its activations to FP8. It is found in the
bytecode of the layer's ancestors, so it needs no trial input, and sees the branches not taken.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

_SET_UP = re.compile(r"init|reset|resize|tie_|load")  # methods that no forward runs
_HARMLESS = {"device", "shape", "size", "is_cuda", "is_meta", "ndim"}  # of the weight
_BASE_CLASSES = re.compile(r"builtins|torch\.|transformers\.(modeling_utils|generation|integ)")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _owners(code: CodeType) -> set[str | None]:
    """The attribute before each `.weight` that it reads, or None where there is none."""
    owners: set[str | None] = set()
    for inner in _nested(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            is_read = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "weight"
            is_harmless = after.opname.startswith("LOAD_") and after.argval in _HARMLESS
            if is_read and not is_harmless and before.argval != "self":
                owners.add(before.argval if before.opname == "LOAD_ATTR" else None)
    return owners


@functools.cache
def _read_by(module_type: type) -> frozenset[str]:
    """The names of the attributes whose weights the class may read."""
    classes = [c for c in module_type.__mro__ if not _BASE_CLASSES.match(c.__module__)]
    names: set[str] = set()
    for name, member in itertools.chain.from_iterable(vars(c).items() for c in classes):
        method = inspect.unwrap(getattr(member, "fget", member))
        if not inspect.isfunction(method) or _SET_UP.search(name):
            continue
        used = {name for code in _nested(method.__code__) for name in code.co_names}
        owners = _owners(method.__code__)
        helpers = filter(inspect.isfunction, map(method.__globals__.get, used))
        # A layer that is indexed, held in a variable or handed to a helper may be any one named.
        if None in owners or any(None in _owners(inspect.unwrap(f).__code__) for f in helpers):
            names |= used
        names |= {owner for owner in owners if owner}
    return frozenset(names)


def weight_is_read(model: nn.Module, name: str) -> bool:
    """Whether an ancestor of the layer `name` may read its weight."""
    path = name.split(".")
    attribute = next((part for part in reversed(path) if not part.isdigit()), None)
    ancestors: Any = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    return any(attribute in _read_by(ancestor.__class__) for ancestor in ancestors)
