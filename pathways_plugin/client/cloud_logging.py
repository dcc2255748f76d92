"""Sends this process's Python logs to Google Cloud Logging as well as wherever they go now.

Records are copied as they are made. A handler on the root logger would disable the program's later
`logging.basicConfig`. Looking for credentials can take seconds, so it happens on a thread.
"""

import atexit
import contextlib
import functools
import logging
import queue
import threading
from typing import Any

from pathways_plugin.common import config, threads
from pathways_plugin.common.logs import logger

_MAX_WAITING_RECORDS = 10_000
_EXIT_SECONDS = 5.0
_SENDERS = ("google.", "urllib3", "grpc")  # Sending their logs would make more logs, in a loop.


@functools.cache
def start() -> None:
    records: queue.Queue[logging.LogRecord | None] = queue.Queue(_MAX_WAITING_RECORDS)
    make_record = logging.getLogRecordFactory()
    connected, failed = threading.Event(), threading.Event()

    def make_and_copy(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if not failed.is_set() and record.name and not record.name.startswith(_SENDERS):
            with contextlib.suppress(queue.Full):
                records.put_nowait(record)
        return record

    def send() -> None:
        try:
            handler = _open_handler()
        except Exception as error:
            failed.set()
            advice = "(set GOOGLE_APPLICATION_CREDENTIALS)"
            if isinstance(error, ImportError):
                advice = "(pip install google-cloud-logging)"
            logger.warning(
                "%s is set, but logs stay here: %s %s", config.CLOUD_LOGGING, error, advice
            )
            return
        connected.set()
        for record in iter(records.get, None):
            with contextlib.suppress(Exception):  # The program's own handlers report a bad format.
                handler.handle(record)
        handler.flush()

    def finish() -> None:
        if connected.is_set():
            with contextlib.suppress(queue.Full):
                records.put(None, timeout=_EXIT_SECONDS)
            sender.join(_EXIT_SECONDS)

    logging.setLogRecordFactory(make_and_copy)
    sender = threads.start("pathways-cloud-logging", send, on_failure=failed.set)
    atexit.register(finish)


def _open_handler() -> Any:
    from google.cloud import logging as cloud

    return cloud.handlers.CloudLoggingHandler(cloud.Client())
