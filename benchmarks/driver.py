"""One contender's process. It reads a measurement's name from each line, and prints its result."""

import functools
import json
import os
import sys

import workloads


class Here:
    def __init__(self, kind, arguments):
        self._instance = kind(*arguments)

    def bind(self, method):
        return getattr(self._instance, method)

    def fetch(self, method, *arguments):
        return getattr(self._instance, method)(*arguments)


class Holder:
    """The Ray actor. Arrays stay inside it, as they do in our server."""

    def load(self, name, arguments):
        self._instance = getattr(workloads, name)(*arguments)

    def run(self, method, *arguments):
        return getattr(self._instance, method)(*arguments)


class InRay:
    def __init__(self, kind, arguments):
        self._ray, self._actor = start_ray()
        self._ray.get(self._actor.load.remote(kind.__name__, arguments))

    def bind(self, method):
        return functools.partial(self._actor.run.remote, method)

    def fetch(self, method, *arguments):
        return self._ray.get(self._actor.run.remote(method, *arguments))


@functools.cache
def start_ray():
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Stay on loopback.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1",
        # Ray asks for a cloud metadata server even so. This sends the question nowhere.
        http_proxy="http://127.0.0.1:9",
        no_proxy="127.0.0.1,localhost",
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    import driver
    import ray

    ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=2**31)
    return ray, ray.remote(driver.Holder).remote()


def main(contender, *settings):
    if contender == "multi":  # One of two processes in multi-controller JAX, on loopback.
        import jax

        from pathways_plugin.compat import distributed

        jax.config.update("jax_num_cpu_devices", 1)
        distributed.join(settings[0], int(settings[1]), 2, "127.0.0.1")
    if contender == "socket":  # As if the server were on another machine.
        from pathways_plugin.transfers import shared_memory

        shared_memory.challenge = str
    loaded = remote = None
    results = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)  # Gloo prints there.
    for line in sys.stdin:
        name, arguments, count = json.loads(line)
        kind = getattr(workloads, name)
        if loaded != (name, arguments):
            loaded, remote = (name, arguments), None
            remote = (InRay if contender == "ray" else Here)(kind, arguments)
            kind.measure(remote, min(count, 3))  # Compiles.
            kind.measure(remote, count)
        print(kind.measure(remote, count), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
