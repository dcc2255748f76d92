"""Logging, for the user's process and for servers.

Code that can run in the user's process logs to `logger`. It has its own handler because absl's
would configure the root logger, and so disable the user's later `logging.basicConfig`. Code that
runs only in servers and workers logs through absl.
"""

import datetime
import json
import logging

logger = logging.getLogger("pathways_plugin")

if not logger.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("pathways: %(message)s"))
    logger.addHandler(_handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def set_up_server(as_json: bool, level: str) -> None:
    """Sends a server's or a worker's logs to standard error."""
    from absl import flags
    from absl import logging as absl_logging

    flags.FLAGS.mark_as_parsed()  # Or absl warns that its flags are not parsed.
    absl_logger = absl_logging.get_absl_logger()
    handler: logging.Handler = absl_logging.get_absl_handler()
    if as_json:
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonLines())
        logging.root.addHandler(handler)
        logging.captureWarnings(True)
        logger.handlers = [handler]
    absl_logger.addHandler(handler)
    absl_logger.propagate = False  # Leaves JAX's own loggers at their level.
    absl_logger.setLevel(level)


class _JsonLines(logging.Formatter):
    """Writes the fields that Google Cloud Logging reads from a container's output."""

    def format(self, record: logging.LogRecord) -> str:
        levels = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO)
        level = next((level for level in levels if record.levelno >= level), logging.DEBUG)
        return json.dumps(
            {
                "severity": logging.getLevelName(level),
                "message": super().format(record),
                "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(),
            }
        )
