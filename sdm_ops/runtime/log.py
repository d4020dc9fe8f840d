"""The package's logger. `SDM_OPS_LOG=1` sends each plan and compile to standard error."""

import logging
import os

logger = logging.getLogger("sdm_ops")

if os.environ.get("SDM_OPS_LOG") == "1":
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("sdm_ops: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
