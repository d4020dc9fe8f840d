"""Our rewrites of Inductor's graphs: their switch, and their part in the key of its caches."""

import functools
import hashlib
import os
from pathlib import Path

from . import torch_internals


def fusion_is_on() -> bool:
    return os.environ.get("SDM_OPS_FUSE") != "0"


@functools.cache
def _package_digest() -> str:
    """A cached graph holds our rewrites, gradient formulas and helper ops as they then were."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def prepare_for_compiling() -> None:
    """Each op calls this when it is traced, which is before Inductor looks in its caches."""
    torch_internals.hand_rewrites_to_inductor()
    torch_internals.add_to_inductor_cache_key("sdm_ops", f"{_package_digest()} {fusion_is_on()}")
