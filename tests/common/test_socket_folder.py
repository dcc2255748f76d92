import os

from processes import wait_until

from pathways_plugin.common import socket_folder


def test_a_socket_never_looks_old_to_a_cleaner(tmp_path, monkeypatch):
    monkeypatch.setattr(socket_folder, "_TOUCH_SECONDS", 0)
    (path := tmp_path / "socket").touch()
    for old in (path, tmp_path):
        os.utime(old, (0, 0))
    stop = socket_folder.keep(str(path))
    wait_until(lambda: path.stat().st_mtime and tmp_path.stat().st_mtime)
    stop()
