"""The work that is timed. The same classes run in the driver's process, or inside a Ray actor.

`measure` runs in the driver. It reaches the instance through `remote.call`, which does not wait,
and `remote.fetch`, which does, and gives the seconds for one operation.
"""

import functools
import socket
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

TRANSFER_BYTES = 128 * 2**20


def seconds_each(count, operation, finish=lambda: None):
    start = time.perf_counter()
    for _ in range(count):
        operation()
    finish()
    return (time.perf_counter() - start) / count


class Chain:
    """Each call takes the last one's result, and only the final one is waited for."""

    def __init__(self):
        self.function, self.state = jax.jit(lambda x: x + 1), jnp.zeros(())

    def step(self):
        self.state = self.function(self.state)

    def finish(self):
        jax.block_until_ready(self.state)

    @staticmethod
    def measure(remote, count):
        return seconds_each(count, remote.bind("step"), lambda: remote.fetch("finish"))


class Step(Chain):
    """Layers of a network, as many as make the step the wanted length."""

    def __init__(self, width, layers):
        def forward(x, weights):
            return jax.lax.fori_loop(0, layers, lambda _, x: jnp.tanh(x @ weights), x)

        weights = jax.random.orthogonal(jax.random.key(0), width) * 2
        compiled = jax.jit(forward)
        self.function, self.state = lambda x: compiled(x, weights), weights


class Busy(Step):
    """Keeps steps queued for `count` seconds, and reads a result now and then."""

    def run_for(self, seconds):
        start, steps, earlier = time.perf_counter(), 0, self.state
        while time.perf_counter() - start < seconds:
            earlier, waited_for = self.state, earlier
            for _ in range(5):
                self.step()
            waited_for.block_until_ready()
            steps += 5
        self.finish()
        return (time.perf_counter() - start) / steps

    @staticmethod
    def measure(remote, count):
        return remote.fetch("run_for", count)


class Leaves(Chain):
    def __init__(self, leaves):
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        self.state = jax.device_put([np.zeros(4 * jax.device_count(), np.float32)] * leaves, rows)
        self.function = jax.jit(lambda state: [x + 1 for x in state], donate_argnums=0)


class AwaitedLeaves(Leaves):
    def step(self):
        super().step()
        self.finish()


class DataParallel(Chain):
    """A training step whose batch is split over all devices, and whose gradients are summed."""

    def __init__(self, rows, width=128, layers=4):
        def train(weights, batch):
            def loss(weights):
                return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, batch).var()

            return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, jax.grad(loss)(weights))

        mesh = jax.sharding.Mesh(jax.devices(), "x")
        everywhere, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("x")))
        batch = jax.jit(
            lambda: jax.random.normal(jax.random.key(0), (rows, width)), out_shardings=split
        )()
        self.state = jax.jit(lambda: [jnp.eye(width)] * layers, out_shardings=everywhere)()
        compiled = jax.jit(train, out_shardings=everywhere)
        self.function = lambda weights: compiled(weights, batch)


class Fetch(Chain):
    def step(self):
        self.state = self.function(self.state)
        return float(self.state)

    @staticmethod
    def measure(remote, count):
        return seconds_each(count, lambda: remote.fetch("step"))


class PutAndFetch(Chain):
    def step(self, value):
        return float(self.function(jax.device_put(value)))

    @staticmethod
    def measure(remote, count):
        value = np.ones((), np.float32)
        return seconds_each(count, lambda: remote.fetch("step", value))


class Metrics(Step):
    """A step, and then `float` of each of its 20 metrics."""

    def __init__(self, width, layers):
        super().__init__(width, layers)
        forward = self.function
        self.function = jax.jit(lambda x: (y := forward(x), [y[i].sum() for i in range(20)]))

    def step(self):
        self.state, metrics = self.function(self.state)
        return [float(metric) for metric in metrics]

    measure = staticmethod(Fetch.measure)


class Upload:
    """To one device or, with `split`, to two."""

    def __init__(self, size=TRANSFER_BYTES, split=False):
        mesh = jax.sharding.Mesh(jax.devices()[: 1 + split], "x")
        self.size, self.sharding = size, jax.NamedSharding(mesh, jax.P("x"))

    def get_size(self):
        return self.size

    def put(self, values):
        jax.device_put(values, self.sharding).block_until_ready()

    @staticmethod
    def measure(remote, count):
        values = np.ones(remote.fetch("get_size"), np.uint8)
        return seconds_each(count, lambda: remote.fetch("put", values))


class Download(Upload):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.make = jax.jit(lambda: jnp.ones(self.size, np.uint8), out_shardings=self.sharding)

    def prepare(self):
        self.array = jax.block_until_ready(self.make())

    def get(self):
        return np.asarray(self.array)

    @staticmethod
    def measure(remote, count):
        total = 0
        for _ in range(count):
            remote.fetch("prepare")  # JAX keeps the host copy of an array that was read.
            total += seconds_each(1, lambda: remote.fetch("get"))
        return total / count


class GetTree(Download):
    def __init__(self, leaves):
        x, spread = jnp.ones(4), jax.jit(lambda x: [x + i for i in range(leaves)])
        self.make = lambda: spread(x)

    def get(self):
        return jax.device_get(self.array)


class Move:
    """Leaves that are split by rows over two devices go to two others, by rows or by columns."""

    def __init__(self, leaves, side, by_columns):
        meshes = [jax.sharding.Mesh(jax.devices()[at : at + 2], "x") for at in (0, 2)]
        self.target = jax.NamedSharding(meshes[1], jax.P(None, "x") if by_columns else jax.P("x"))
        rows = jax.NamedSharding(meshes[0], jax.P("x"))
        make = jax.jit(lambda i: jnp.full((side, side), i, jnp.float32), out_shardings=rows)
        self.tree = jax.block_until_ready([make(i) for i in range(leaves)])

    def step(self):
        jax.block_until_ready(jax.device_put(self.tree, self.target))

    measure = staticmethod(Fetch.measure)


class BareStream:
    """As many bytes on one TCP connection over loopback, into new memory."""

    def __init__(self, leaves, side):
        self.tree = [np.ones((side, side), np.float32) for _ in range(leaves)]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.sender = socket.create_connection(listener.getsockname())
            self.receiver = listener.accept()[0]

    def step(self):
        threading.Thread(target=lambda: [self.sender.sendall(x) for x in self.tree]).start()
        for leaf in [np.empty_like(x) for x in self.tree]:
            assert self.receiver.recv_into(leaf, 0, socket.MSG_WAITALL) == leaf.nbytes

    measure = staticmethod(Fetch.measure)


class Decode:
    """Greedy decoding, with each token read by the driver before the next is asked for."""

    def __init__(self, random_weights):
        import gpt2

        self.decoder = gpt2.Decoder(random_weights)

    def restart(self):
        self.decoder.restart()

    def step(self):
        return self.decoder.next_token()

    @staticmethod
    def measure(remote, count):
        remote.fetch("restart")
        return seconds_each(count, lambda: remote.fetch("step"))
