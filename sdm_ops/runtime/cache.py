"""The disk cache of compiled kernels, which many processes may share."""

import base64
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .driver import cuda_core
from .log import logger

_FORMAT = 2
_DIGEST_BYTES = hashlib.sha256().digest_size


class Binary(NamedTuple):
    """A compiled kernel."""

    cubin: bytes
    shared_bytes: int  # the dynamic shared memory that the kernel itself asks for
    listings: dict[str, str]  # what the compiler had to say, for `sdm-ops inspect`


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sdm_ops")
    return Path(os.path.expanduser(os.environ.get("SDM_OPS_CACHE_DIR") or default))


def _encode(binary: Binary) -> bytes:
    """Starts with a digest of the rest, by which a damaged file is known."""
    payload = json.dumps([base64.b64encode(binary.cubin).decode(), *binary[1:]]).encode()
    return hashlib.sha256(payload).digest() + payload


def _decode(stored: bytes) -> Binary | None:
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    cubin, shared_bytes, listings = json.loads(payload)
    return Binary(base64.b64decode(cubin), shared_bytes, listings)


def cached(title: str, key: str, compile: Callable[[], Binary]) -> Binary:
    """`key` holds all that shapes the result. A damaged or unwritable cache costs a compile."""
    open_cache = cuda_core().utils.FileStreamProgramCache
    key = f"{_FORMAT} {key}"
    with contextlib.suppress(OSError):
        if binary := _decode(open_cache(cache_directory()).get(key, b"")):
            logger.debug("read from the cache: %s", title)
            return binary

    began = time.perf_counter()
    binary = compile()
    logger.debug("compiled in %.2f s: %s", time.perf_counter() - began, title)
    with contextlib.suppress(OSError):
        open_cache(cache_directory())[key] = _encode(binary)
    return binary
