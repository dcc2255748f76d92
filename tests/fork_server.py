"""A fork server: it imports JAX once, and each process that a test needs is a fork of it.

That import is most of the cost of a short program or a server. A fork is still a whole process,
with its own session, environment and standard streams, and it ends as Python normally does. Nothing
of ours is imported before the fork, and JAX has opened no device.
"""

import contextlib
import gc
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys

# JAX reads these as it is imported, so a fork has to tell it of them.
_JAX_SETTINGS = {"JAX_PLATFORMS": str, "JAX_BACKEND_TARGET": str.lower, "JAX_NUM_CPU_DEVICES": int}
# Nothing reads these until after the fork.
_READ_LATER = re.compile(
    r"\w*PATHWAYS_\w+|(IFRT_PROXY|TENSORSTORE|XDG)_\w+|(http|no)_proxy|LOGNAME|PATH|TMPDIR"
)
_MAX_REQUEST_BYTES = 2**17


def can_set(variable):
    """A process that needs any other variable has to start from scratch."""
    return variable in _JAX_SETTINGS or bool(_READ_LATER.fullmatch(variable))


class ForkServer:
    """The tests' end. The server exits when this is closed, or when pytest is killed."""

    def __init__(self, environment):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def start(self, arguments, cwd, environment, stderr):
        """`arguments` are Python's: either `SCRIPT ...` or `-P -c CODE ...`."""
        (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe()
        from_status, status = (end.detach() for end in socket.socketpair())
        request = json.dumps([arguments, str(cwd), environment]).encode()
        socket.send_fds(self._socket, [request], [stdin, stdout, stderr.fileno(), status])
        for descriptor in (stdin, stdout, status):
            os.close(descriptor)
        return Fork(to_stdin, from_stdout, from_status)

    def close(self):
        self._socket.close()
        self._process.wait()


class Fork:
    """As much of `subprocess.Popen` as tests use. `status` gives the pid, then the exit code."""

    def __init__(self, stdin, stdout, status):
        self.stdin, self.stdout = os.fdopen(stdin, "wb", 0), os.fdopen(stdout, "rb", 0)
        self._status = os.fdopen(status, "rb", 0)
        self.pid, self.returncode = int(self._status.readline()), None

    def wait(self, timeout=None):
        if self.returncode is None:
            self._wait_for(self._status, timeout)
            with self._status:
                self.returncode = int(self._status.readline())
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def communicate(self, timeout):
        self.stdin.close()
        output = b""
        while self._wait_for(self.stdout, timeout) and (more := self.stdout.read(2**16)):
            output += more
        self.wait(timeout)
        return output, None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _wait_for(self, pipe, timeout):
        if not select.select([pipe], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return True


def _serve():
    """Returns only in a fork, with the request that it is for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 4)
            if not request:
                os._exit(0)
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, status = descriptors
    if child := os.fork():  # This process stays only to report how its child ends.
        try:
            for descriptor in streams:
                os.close(descriptor)
            end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
            os.write(
                status, b"%d\n" % (end.si_status * (1 if end.si_code == os.CLD_EXITED else -1))
            )
            os.read(status, 1)  # As with Popen, the pid is not reused until the test has waited.
            os.waitpid(child, 0)
        finally:
            os._exit(0)
    os.setsid()
    os.write(status, b"%d\n" % os.getpid())
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in descriptors:
        os.close(descriptor)
    return json.loads(request)


def _run(jax, added_by_jax, arguments, cwd, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(added_by_jax | environment)
    for name in _JAX_SETTINGS.keys() & environment:
        jax.config.update(name.lower(), _JAX_SETTINGS[name](environment[name]))
    main = type(sys)("__main__")
    if arguments[:2] == ["-P", "-c"]:
        code, sys.argv = compile(arguments[2], "<string>", "exec"), ["-c", *arguments[3:]]
    else:
        main.__file__, sys.argv = arguments[0], arguments
        sys.path.insert(0, os.path.dirname(main.__file__))
        with open(main.__file__) as script:
            code = compile(script.read(), main.__file__, "exec")
    sys.modules["__main__"] = main
    exec(code, vars(main))


if __name__ == "__main__":
    inherited = set(os.environ.items())
    gc.disable()
    import jax

    gc.freeze()  # Or each fork's first collection would copy all of these pages.
    gc.enable()
    _run(jax, dict(os.environ.items() - inherited), *_serve())
