"""Reaches an `ssh://` target: one ssh starts a private server there, and tunnels to its socket."""

import json
import secrets
import shlex

from pathways_plugin import config, versions
from pathways_plugin.address import SshTarget
from pathways_plugin.client.endpoint import Endpoint
from pathways_plugin.client.helpers import Helper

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
        "ControlMaster": "no",  # It would outlive us. One that is there already is used.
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
    keeper = Helper(what, "client.ssh_keeper", [json.dumps(plan)], needs_terminal=True)
    return Endpoint(keeper.wait_until_ready(), "", str(target), keeper.stop)


def _advice(target: SshTarget, login: str) -> dict[int, str]:
    """By ssh's exit status."""
    wanted = f"'pathways-plugin>={versions.installed()['pathways-plugin']}'"
    command, setting = config.ssh_command(), config.SSH_COMMAND
    missing = (
        f'{target.host} cannot run `{command}`. Install it with `{login} "pip install {wanted}"`, '
        f"or name it, as in {setting}='~/venv/bin/pathways'."
    )
    return {
        2: f"If that names an argument, `{command}` on {target.host} is too old. Upgrade it with "
        f'`{login} "pip install --upgrade {wanted}"`, or the pip of its virtual environment.',
        126: missing,
        127: missing,
        255: f"ssh could not log in. Check that `{login} true` works.",
    }
