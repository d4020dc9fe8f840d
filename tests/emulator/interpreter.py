"""Mends the faults of Triton's interpreter that our kernels would meet."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def _convert_float(data, source, target, rounding):
    """Triton's interpreter truncates where the hardware rounds."""
    types = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    types[tl.float8e4nv] = torch.float8_e4m3fn
    values = torch.from_numpy(np.array(data).reshape(-1)).view(types[source]).to(types[target])
    bits = values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
    return bits.reshape(data.shape)


def _dot(builder, a, b, *rest, original=interpreter.InterpreterBuilder.create_dot):
    """The interpreter would multiply the raw bits of bfloat16."""
    wide = (
        builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b)
    )
    return original(builder, *wide, *rest)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Lets loops have run-time bounds under NumPy 2.4."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _once_for_each_module(patch_language):
    """The interpreter would patch all of the language again at each call within a kernel."""
    scopes = {}

    def patch(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    return patch


@contextlib.contextmanager
def mended_interpreter():
    """For one launch."""
    # The interpreter spends much of its time on overflow checks, whose results it then drops.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter, "_convert_float", _convert_float),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        mock.patch.object(
            interpreter, "_patch_lang", _once_for_each_module(interpreter._patch_lang)
        ),
    ):
        yield
