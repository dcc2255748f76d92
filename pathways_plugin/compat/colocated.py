"""The worker's side of `jax.experimental.colocated_python`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax.experimental.colocated_python import func_backend, obj_backend, serialization

from pathways_plugin.common.errors import StatusError, as_status, invalid


class _Objects(obj_backend._ObjectStore):  # type: ignore[misc]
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
            error.__traceback__ = None  # JAX keeps it, and it would keep every call's arguments.
            raise as_status(error) from None


class Stores:
    """JAX keeps objects and pending results by random numbers, which two clients with one seed
    would share. So each session has its own."""

    def __init__(self, before_making: Callable[[int], object]) -> None:
        self.objects, self.results = _Objects(before_making), func_backend._ResultStore()


# The default serves destructors, which run outside any call.
_stores = contextvars.ContextVar("stores", default=Stores(lambda uid: None))  # noqa: B039


class _OfThisSession:
    def __init__(self, store: str) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_stores.get(), self._store), name)


@functools.cache
def install(devices: tuple[Any, ...]) -> None:
    """Makes pickles name each device by its place in `devices`, as the client does."""
    numbers = {device: number for number, device in enumerate(devices) if device}
    cpus = {number: device for device, number in numbers.items() if device.platform == "cpu"}

    def mesh(mesh: Any) -> Any:
        ids = np.vectorize(numbers.__getitem__, otypes=[int])(mesh.devices)
        return serialization._unreduce_mesh, (ids, mesh.axis_names, mesh.axis_types)

    def device_list(devices: Any) -> Any:
        return serialization._unreduce_device_list, ([numbers[device] for device in devices],)

    def single(sharding: Any) -> Any:
        arguments = numbers[sharding._device], sharding.memory_kind
        return serialization._unreduce_single_device_sharding, arguments

    serialization._get_cpu_device_map = lambda: cpus
    serialization._reduce_mesh = mesh
    serialization._reduce_device_list = device_list
    serialization._reduce_single_device_sharding = single
    obj_backend.SINGLETON_OBJECT_STORE = _OfThisSession("objects")
    func_backend.SINGLETON_RESULT_STORE = _OfThisSession("results")


class Function:
    """Making one runs the client's code."""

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
        jax.block_until_ready(results)  # The failure of a program that it started is its own.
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
        """Only on the function's own devices here. On others, each of its operations would have to
        wait for other workers, or compete with the programs on an accelerator."""
        here, everywhere = self._devices.addressable_device_list, self._all_devices
        wanted = [everywhere[number] for number in placement.get("default_device", ())]
        with contextlib.ExitStack() as stack:
            default = next((device for device in wanted if device in tuple(here)), here[0])
            stack.enter_context(jax.default_device(default))
            for kind, enter in {"mesh": jax.set_mesh, "legacy_mesh": lambda mesh: mesh}.items():
                if told := placement.get(kind):
                    devices = np.reshape([everywhere[n] for n in told["devices"]], told["shape"])
                    if set(devices.flat) == set(here):
                        types = tuple(jax.sharding.AxisType[name] for name in told["types"])
                        stack.enter_context(enter(jax.sharding.Mesh(devices, told["names"], types)))
            yield


def _array(spec: Any, shards: list[Any]) -> Any:
    aval = core.ShapedArray(spec.shape, spec.dtype)
    if spec.sharding.is_fully_addressable:  # Explicit sharding is a part of an array's type.
        aval = core.update_aval_with_sharding(aval, spec.sharding)
    # Unchecked, as jaxlib takes a shard of strings for one of objects.
    return ArrayImpl(aval, spec.sharding, shards, True, True)


def _shards(result: Any, spec: Any) -> list[Any]:
    if not isinstance(result, jax.Array):
        raise invalid(f"It returned a {type(result).__name__}, where it has to return jax.Arrays.")
    if (result.shape, result.dtype) != (spec.shape, spec.dtype):
        raise invalid(f"It returned {result.dtype}{result.shape}, not {spec.dtype}{spec.shape}.")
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
        place = jax.sharding.SingleDeviceSharding(device, memory_kind=spec.sharding.memory_kind)
        return jax.device_put(np.asarray(result)[wanted[device]], place)

    return list(map(shard_for, spec.sharding._addressable_device_assignment))
