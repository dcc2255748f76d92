"""Slow work shows on a terminal: a transfer as one bar, with its true total."""

import contextlib
import os
import re
import socket
import time
import types

import pytest
from forwarded_port import ForwardedPort

from pathways_plugin.client import progress

pytestmark = pytest.mark.any_server

MIB = 2**20


class Screen:
    """A bar on a real terminal, with a clock that the test turns."""

    def __init__(self, terminal):
        self.now, self.uploaded, self._terminal = 0.0, 0, terminal

    def upload(self, size, step):
        with self.bar.uploading(size, step):
            pass

    def tick(self, arrived, is_under_way=True):
        """A quarter of a second passes. Gives what is drawn."""
        self.now, self.uploaded = self.now + 0.25, self.uploaded + arrived
        self.bar.note_uploaded(self.uploaded, is_under_way)
        self.bar.redraw()
        return self.read()

    def read(self):
        os.write(2, b"|")
        data = b""
        while not data.endswith(b"|"):
            data += os.read(self._terminal, 999)
        return data.decode()[:-1]


@pytest.fixture
def on_screen(monkeypatch):
    """pytest sets standard error between a fixture and its test, so the test enters this."""

    @contextlib.contextmanager
    def on_screen():
        (outer, inner), saved = os.openpty(), os.dup(2)
        screen = Screen(outer)
        monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: screen.now))
        monkeypatch.setattr(progress, "bar", None)
        try:
            os.dup2(inner, 2)
            screen.bar = progress.start()
            yield screen
        finally:
            os.dup2(saved, 2)
            for descriptor in (outer, inner, saved):
                os.close(descriptor)

    return on_screen


def is_erasure(text):
    return re.fullmatch("\r +\r", text) is not None


def test_a_bar_has_the_rate_and_is_gone_before_the_last_byte(on_screen):
    with on_screen() as screen:
        screen.upload(40 * MIB, step=0)
        frames = [frame for _ in range(19) if (frame := screen.tick(2 * MIB))]
    assert (
        frames[0] == "\rpathways: uploading 8.0 of 40.0 MiB, 8.0 MiB/s [####................] 4 s"
    )
    assert [is_erasure(frame) for frame in frames] == [False] * 14 + [True]


def test_a_training_loop_gets_no_bar_and_does_not_prolong_one(on_screen):
    with on_screen() as screen:
        screen.upload(40 * MIB, step=0)
        frames = []
        for step in range(1, 100):  # The batches come faster than the link takes them.
            screen.upload(3 * MIB, step)
            frames.append(screen.tick(2 * MIB))
    assert set(re.findall(r"of (\S+) MiB", "".join(frames))) == {"40.0"}
    assert not any(frames[20:])


def test_uploads_with_no_step_between_them_make_one_bar(on_screen):
    with on_screen() as screen:
        screen.upload(MIB, step=0)
        frames = []
        for _ in range(10):
            with screen.bar.uploading(2 * MIB, step=0):
                frames.append(screen.tick(2 * MIB))
        screen.tick(MIB // 2), screen.tick(MIB // 4)
        screen.upload(40 * MIB, step=0)  # After a pause, it is a transfer of its own.
        assert "of 40.0 MiB" in [screen.tick(2 * MIB) for _ in range(5)][-1]
    assert all("uploading" in frame for frame in frames[4:])
    assert "20.0 of 21.0 MiB" in frames[-1]


def test_the_bar_of_a_failed_upload_goes_and_a_message_gets_a_clean_line(on_screen):
    with on_screen() as screen:
        screen.upload(40 * MIB, step=0)
        assert [screen.tick(MIB) for _ in range(5)][-1]
        progress.logger.warning("a message")
        assert re.match("\r +\r", screen.read())
        assert "uploading" in screen.tick(0)
        assert is_erasure(screen.tick(0, is_under_way=False))


class SlowPort(ForwardedPort):
    def _carry(self, source, target):
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)  # Or it would hold megabytes.
        super()._carry(source, target)

    def _deliver(self, data, target):
        time.sleep(len(data) / (8 * MIB))
        target.sendall(data)


@pytest.mark.slow
def test_each_kind_of_transfer_shows_its_true_total(launch, server):
    code = """
        screen, terminal = os.openpty()
        os.dup2(terminal, 2)
        def show(work):
            result = jax.block_until_ready(work())
            while progress.bar._uploads: time.sleep(0.01)  # Until the server has confirmed it.
            os.write(2, b"|")
            data = b""
            while not data.endswith(b"|"): data += os.read(screen, 9999)
            print(data.decode().encode("unicode_escape").decode())
            return result
        from pathways_plugin.client import progress
        progress._SLOW_SECONDS, progress._LAST_SECONDS = 0.2, 0
        replicated = jax.NamedSharding(sharded(np.ones(4)).sharding.mesh, jax.P())
        def tree(count=96): return [np.random.rand(12 * 2**18 // count) for _ in range(count)]
        show(lambda: 0)
        leaves = show(lambda: jax.device_put(tree()))
        show(lambda: jax.device_put(tree(6), jax.devices()[1]))
        show(lambda: jax.device_put(tree(6), replicated))
        for options in ({}, {"in_shardings": replicated}):
            step = jax.jit(lambda xs: sum(x[0] for x in xs), **options)
            show(lambda: step(tree(6))), show(lambda: step(tree(6)))
        (whole,) = np.float32(tree(1))
        array = show(lambda: jax.make_array_from_callback(whole.shape, replicated, lambda i: whole))
        show(lambda: jax.device_get(leaves))
        show(lambda: np.asarray(array))
    """
    with contextlib.closing(SlowPort(server)) as port:
        _, *screens = launch.program(code, **port.client).succeeds().stdout.splitlines()
    for verb, screen in zip(["uploading"] * 8 + ["downloading"] * 2, screens, strict=True):
        assert set(re.findall(verb + r" \S+ of (\S+) MiB, \S+ MiB/s", screen)) == {"12.0"}, screen
    assert not any(r"\n" in screen for screen in screens)
    assert screens[-1].endswith(r"   \r|")


@pytest.mark.slow
def test_slow_work_shows_on_a_terminal_and_nowhere_else(launch):
    setup = """
        import time
        from pathways_plugin.runtime.machine import Machine
        Machine.compile = lambda *args, stock=Machine.compile: time.sleep(2.5) or stock(*args)
    """
    code = """
        from pathways_plugin.client import monitor
        monitor._FIRST_REPORT_SECONDS = 0.5
        if TERMINAL:
            screen, terminal = os.openpty()
            os.dup2(terminal, 2)
        jax.jit(jnp.negative)(np.random.rand(6 * 2**20 * (not TERMINAL))).block_until_ready()
        if TERMINAL: print(os.read(screen, 9999).decode())
    """
    with contextlib.closing(SlowPort(launch.server("--single-process", setup=setup))) as port:
        shown, quiet = (launch.program(code.replace("TERMINAL", t), **port.client) for t in "10")
        assert "compiling for" in shown.succeeds().stdout
        assert len(quiet.succeeds().stderr.splitlines()) == 1
