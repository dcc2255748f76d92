import contextlib

import pytest
from processes import Launcher

COUNT_BYTES = """
    import sys
    from pathways_plugin.server.transport.connection import Connection
    def on_data(self, event, original=Connection._on_data):
        sys.stderr.write(f"received {len(event.data)}\\n" * (len(event.data) > 999))
        original(self, event)
    Connection._on_data = on_data
"""


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two slices, each one worker with two devices. Many tests share it."""
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("cluster"))) as launcher:
        yield launcher.server(
            "--local-workers",
            2,
            "--slices",
            2,
            "--cpu-devices",
            2,
            "--allow-python",
            setup=COUNT_BYTES,
        )
