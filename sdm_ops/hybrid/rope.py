"""Rotary position embedding (RoPE), with the scalings that extend a model's context."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEFAULTS = {"rope_type": "default", "rope_theta": 10000.0}
_TRAINED_LENGTH = "original_max_position_embeddings"
# For each type, the parameters that must be positive numbers, and those that it may also have.
_REQUIRED = {
    "default": ["rope_theta"],
    "linear": ["rope_theta", "factor"],
    "llama3": ["rope_theta", "factor", "low_freq_factor", "high_freq_factor", _TRAINED_LENGTH],
    "yarn": ["rope_theta", "factor", _TRAINED_LENGTH],
}
_OPTIONAL = {
    "yarn": ["attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"]
}
_ALWAYS_ALLOWED = ["rope_type", "type", "partial_rotary_factor", _TRAINED_LENGTH]


def unmet_expectation(parameters: dict[str, Any]) -> str | None:
    """What is wrong with a config's `rope_parameters`, in words for an error message."""
    kind = parameters["rope_type"]
    if kind not in _REQUIRED or parameters.get("type", kind) != kind:
        return f"with a rope_type among {list(_REQUIRED)}"
    if parameters.get("partial_rotary_factor", 1) != 1:
        return "with a partial_rotary_factor of 1"
    for name in _REQUIRED[kind]:
        if not (isinstance(value := parameters.get(name), int | float) and value > 0):
            return f"with a positive {name}"
    if kind == "llama3" and parameters["high_freq_factor"] <= parameters["low_freq_factor"]:
        return "with a high_freq_factor above its low_freq_factor"
    unknown = parameters.keys() - {*_REQUIRED[kind], *_OPTIONAL.get(kind, []), *_ALWAYS_ALLOWED}
    return f"without {sorted(unknown)}, which the type {kind!r} does not use" if unknown else None


def _yarn_share(parameters: dict[str, Any], pairs: Tensor) -> Tensor:
    """It rises from the pair that turns `beta_fast` times in the trained length to `beta_slow`."""

    def pair_that_turns(times: float) -> float:
        wavelength = parameters[_TRAINED_LENGTH] / times
        return len(pairs) * math.log(wavelength / math.tau) / math.log(parameters["rope_theta"])

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
    return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)


def _frequencies(parameters: dict[str, Any], half: int, device: torch.device) -> Tensor:
    """Each scaling mixes a pair's frequency with the same one slowed down by `factor`."""
    pairs = torch.arange(half, device=device, dtype=torch.float32)
    plain, kind = parameters["rope_theta"] ** -(pairs / half), parameters["rope_type"]
    if kind == "default":
        return plain
    slowed = plain / parameters["factor"]
    if kind == "linear":
        return slowed
    if kind == "yarn":
        return plain.lerp(slowed, _yarn_share(parameters, pairs))
    turns = plain * parameters[_TRAINED_LENGTH] / math.tau
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return plain.lerp(slowed, ((many - turns) / (many - few)).clamp(0, 1))


def _yarn_gain(parameters: dict[str, Any]) -> float:
    """YaRN also lengthens queries and keys, which sharpens the softmax."""
    if (given := parameters.get("attention_factor")) is not None:
        return given
    step = 0.1 * math.log(max(parameters["factor"], 1))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return (1 + above * step) / (1 + below * step) if above and below else 1 + step


class Rotation(NamedTuple):
    """It pairs each value of a head's first half with one of its second: `[B, T, 1, half]`."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, head_dim: int, parameters: dict[str, Any]) -> "Rotation":
        frequencies = _frequencies(parameters, head_dim // 2, positions.device)
        angles = positions[..., None, None] * frequencies
        if parameters["rope_type"] != "yarn":
            return cls(angles.cos(), angles.sin())
        gain = _yarn_gain(parameters)
        return cls(gain * angles.cos(), gain * angles.sin())

    def apply(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        rotated = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return torch.cat(rotated, -1).to(x.dtype)
