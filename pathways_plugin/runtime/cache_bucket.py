"""Compiled programs in an object store, for a jax_compilation_cache_dir that is a URL."""

from collections.abc import Callable
from typing import Any

from pathways_plugin.common import storage
from pathways_plugin.common.logs import logger

_TIMEOUT_SECONDS = 60.0
# By default TensorStore tries for many minutes, and compiling is quicker than that.
_CONTEXT = {f"{store}_request_retries": {"max_retries": 2} for store in ("gcs", "s3")}


class CacheBucket:
    """One object for each key. After a failure it is left alone, or each compile would wait."""

    def __init__(self, url: str) -> None:
        import tensorstore

        self._url, self._has_failed = url, False
        spec, context = storage.kvstore(url + "/"), tensorstore.Context(_CONTEXT)
        self._store = self._attempt(lambda: tensorstore.KvStore.open(spec, context=context))

    def read(self, key: str) -> bytes | None:
        found = self._attempt(lambda: self._store.read(key))
        return (found and found.value) or None

    def write(self, key: str, data: bytes) -> None:
        self._attempt(lambda: self._store.write(key, data))

    def _attempt(self, start: Callable[[], Any]) -> Any:
        try:
            return None if self._has_failed else start().result(_TIMEOUT_SECONDS)
        except (*storage.ERRORS, TimeoutError) as error:
            self._has_failed = True
            failure = storage.failure(f"keep compiled programs in {self._url!r}", error)
            logger.warning("%s", failure.message)
            return None
