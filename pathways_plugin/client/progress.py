"""One bar on the terminal for a slow upload or download, redrawn in place and erased at its end.

The patches say how large each transfer is. The server says how many bytes of uploads have arrived,
and those are credited to the uploads in their order. monitor.py asks it, and calls `redraw`.
"""

import atexit
import collections
import contextlib
import contextvars
import logging
import math
import os
import threading
import time
from collections.abc import Iterator

from pathways_plugin.common.logs import logger
from pathways_plugin.transfers.client import TransferStream

_MIB = 2**20
# A bar appears once one transfer has run for this long, and has as long to go. So a training loop's
# batches get none, however many of them are waiting.
_SLOW_SECONDS = 1.0
# A bar goes this long before its transfer's end, at which the program is likely to print.
_LAST_SECONDS = 0.5
# Uploads with no longer a pause, and no step, between them make one transfer, whose total grows.
_PAUSE_SECONDS = 0.25
_RATE_SECONDS = 5.0  # The rate is the average over this long.
_BAR_CELLS = 20

# Set within a call whose size has been given, so that the calls which it makes are not added again.
_upload = contextvars.ContextVar["Transfer | None"]("upload", default=None)
_download = contextvars.ContextVar["Transfer | None"]("download", default=None)


class Transfer:
    def __init__(self, verb: str, total: int, step: int = 0) -> None:
        self.verb, self.total, self.done, self.step = verb, total, 0, step
        self.calls = 0  # How many of the program's calls are still sending it.
        self.is_quiet = False  # No call has touched it since the server's last answer.
        self.grew_at = self.last_call_ended = -math.inf
        self.stream: TransferStream | None = None  # That of a download, while it is being read.
        self.text, self.shown_until = "", -math.inf
        self._samples = collections.deque[tuple[float, int]]()

    def sample(self, now: float, done: int) -> None:
        samples, done = self._samples, min(done, self.total)
        samples.append((now, done))
        while len(samples) > 2 and now - samples[1][0] >= _RATE_SECONDS:
            samples.popleft()
        seconds = now - samples[0][0]
        rate = (done - samples[0][1]) / seconds if seconds else 0.0
        left = (self.total - done) / rate if rate else math.inf
        is_growing = now - self.grew_at < 2 * _SLOW_SECONDS
        is_slow = rate > 0 and seconds >= _SLOW_SECONDS and (is_growing or left > _SLOW_SECONDS)
        if now < self.shown_until or (is_slow and self.total >= _MIB):
            self.text = self._describe(done, rate, left)
            # The next answer may come only after the end, as it waits behind the upload's bytes.
            self.shown_until = math.inf if is_growing else now + left - _LAST_SECONDS

    def is_continued_at(self, step: int, now: float) -> bool:
        return step == self.step and (self.calls > 0 or now - self.last_call_ended < _PAUSE_SECONDS)

    def _describe(self, done: int, rate: float, left: float) -> str:
        cells = ("#" * (_BAR_CELLS * done // self.total)).ljust(_BAR_CELLS, ".")
        amount = f"{done / _MIB:.1f} of {self.total / _MIB:.1f} MiB, {rate / _MIB:.1f} MiB/s"
        return f"pathways: {self.verb} {amount} [{cells}]" + f" {left:.0f} s" * (left < math.inf)


class Bar:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # Guards the transfers. A signal handler may start one.
        self._uploads = collections.deque[Transfer]()
        self._downloads: list[Transfer] = []
        self._uploaded = 0
        self._drawing, self._width = threading.RLock(), 0

    @contextlib.contextmanager
    def uploading(self, size: int, step: int) -> Iterator[None]:
        """Around a call that sends `size` bytes. `step` counts the program's steps."""
        if _upload.get():
            yield
            return
        with self._lock:
            now = time.monotonic()
            if self._uploads and (upload := self._uploads[-1]).is_continued_at(step, now):
                upload.total += size
                upload.grew_at = now if size else upload.grew_at
            else:
                self._uploads.append(upload := Transfer("uploading", size, step))
                if len(self._uploads) == 1:  # Any other's time starts when its turn comes.
                    upload.sample(now, 0)
            upload.calls += 1
        token = _upload.set(upload)
        try:
            yield
        finally:
            _upload.reset(token)
            with self._lock:
                upload.calls, upload.is_quiet = upload.calls - 1, False
                upload.last_call_ended = time.monotonic()

    def note_uploaded(self, uploaded: int, is_under_way: bool) -> None:
        """`uploaded` counts all of the session's bytes that have reached the server."""
        arrived, self._uploaded = max(uploaded - self._uploaded, 0), uploaded
        is_idle = not (arrived or is_under_way)
        with self._lock:
            while self._uploads:
                first = self._uploads[0]
                share = min(arrived, first.total - first.done)
                first.done, arrived = first.done + share, arrived - share
                # An upload that failed, or that took fewer bytes, ends once nothing more comes.
                if first.calls or not (first.done == first.total or (is_idle and first.is_quiet)):
                    first.sample(time.monotonic(), first.done)
                    break
                self._uploads.popleft()
            for upload in self._uploads:
                upload.is_quiet = True

    @contextlib.contextmanager
    def downloading(self, size: int) -> Iterator[Transfer]:
        """Around a call that waits for `size` bytes."""
        if download := _download.get():
            yield download
            return
        token = _download.set(download := Transfer("downloading", size))
        self._downloads.append(download)
        try:
            yield download
        finally:
            _download.reset(token)
            self._downloads.remove(download)
            if download.text:
                self.erase()

    @contextlib.contextmanager
    def reading(self, size: int, stream: TransferStream) -> Iterator[None]:
        """Like `downloading`, for one request on that stream."""
        with self.downloading(size) as download:
            with self._lock:
                download.stream, stream.bytes_read = stream, 0
            try:
                yield
            finally:
                with self._lock:
                    download.stream, download.done = None, download.done + stream.bytes_read

    def redraw(self) -> None:
        if bar is not self:  # The program is exiting, or has a newer session.
            return
        with self._drawing:
            with self._lock:
                now = time.monotonic()
                for download in (downloads := self._downloads.copy()):
                    done = download.done + (download.stream.bytes_read if download.stream else 0)
                    if done:  # Until then, the program is waiting for the devices.
                        download.sample(now, done)
                texts = [t.text for t in (*downloads, *self._uploads) if now < t.shown_until]
            self._draw(texts[0] if texts else "")

    def erase(self) -> None:
        with self._drawing:
            self._draw("")

    def _draw(self, text: str) -> None:
        """With carriage returns and spaces alone, which every terminal understands."""
        if (text or self._width) and _is_in_foreground():
            with contextlib.suppress(OSError):
                text = text[: (os.get_terminal_size(2).columns or 80) - 1]
                width, self._width = self._width, len(text)
                os.write(2, ("\r" + text.ljust(width) + "\r" * (not text)).encode())


bar: Bar | None = None  # The latest session's, if standard error is a terminal.


def start() -> Bar | None:
    global bar
    bar = Bar() if os.isatty(2) and logger.isEnabledFor(logging.INFO) else None
    return bar


def stop(ended: Bar | None) -> None:
    global bar
    if ended:
        bar = None if bar is ended else bar
        ended.erase()


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except OSError:  # No shell's job control applies, or it is no longer a terminal.
        return os.isatty(2)


def _erase_before(record: logging.LogRecord) -> bool:
    if current := bar:
        current.erase()
    return True


def _forget() -> None:
    global bar
    bar = None


logger.addFilter(_erase_before)
atexit.register(lambda: stop(bar))
os.register_at_fork(after_in_child=_forget)
