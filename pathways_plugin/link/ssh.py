"""Makes a link's connections through ssh, on its standard input and output.

Each login runs `pathways relay`, which front/relay.py describes. The commands have only plain
words, which every login shell reads alike.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Sequence
from typing import IO

from pathways_plugin.common import config, threads, versions
from pathways_plugin.common.address import SshTarget
from pathways_plugin.common.errors import SetupError
from pathways_plugin.common.parent_watch import GROUP_SIGNALS
from pathways_plugin.link import install, ssh_options
from pathways_plugin.link.dialing import LoginRefused
from pathways_plugin.link.transport import Transport
from pathways_plugin.link.wire_format import LinkReply, LinkRequest, ProtocolError

_EXIT_SECONDS = 2.0
_REMEMBERED_LINES = 20
# Unlike SIGKILL, it lets ssh put the terminal back in order if it is asking for a password.
_STOP_SIGNAL = signal.SIGALRM
_MASTER_SECONDS = 5.0  # A master's connection may have died with ours, and then says nothing.
# The checks end a login that stalls half-way.
_OWN_CONNECTION = {"ControlPath": "none", "ServerAliveInterval": 5, "ServerAliveCountMax": 2}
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
    show_at: int
    command: str = dataclasses.field(default_factory=config.ssh_command)

    def __post_init__(self) -> None:
        self._ssh: Ssh | None = None  # The latest.

    def __reduce__(self) -> tuple[object, ...]:
        return SshRoute, (self.target, 2, self.command)

    def start(self, request: LinkRequest) -> tuple[Transport, LinkReply]:
        """The first login, which installs `pathways` and starts the server if need be."""
        relay = ["relay", hashlib.sha256(os.fsencode(self.command)).hexdigest()[:12]]
        is_named, timeout = config.names_ssh_command(), config.connection_timeout()
        first = " ".join([self.command, *relay]) if is_named else install.REMOTE_COMMAND
        ssh = self._run(first, {})
        try:
            if not is_named:
                self.command = install.prepare(ssh.socket, relay, timeout)
                is_named = True
            transport, reply = self._greet(ssh, request, timeout)
            if reply.refusal:  # The user's own server refuses no new link.
                raise ProtocolError(reply.refusal)
        except (OSError, EOFError, ProtocolError) as error:
            raise self._failure(ssh, error, is_named) from None
        return transport, reply

    def dial(self, request: LinkRequest, seconds: float) -> tuple[Transport, LinkReply]:
        """Tries any master first, as a login of our own may need a password or a second factor."""
        way, in_time = ssh_options.Way.to(self.target), {"ConnectTimeout": round(seconds)}
        if way.may_have_master:
            with contextlib.suppress(OSError):
                options = way.all_along({**in_time, "BatchMode": "yes"})
                return self._log_in_again(request, options, max(seconds, _MASTER_SECONDS))
        options = way.all_along({**in_time, **_OWN_CONNECTION})
        return self._log_in_again(request, options, config.connection_timeout())

    def means_server_has_stopped(self, error: Exception) -> bool:
        return False  # The relay says so itself.

    def close(self) -> None:
        if self._ssh:
            self._ssh.stop(_EXIT_SECONDS * self._ssh.is_serving)

    def _log_in_again(
        self, request: LinkRequest, options: ssh_options.Options, seconds: float
    ) -> tuple[Transport, LinkReply]:
        ssh = self._run(f"{self.command} relay", options, is_quiet=True)
        try:
            return self._greet(ssh, request, seconds)
        except (OSError, ProtocolError) as error:
            ssh.stop(0 if isinstance(error, TimeoutError) else _EXIT_SECONDS)
            # With a jump host, the last line only says that the connection closed.
            said = "; ".join(line.rstrip(".") for line in ssh.output.strip().splitlines()[-2:])
            is_refused = any(refusal in ssh.output for refusal in _REFUSALS)
            raise (LoginRefused if is_refused else OSError)(said or str(error)) from None

    def _run(self, command: str, options: ssh_options.Options, is_quiet: bool = False) -> Ssh:
        arguments = [*ssh_options.arguments(options, self.target), command]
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
            login = shlex.join(["ssh", *ssh_options.login(self.target), host])
            advice = f"ssh could not log in. Check that `{login} true` works."
        elif not ran_pathways:
            advice += f" Check that {host} has python3 on the path of a non-interactive shell."
        elif status in (126, 127):
            advice = (
                f"{host} cannot run `{self.command}`. If it is installed there, name it, as in "
                f"{setting}='~/venv/bin/pathways'. Or {cure}."
            )
        elif status in (0, 2):
            advice = (
                f"`{self.command}` on {host} did not take this client ({versions.summary()}), and "
                f"may be too old. Upgrade it, or {cure}."
            )
        return SetupError(ssh.output + advice)

    def _greet(self, ssh: Ssh, request: LinkRequest, seconds: float) -> tuple[Transport, LinkReply]:
        ssh.socket.settimeout(seconds)  # It may be asking for a password.
        ssh.socket.sendall(request.encode())
        transport = ssh.as_transport()
        reply = transport.read_greeting(LinkReply, after_noise=True)
        ssh.is_quiet, ssh.is_serving = False, True
        return transport, reply
