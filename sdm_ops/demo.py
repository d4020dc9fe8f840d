"""Keeps the imports of 0.1.0's docs working. The demo is in `sdm_ops.tools.demo`."""

import importlib
import sys

for _part in ("", ".model", ".server", ".train"):
    sys.modules[__name__ + _part] = importlib.import_module(f"sdm_ops.tools.demo{_part}")
