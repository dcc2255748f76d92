"""Reaches an `ssh://` target: one ssh starts a private server there, and tunnels to its socket."""

import json
import secrets
import shlex

from pathways_plugin.common import config, versions
from pathways_plugin.common.address import Endpoint, SshTarget
from pathways_plugin.common.child_process import ChildProcess

_ALIVE_CHECKS = 6


def open_tunnel(target: SshTarget, cpu_devices: int, timeout: float) -> Endpoint:
    link_timeout = config.link_timeout()
    far_socket = f"/tmp/pathways-{secrets.token_hex(12)}/socket"
    serve = ["serve", "--attached", "--allow-python", "--listen", f"unix:{far_socket}"]
    serve += ["--link-timeout", f"{link_timeout:g}"]
    serve += ["--cpu-devices", str(cpu_devices)] * (cpu_devices > 0)
    destination = [
        *(["-l", target.user] if target.user else []),
        *(["-p", str(target.port)] if target.port else []),
        *("--", target.host),
    ]
    options = {
        "ControlMaster": "no",  # A new master would outlive us. An existing one is still used.
        "RemoteCommand": "none",
        "ClearAllForwardings": "no",
        "ServerAliveInterval": -(-int(link_timeout) // _ALIVE_CHECKS),
        "ServerAliveCountMax": _ALIVE_CHECKS,
    }
    plan = {
        "arguments": [
            "-T",
            *(f"-o{name}={value}" for name, value in options.items()),
            *destination,
            f"{config.ssh_command()} {shlex.join(serve)}",
        ],
        "far_socket": far_socket,
        "timeout": timeout,
        "advice": _advice(target, shlex.join(["ssh", *(a for a in destination if a != "--")])),
    }
    what = f"The server at {target}"
    child = ChildProcess(what, "link.ssh_process", [json.dumps(plan)], needs_terminal=True)
    return Endpoint(child.wait_until_ready(), "", str(target), child.release)


def _advice(target: SshTarget, login: str) -> dict[int, str]:
    """What to tell the user, for each exit status of ssh."""
    command, setting = config.ssh_command(), config.SSH_COMMAND
    install = (
        f"copy this project's source there (this client has {versions.summary()}) and run "
        "`pip install .` in it"
    )
    missing = (
        f"{target.host} cannot run `{command}`. If it is installed there, name it, as in "
        f"{setting}='~/venv/bin/pathways'. If not, {install}."
    )
    return {
        2: f"If that names an argument, `{command}` on {target.host} is too old. To upgrade it, "
        f"{install}.",
        126: missing,
        127: missing,
        255: f"ssh could not log in. Check that `{login} true` works.",
    }
