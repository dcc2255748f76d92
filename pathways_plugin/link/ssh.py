"""Makes a link's connections through ssh, on its standard input and output.

The first login starts a private server, and each later one reaches it again. front/relay.py is the
other side. The commands have only plain words, which every login shell reads alike.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import secrets
import shlex
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

from pathways_plugin.common import config, threads, versions
from pathways_plugin.common.address import SshTarget
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.parent_watch import GROUP_SIGNALS
from pathways_plugin.link import install
from pathways_plugin.link.dialing import LoginRefused
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import LinkReply, LinkRequest, ProtocolError

_EXIT_SECONDS = 2.0
_REMEMBERED_LINES = 20
# Unlike SIGKILL, it lets ssh put the terminal back in order if it is asking for a password.
_STOP_SIGNAL = signal.SIGALRM
_OPTIONS = {
    "ControlMaster": "no",  # A new master would outlive us. An existing one is still used.
    "RemoteCommand": "none",
}
# A master's connection has probably died with ours. The checks end a login that stalls half-way.
_OPTIONS_TO_RESUME = {"ControlPath": "none", "ServerAliveInterval": 5, "ServerAliveCountMax": 2}
_REFUSALS = ("Permission denied", "Host key verification failed", "Too many authentication")


class Ssh:
    """One ssh process. It stays attached to the terminal, where it may ask for a password."""

    def __init__(self, arguments: Sequence[str], show_at: int, is_quiet: bool = False) -> None:
        """What it prints goes to the descriptor `show_at`."""
        self._show_at, self.is_quiet = show_at, is_quiet
        self.is_serving = False  # An ssh that is serving gets a moment to end by itself.
        self._last_lines = collections.deque[bytes](maxlen=_REMEMBERED_LINES)
        self.socket, theirs = socket.socketpair()
        try:
            with theirs:
                self.process = subprocess.Popen(
                    ["ssh", *arguments],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    preexec_fn=_ignore_group_signals,
                )
        except OSError as error:
            raise SetupError(f"Cannot run ssh: {error}. Install OpenSSH's client.") from None
        self._reader = threads.start(
            "ssh-output", self._show, self.process.stderr, on_failure=self.process.kill
        )

    @property
    def output(self) -> str:
        return b"".join(self._last_lines).decode(errors="replace").replace("\r", "")

    def stop(self, patience: float = _EXIT_SECONDS) -> int:
        """Closes its input first, which ends the remote command even through a shared master."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        for number, seconds in ((_STOP_SIGNAL, patience), (signal.SIGKILL, _EXIT_SECONDS)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
            self.process.send_signal(number)
        self._reader.join(patience)
        return self.process.wait()

    def as_transport(self) -> Transport:
        stop = functools.partial(threads.start, "ssh-stop", self.stop, on_failure=threads.carry_on)
        return Transport(self.socket, stop)

    def _show(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self._last_lines.append(line)
                # A line with a URL may be asking the user to log in there.
                if not self.is_quiet or b"https://" in line:
                    with contextlib.suppress(OSError):
                        os.write(self._show_at, line)


def _ignore_group_signals() -> None:
    for number in (*GROUP_SIGNALS, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL if number == _STOP_SIGNAL else signal.SIG_IGN)


@dataclasses.dataclass
class SshRoute:
    target: SshTarget
    cpu_devices: int
    show_at: int
    command: str = dataclasses.field(default_factory=config.ssh_command)
    far_socket: str = dataclasses.field(
        default_factory=lambda: f"/tmp/pathways-{secrets.token_hex(12)}/socket"
    )

    def __post_init__(self) -> None:
        self._ssh: Ssh | None = None  # The latest.

    def __reduce__(self) -> tuple[object, ...]:
        return SshRoute, (self.target, self.cpu_devices, 2, self.command, self.far_socket)

    def start(self, request: LinkRequest) -> tuple[Transport, LinkReply]:
        """Starts the server, and first installs it if need be."""
        serve = self._serve_arguments(request.timeout)
        is_named, timeout = config.names_ssh_command(), config.connection_timeout()
        ssh = self._run(
            f"{self.command} {shlex.join(serve)}" if is_named else install.REMOTE_COMMAND
        )
        try:
            if not is_named:
                self.command = install.prepare(ssh.socket, serve, timeout)
                is_named = True
            return self._greet(ssh, request)
        except (OSError, EOFError, ProtocolError) as error:
            raise self._failure(ssh, error, is_named) from None

    def dial(self, request: LinkRequest, seconds: float) -> tuple[Transport, LinkReply]:
        options = {**_OPTIONS_TO_RESUME, "ConnectTimeout": round(seconds)}
        ssh = self._run(f"{self.command} relay {self.far_socket}", options, is_quiet=True)
        try:
            return self._greet(ssh, request)
        except (OSError, ProtocolError) as error:
            ssh.stop()
            said = ssh.output.strip().rpartition("\n")[2].rstrip(".") or str(error)
            is_refused = any(refusal in ssh.output for refusal in _REFUSALS)
            raise (LoginRefused if is_refused else OSError)(said) from None

    def means_server_has_stopped(self, error: Exception) -> bool:
        return False  # The relay says so itself.

    def close(self) -> None:
        if self._ssh:
            self._ssh.stop(_EXIT_SECONDS * self._ssh.is_serving)

    def _serve_arguments(self, timeout: float) -> list[str]:
        arguments = [
            "serve",
            "--resumable",
            "--allow-python",
            "--listen",
            f"unix:{self.far_socket}",
        ]
        arguments += ["--link-timeout", f"{timeout:g}"]
        arguments += ["--default-devices", str(config.devices())] * (config.devices() > 0)
        return arguments + ["--cpu-devices", str(self.cpu_devices)] * (self.cpu_devices > 0)

    def _run(self, command: str, options: Mapping[str, object] = {}, is_quiet: bool = False) -> Ssh:
        named = [f"-o{name}={value}" for name, value in {**_OPTIONS, **options}.items()]
        arguments = ["-T", *named, *self._login(), "--", self.target.host, command]
        self._ssh = Ssh(arguments, self.show_at, is_quiet)
        return self._ssh

    def _failure(self, ssh: Ssh, error: Exception, ran_pathways: bool) -> SetupError:
        """Why the server did not start, and what to do about it."""
        host, setting = self.target.host, config.SSH_COMMAND
        if isinstance(error, TimeoutError):
            ssh.stop(0)
            return SetupError(
                f"{ssh.output}It was not ready after {config.connection_timeout():g} s. Check that "
                f"the host is up, or raise {config.CONNECTION_TIMEOUT}."
            )
        status, cure = ssh.stop(), f"unset {setting}, and this client installs its own version"
        advice = f"It exited with {status}."
        if status == 255:
            login = shlex.join(["ssh", *self._login(), host])
            advice = f"ssh could not log in. Check that `{login} true` works."
        elif not ran_pathways:
            advice += f" Check that {host} has python3 on the path of a non-interactive shell."
        elif status in (126, 127):
            advice = (
                f"{host} cannot run `{self.command}`. If it is installed there, name it, as in "
                f"{setting}='~/venv/bin/pathways'. Or {cure}."
            )
        elif status == 2:
            advice = (
                f"If that names an argument, `{self.command}` on {host} is too old for this client "
                f"({versions.summary()}). Upgrade it, or {cure}."
            )
        return SetupError(ssh.output + advice)

    def _login(self) -> list[str]:
        user, port = self.target.user, self.target.port
        return [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]

    def _greet(self, ssh: Ssh, request: LinkRequest) -> tuple[Transport, LinkReply]:
        ssh.socket.settimeout(config.connection_timeout())  # It may be asking for a password.
        ssh.socket.sendall(request.encode())
        transport = ssh.as_transport()
        reply = transport.read_greeting(LinkReply, after_noise=True)
        ssh.is_quiet, ssh.is_serving = False, True
        return transport, reply
