"""The server's logs, on standard error."""

import datetime
import json
import logging

from absl import flags
from absl import logging as absl_logging


def to_stderr(as_json: bool, level: str) -> None:
    flags.FLAGS.mark_as_parsed()  # Or absl warns that they are not.
    logger = absl_logging.get_absl_logger()
    handler: logging.Handler = absl_logging.get_absl_handler()
    if as_json:
        handler = logging.StreamHandler()
        handler.setFormatter(_JsonLines())
        logging.root.addHandler(handler)
        logging.captureWarnings(True)
    logger.addHandler(handler)
    logger.propagate = False  # Leaves JAX's own loggers at their level.
    logger.setLevel(level)


class _JsonLines(logging.Formatter):
    """With the fields that Google Cloud Logging reads from a container's output."""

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
