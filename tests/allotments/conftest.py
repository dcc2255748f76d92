import pytest
from processes import wait_until

# Each line of input is run, and answered with its value or its error.
CONSOLE = """
    from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python
    def forever(x):
        return jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > -1, jnp.abs, x))(x)
    def there(function):
        on_one = jax.device_put(np.zeros((), np.int32), colocated_cpu_devices(jax.devices())[0])
        call = colocated_python(lambda x: jax.device_put(np.int32(function()), x.sharding))
        return int(call(on_one))
    print([device.id for device in jax.devices()])
    for line in sys.stdin:
        *statements, last = line.split(";")
        try:
            for statement in statements: exec(statement.strip())
            print(eval(last.strip()))
        except Exception as error:
            print(type(error).__name__, " ".join(str(error).split()))
"""
SHAPES = {
    "one machine": ("--cpu-devices", 4),
    "cluster": ("--cpu-devices", 2, "--local-workers", 2),
}


class Console:
    def __init__(self, launch, server, devices=None, name=None, **variables):
        settings = {"target": server.target, "PATHWAYS_DEVICES": devices, **variables}
        self.process = launch.program(CONSOLE, name, **settings)
        self.read = self.process.read_line

    def ready(self):
        self.ids = self.read()
        return self

    def send(self, code):
        self.process.popen.stdin.write(f"{code}\n".encode())

    def ask(self, code):
        self.send(code)
        return self.read()

    def says(self, text):
        wait_until(lambda: text in self.process.stderr or self.process.popen.poll() is not None)
        assert text in self.process.stderr
        return self

    def leave(self):
        self.process.succeeds()


@pytest.fixture(scope="module", params=SHAPES)
def shared_lab(request, shared_launch):
    server = shared_launch.server(*SHAPES[request.param], "--allow-python")
    server.is_cluster = request.param == "cluster"
    yield server
    server.close()


@pytest.fixture
def lab(shared_lab):
    """Four devices, on one machine and on two workers, with nobody on them."""
    wait_until(lambda: not shared_lab.status()["allotments"])
    return shared_lab


@pytest.fixture
def console(launch):
    return lambda *arguments, **settings: Console(launch, *arguments, **settings)
