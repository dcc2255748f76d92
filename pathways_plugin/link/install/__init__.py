"""Gets `pathways` running on an ssh host that may have nothing but Python.

The client sends the modules of host/ to that Python. From then on the two sides take turns, so
neither reads a byte that is meant for `pathways`. A host with nothing to install answers the first
message with its last.
"""

import ast
import json
import pathlib
import re
import socket
import time
from collections.abc import Sequence
from typing import Any

from pathways_plugin.common import config, versions
from pathways_plugin.common.errors import SetupError
from pathways_plugin.link.install import package
from pathways_plugin.link.install.host.console import MARK
from pathways_plugin.protocol import extensions

__all__ = ["REMOTE_COMMAND", "prepare"]

# Every login shell reads single quotes alike, if they hold no backslash, `!` or newline. sh is
# there to give status 127 for a missing python3, where tcsh would give 1.
REMOTE_COMMAND = """exec /bin/sh -c 'exec python3 -ISc "$1"' sh 'exec(eval(input()))'"""

_SILENT_SECONDS = 120  # The host sends heartbeats as it installs, so this means a dead link.
_FIRST_MODULES = "console", "main", "ready", "survey"
_INSTALLER_MODULES = "build", "cache", "cuda", "get_uv", "installer", "pip_settings", "watch"
# A stand-in for the package host/, which compiles each module when it is first imported.
_LOADER = """
import sys
sources = {sources!a}
class Host:
    def __getattr__(self, name):
        if name not in sources:
            raise AttributeError(name)
        module = vars(self)[name] = type(sys)(name)
        exec(compile(sources[name], name + ".py", "exec"), vars(module))
        return module
host = sys.modules["pathways_plugin.link.install.host"] = Host()
host.main.main({request!a}, sources)
"""


def prepare(stream: socket.socket, arguments: Sequence[str], timeout: float) -> str:
    """Has the host exec `pathways *arguments` on `stream`, which is ssh's input and output.

    Returns shell text that runs the same `pathways` in a later login. Raises SetupError if the
    host refuses, TimeoutError if it says nothing for `timeout`, and EOFError if the stream ends.
    """
    deadline = time.monotonic() + timeout
    script = _LOADER.format(sources=_sources(_FIRST_MODULES), request=_request(arguments))
    try:
        stream.settimeout(timeout)
        stream.sendall(f"{script!a}\n".encode())
        reply = _receive(stream, deadline)
        stream.settimeout(max(timeout, _SILENT_SECONDS))
        while reply.keys().isdisjoint(("program", "refusal")):
            if "send_installer" in reply:
                installer = {**package.describe(), "sources": _sources(_INSTALLER_MODULES)}
                stream.sendall(f"{json.dumps(installer)}\n".encode())
            reply = _receive(stream)
    except ConnectionError:
        raise EOFError("ssh closed the stream.") from None
    finally:
        stream.settimeout(None)
    if "refusal" in reply:
        raise SetupError(reply["refusal"])
    # Unlike quotes, a backslash before punctuation means the same in every shell.
    program = reply["program"].decode(errors="surrogateescape")
    return re.sub(r"[^\w/.\x80-\U0010ffff-]", r"\\\g<0>", program)


def _request(arguments: Sequence[str]) -> dict[str, Any]:
    off = ""
    if not config.ssh_install():
        off = f"{config.SSH_INSTALL}=0 turns installing off. Unset it"
    elif versions.installed()[package.NAME] == "unknown":
        off = "This client has no metadata to send. Run `pip install .` in its clone"
    return {
        # As bytes, since Python 3.6 in a plain locale would take them for ASCII.
        "arguments": [argument.encode(errors="surrogateescape") for argument in arguments],
        "jax": versions.installed()["jax"].partition("+")[0],
        "protocol": extensions.PROTOCOL,
        "stamp": package.stamp(),
        "off": off,
    }


def _sources(modules: Sequence[str]) -> dict[str, str]:
    folder = pathlib.Path(__file__).with_name("host")
    return {name: (folder / f"{name}.py").read_text("utf-8") for name in modules}


def _receive(stream: socket.socket, deadline: float | None = None) -> dict[str, Any]:
    """Reads a byte at a time, so as to stop at the message's end. Skips login scripts' output."""
    line = bytearray()
    while True:
        if deadline is not None:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            stream.settimeout(seconds)
        if not (byte := stream.recv(1)):
            raise EOFError("ssh closed the stream.")
        line += byte
        if byte == b"\n":
            if message := re.search(MARK.encode() + b"({.*})", line):
                return dict(ast.literal_eval(message[1].decode()))
            line.clear()
