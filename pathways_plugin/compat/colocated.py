"""Unpickles and calls a `jax.experimental.colocated_python` function, beside the devices."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax.experimental.colocated_python import func_backend, obj_backend, serialization

from pathways_plugin.common import layouts
from pathways_plugin.common.errors import StatusError, as_status, invalid
from pathways_plugin.compat.shards import with_layout


class _Objects(obj_backend._ObjectStore):  # type: ignore[misc]
    """JAX's store of colocated objects, which here calls `before_making` for each new one."""

    def __init__(self, before_making: Callable[[int], object]) -> None:
        super().__init__()
        self._before_making = before_making

    def get_or_create(self, uid: int, initializer: Callable[[], Any]) -> Any:
        def make() -> Any:
            self._before_making(uid)
            try:
                return initializer()
            except (SystemExit, KeyboardInterrupt) as error:
                # JAX records only an Exception, and would leave the next call waiting for good.
                raise RuntimeError(f"The constructor raised {error!r}.") from error

        try:
            return super().get_or_create(uid, make)
        except StatusError as error:
            error.__traceback__ = None  # JAX keeps the error, whose frames hold the arguments.
            raise as_status(error) from None


class Stores:
    """One session's colocated objects and pending results."""

    def __init__(self, before_making: Callable[[int], object]) -> None:
        self.objects, self.results = _Objects(before_making), func_backend._ResultStore()


# The default serves destructors, which run outside any call.
_stores = contextvars.ContextVar("stores", default=Stores(lambda uid: None))  # noqa: B039


class _OfThisSession:
    """Forwards to that store of the session whose function is running."""

    def __init__(self, store: str) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_stores.get(), self._store), name)


def install_stores() -> None:
    obj_backend.SINGLETON_OBJECT_STORE = _OfThisSession("objects")
    func_backend.SINGLETON_RESULT_STORE = _OfThisSession("results")


_numbers: dict[Any, int] = {}  # Each device's id as clients know it.
_cpus: dict[int, Any] = {}


def number_devices(devices: Sequence[Any]) -> None:
    """`devices` is indexed by the clients' ids, and has None for a device that is down."""
    global _numbers, _cpus
    _numbers = {device: number for number, device in enumerate(devices) if device}
    _cpus = {number: device for device, number in _numbers.items() if device.platform == "cpu"}


def install_device_numbers() -> None:
    def mesh(mesh: Any) -> Any:
        ids = np.vectorize(_numbers.__getitem__, otypes=[int])(mesh.devices)
        return serialization._unreduce_mesh, (ids, mesh.axis_names, mesh.axis_types)

    def device_list(devices: Any) -> Any:
        return serialization._unreduce_device_list, ([_numbers[device] for device in devices],)

    def single(sharding: Any) -> Any:
        arguments = _numbers[sharding._device], sharding.memory_kind
        return serialization._unreduce_single_device_sharding, arguments

    serialization._get_cpu_device_map = lambda: _cpus
    serialization._reduce_mesh = mesh
    serialization._reduce_device_list = device_list
    serialization._reduce_single_device_sharding = single


class LoadedFunction:
    """An unpickled function. Unpickling can run any of the client's code."""

    def __init__(self, pickled: bytes, stores: Stores, devices: Sequence[Any]) -> None:
        self._stores, self._all_devices = stores, devices
        with self._in_its_session():
            loaded = serialization._deserialize(pickled)
        self._function: Callable[..., Any] = loaded[0]
        self._in_tree, self._inputs, _, self._outputs, self._devices = loaded[1:]

    def __call__(
        self,
        arguments: Sequence[list[Any]],
        placement: Mapping[str, Any],
        as_in_the_client: contextlib.AbstractContextManager[None],
    ) -> list[list[Any]]:
        """Each argument and each result is a list of shards, in the order of its devices."""
        arrays = [_array(*pair) for pair in zip(self._inputs, arguments, strict=True)]
        with self._in_its_session(), as_in_the_client, self._placed(placement):
            args, kwargs = jax.tree.unflatten(self._in_tree, arrays)
            results = jax.tree.leaves(self._function(*args, **kwargs))
        jax.block_until_ready(results)  # So that a program's failure is reported as this call's.
        if len(results) != len(self._outputs):
            raise invalid(f"It returned {len(results)} arrays, not {len(self._outputs)}.")
        return [_shards(*pair) for pair in zip(results, self._outputs, strict=True)]

    @contextlib.contextmanager
    def _in_its_session(self) -> Iterator[None]:
        token = _stores.set(self._stores)
        try:
            yield
        finally:
            _stores.reset(token)

    @contextlib.contextmanager
    def _placed(self, placement: Mapping[str, Any]) -> Iterator[None]:
        """Enters the client's default device and mesh, if they are the function's own devices in
        this process. On any others, its operations would wait for other workers, or compete with
        the programs on an accelerator."""
        here, everywhere = self._devices.addressable_device_list, self._all_devices
        wanted = [everywhere[number] for number in placement.get("default_device", ())]
        with contextlib.ExitStack() as stack:
            default = next((device for device in wanted if device in tuple(here)), here[0])
            stack.enter_context(jax.default_device(default))
            for kind, enter in {"mesh": jax.set_mesh, "legacy_mesh": lambda mesh: mesh}.items():
                if described := placement.get(kind):
                    devices = np.reshape(
                        [everywhere[n] for n in described["devices"]], described["shape"]
                    )
                    if set(devices.flat) == set(here):
                        types = tuple(jax.sharding.AxisType[name] for name in described["types"])
                        stack.enter_context(
                            enter(jax.sharding.Mesh(devices, described["names"], types))
                        )
            yield


def _array(spec: Any, shards: list[Any]) -> Any:
    aval = core.ShapedArray(spec.shape, spec.dtype)
    if spec.sharding.is_fully_addressable:  # Explicit sharding is a part of an array's type.
        aval = core.update_aval_with_sharding(aval, spec.sharding)
    # jaxlib's checks are skipped, as they mistake a shard of strings for one of objects.
    return ArrayImpl(aval, spec.sharding, shards, True, True)


def _shards(result: Any, spec: Any) -> list[Any]:
    """Checks a result against its declared spec, and gives its shard for each device here."""
    if not isinstance(result, jax.Array):
        raise invalid(f"It returned a {type(result).__name__}, where it has to return jax.Arrays.")
    if (result.shape, result.dtype) != (spec.shape, spec.dtype):
        raise invalid(f"It returned {result.dtype}{result.shape}, not {spec.dtype}{spec.shape}.")
    result = with_layout(result, layouts.DEFAULT)  # The client expects that of every result.
    if spec.sharding.is_fully_addressable and not result.sharding.is_equivalent_to(
        spec.sharding, result.ndim
    ):
        result = jax.device_put(result, spec.sharding)
    held = {shard.device: shard for shard in result.addressable_shards}
    wanted = spec.sharding.addressable_devices_indices_map(spec.shape)

    def shard_for(device: Any) -> Any:
        if device in held and held[device].index == wanted[device]:
            return held[device].data
        if not (result.is_fully_addressable or result.is_fully_replicated):
            raise invalid(f"It returned an array in {result.sharding}, not {spec.sharding}.")
        sharding = jax.sharding.make_single_device_sharding(
            device, memory_kind=spec.sharding.memory_kind
        )
        return jax.device_put(np.asarray(result)[wanted[device]], sharding)

    return list(map(shard_for, spec.sharding._addressable_device_assignment))
