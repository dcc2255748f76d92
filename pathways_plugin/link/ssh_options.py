"""The options that we give ssh, and each jump host's ssh on the way."""

import dataclasses
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence

from pathways_plugin.common.address import SshTarget

Options = Mapping[str, object]

# Like scp, we want a plain stream, and none of the rest that a host's entry sets up for a shell.
_PLAIN: Options = {
    "ControlMaster": "no",  # A new master would outlive us. An existing one is still used.
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "RequestTTY": "no",
}

_ANSWER_SECONDS = 10.0
_MAX_JUMPS = 8
_HOP = re.compile(r"(?:ssh://)?(?:(.*)@)?\[?(.*?)\]?(?::(\d+))?")


def arguments(options: Options, target: SshTarget) -> list[str]:
    """Up to and with the host's name."""
    return [*_named(options), *login(target), "--", target.host]


def login(target: SshTarget) -> list[str]:
    user, port = target.user, target.port
    return [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]


@dataclasses.dataclass
class Way:
    """How ssh's configuration reaches a host now, which may change with the network."""

    may_have_master: bool = False  # Here, or at a jump host.
    command: str = ""  # Its ProxyCommand, if that is an ssh.
    jump: "tuple[SshTarget, Way] | None" = None  # Its last jump host, and the way to that.

    @classmethod
    def to(cls, target: SshTarget, jumps: str = "", depth: int = 0) -> "Way":
        said = _configuration([*(["-J", jumps] if jumps else []), *arguments({}, target)])
        way = cls(os.path.exists(said.get("controlpath", "")))
        if re.match(r"(\S*/)?ssh ", command := said.get("proxycommand", "")):
            way = cls(True, command)
        earlier, _, last = said.get("proxyjump", "").rpartition(",")
        if last and depth < _MAX_JUMPS and (hop := _HOP.fullmatch(last)):
            host = SshTarget(hop[1], hop[2], int(hop[3]) if hop[3] else None)
            way.jump = host, cls.to(host, earlier, depth + 1)
            way.may_have_master |= way.jump[1].may_have_master
        return way

    def all_along(self, options: Options) -> Options:
        """Those options for every ssh on the way. By itself ssh passes none to a jump host's."""
        if self.jump:
            host, way = self.jump
            words = shlex.join(arguments(way.all_along(options), host)).replace("%", "%%")
            return {**options, "ProxyCommand": f"ssh -W '[%h]:%p' {words}"}
        if self.command:
            program, _, rest = self.command.partition(" ")
            return {**options, "ProxyCommand": f"{program} {shlex.join(_named(options))} {rest}"}
        return options


def _named(options: Options) -> list[str]:
    return [f"-o{name}={value}" for name, value in {**_PLAIN, **options}.items()]


def _configuration(arguments: Sequence[str]) -> dict[str, str]:
    """Empty if ssh fails, as the login itself will then say why."""
    quiet = subprocess.DEVNULL
    try:
        output = subprocess.check_output(
            ["ssh", "-G", *arguments], stdin=quiet, stderr=quiet, timeout=_ANSWER_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(line.partition(" ")[::2] for line in os.fsdecode(output).splitlines())
