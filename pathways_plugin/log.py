"""The logger for the user's process. The server logs through absl instead.

It has its own handler because absl's would configure the root logger, and so disable the user's
later `logging.basicConfig`.
"""

import logging

logger = logging.getLogger("pathways_plugin")

if not logger.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("pathways: %(message)s"))
    logger.addHandler(_handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
