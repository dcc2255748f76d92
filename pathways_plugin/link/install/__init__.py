"""Gets `pathways` running on an ssh host that may have nothing but Python.

The client sends the modules of host/ to that Python. From then on the two sides take turns, so
neither reads a byte that is meant for `pathways`.
"""

import json
import pathlib
import re
import socket
import time
from collections.abc import Sequence
from typing import Any

from pathways_plugin.common import config
from pathways_plugin.common.errors import SetupError
from pathways_plugin.link.install import package
from pathways_plugin.link.install.host.console import MARK
from pathways_plugin.protocol import extensions

__all__ = ["REMOTE_COMMAND", "prepare"]

# Every login shell reads single quotes alike, if they hold no backslash, `!` or newline. sh is
# there to give status 127 for a missing python3, where tcsh would give 1.
REMOTE_COMMAND = (
    """exec /bin/sh -c 'exec python3 -I -c "$1"' sh """
    f"""'import json; print("{MARK}" + json.dumps(dict()), flush=True); """
    """exec(json.loads(input()))'"""
)

_SILENT_SECONDS = 120  # The host sends heartbeats as it installs, so this means a dead link.
_HOST_MODULES = "console", "survey", "cache", "get_pip", "build", "main"  # Each after its imports.
_LOADER = """
import sys, types
host = sys.modules["pathways_plugin.link.install.host"] = types.ModuleType("host")
for name, source in {sources!a}:
    module = types.ModuleType(name)
    setattr(host, name, module)
    exec(compile(source, name + ".py", "exec"), vars(module))
module.main({request!a})
"""


def prepare(stream: socket.socket, arguments: Sequence[str], timeout: float) -> str:
    """Has the host exec `pathways *arguments` on `stream`, which is ssh's input and output.

    Returns shell text that runs the same `pathways` in a later login. Raises SetupError if the
    host refuses, TimeoutError if it says nothing for `timeout`, and EOFError if the stream ends.
    """
    deadline = time.monotonic() + timeout
    files = package.files()
    request = {**package.describe(files), "arguments": list(arguments), "off": ""}
    request["protocol"] = extensions.PROTOCOL
    if not config.ssh_install():
        request["off"] = f"{config.SSH_INSTALL}=0 turns installing off. Unset it"
    elif not files:
        request["off"] = "This client has no metadata to send. Run `pip install .` in its clone"
    folder = pathlib.Path(__file__).with_name("host")
    sources = [(name, (folder / f"{name}.py").read_text("utf-8")) for name in _HOST_MODULES]
    script = _LOADER.format(sources=sources, request=request)
    try:
        _receive(stream, deadline)
        stream.settimeout(max(timeout, _SILENT_SECONDS))
        stream.sendall(json.dumps(script).encode() + b"\n")
        while (reply := _receive(stream)).keys().isdisjoint(("program", "refusal")):
            if "send" in reply:
                wheel = package.wheel(files)
                stream.sendall(b"%d\n%b" % (len(wheel), wheel))
    except ConnectionError:
        raise EOFError("ssh closed the stream.") from None
    finally:
        stream.settimeout(None)
    if "refusal" in reply:
        raise SetupError(reply["refusal"])
    # Unlike quotes, a backslash before punctuation means the same in every shell.
    return re.sub(r"[^\w/.\x80-\U0010ffff-]", r"\\\g<0>", reply["program"])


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
                return dict(json.loads(message[1]))
            line.clear()
