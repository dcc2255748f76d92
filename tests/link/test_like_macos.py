"""Two of macOS's differences, imitated in every process."""

import contextlib
import os

import pytest
from forwarded_port import ForwardedPort

from pathways_plugin.common import acls

# XNU refuses any option for a Unix socket whose peer has closed. This refuses it for every one.
REFUSING = """
import errno, socket
def setsockopt(self, *arguments, original=socket.socket.setsockopt):
    if self.family == socket.AF_UNIX:
        raise OSError(errno.EINVAL, "Invalid argument")
    original(self, *arguments)
socket.socket.setsockopt = setsockopt
"""


@pytest.mark.any_jax
def test_a_link_works_although_socket_options_are_refused(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REFUSING)
    server = launch.server("--single-process", PYTHONPATH=tmp_path)
    with contextlib.closing(ForwardedPort(server)) as port:
        client = launch.program("print(jnp.add(1, 2))", PYTHONPATH=tmp_path, **port.client)
        assert client.succeeds().stdout == "3\n"


def test_a_folders_mode_stands_for_its_acl_where_python_has_no_attributes(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "getxattr")
    tmp_path.chmod(0o750)
    assert not acls.are_supported(tmp_path)
    assert acls.effective(tmp_path) == {acls.OWNER: 7, acls.GROUP: 5, acls.OTHERS: 0}
