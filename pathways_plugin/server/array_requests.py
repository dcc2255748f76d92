"""Requests that make, move, read and free arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from pathways_plugin.common import layouts, versions
from pathways_plugin.common.errors import Code, StatusError, invalid
from pathways_plugin.common.specs import TOKEN, ArraySpec, HostArray
from pathways_plugin.compat.devices import release_host_memory
from pathways_plugin.protocol import arrays, host_data, messages, remap
from pathways_plugin.runtime.dispatcher import Array
from pathways_plugin.runtime.interface import Shard
from pathways_plugin.server.replies import body
from pathways_plugin.server.session import READY_FUTURE, Session
from pathways_plugin.transfers.host_buffers import Upload, as_download

_READY = body(check_value_ready_response={})
_COPIED = body(copy_to_host_buffer_response={})
_DELETED = body(delete_array_response={"deletion_future_handle": READY_FUTURE})
_DESTRUCTED = body(destruct_array_response={})

_Make = Callable[[Session, Any], list[Array]]
_Handler = Callable[[Session, int, Any], None]


def _makes_arrays(handle_field: str, response: str) -> Callable[[_Make], _Handler]:
    """Turns a function that makes arrays into a handler. The client chooses the results' handles
    and ignores the reply, so a failure is stored under those handles, for whoever reads them."""
    many = handle_field.endswith("s")

    def decorate(make: _Make) -> _Handler:
        def handler(session: Session, op_id: int, request: Any) -> None:
            named = getattr(request, handle_field)
            handles = named[:] if many else [named]
            if not all(handles):
                raise invalid(f"{handle_field} must name the results, and 0 is no handle.")
            session.arrays.check_unused(handles)
            try:
                results = make(session, request)
                if len(results) != len(handles):
                    raise invalid(f"{len(handles)} handles were given for {len(results)} arrays.")
            except Exception as error:
                session.arrays.fail(handles, messages.as_status(error))
                raise
            session.arrays.add(handles, results)
            echo = {"array_handles": handles} if many else {"array_handle": named}
            session.replies.succeed(op_id, body(**{response: echo}), awaited=False)

        return handler

    return decorate


@_makes_arrays("array_handle", "make_array_from_host_buffer_response")
def make_array(session: Session, request: Any) -> list[Array]:
    upload = session.host_buffers.claim(request.host_buffer_handle)
    spec = session.allotment.specs.read(request.dtype, request.shape, request.sharding)
    if request.layout:
        raise StatusError(Code.UNIMPLEMENTED, "An upload cannot choose its layout.")
    if spec.shard_shape != spec.shape:
        raise invalid(f"One buffer cannot fill the tiles of {spec}.")
    strides = request.byte_strides.strides[:]
    return [_put(session, spec, [(upload, strides, range(len(spec.devices)))])]


@_makes_arrays("array_handles", "make_arrays_from_host_buffer_shards_response")
def make_arrays(session: Session, request: Any) -> list[Array]:
    # Claim every upload first, so that none stays in the table if the request is then refused.
    claim = session.host_buffers.claim
    claimed = [[claim(b.host_buffer_handle) for b in item.host_buffers] for item in request.specs]
    results = []
    for item, uploads in zip(request.specs, claimed, strict=True):
        spec = session.allotment.specs.read_message(item.array_spec)
        indices = [shards.indices[:] for shards in item.addressable_shard_indices]
        filled = sorted(index for group in indices for index in group)
        if len(indices) != len(uploads) or filled != list(range(len(spec.devices))):
            raise invalid(f"{len(uploads)} buffers at {indices} do not fill each shard of {spec}.")
        for buffer in item.host_buffers:
            dtype, shape = arrays.read_dtype(buffer.dtype), arrays.read_shape(buffer.shape)
            if (dtype, shape) != (spec.dtype, spec.shard_shape):
                raise invalid(f"A buffer of {dtype.name}{list(shape)} is no shard of {spec}.")
        strides = [buffer.byte_strides.strides[:] for buffer in item.host_buffers]
        sources = list(zip(uploads, strides, indices, strict=True))
        results.append(_put(session, spec, sources))
    return results


def _put(
    session: Session,
    spec: ArraySpec,
    sources: list[tuple[Upload, list[int], Sequence[int]]],
) -> Array:
    def parts() -> list[HostArray]:
        shards: dict[int, HostArray] = {}
        for upload, strides, indices in sources:
            part = host_data.from_buffer(upload.data, spec.dtype, spec.shard_shape, strides)
            shards.update(dict.fromkeys(indices, part))
        return [shards[index] for index in range(len(shards))]

    return session.dispatcher.put(spec, [upload.operation for upload, _, _ in sources], parts)


def make_error_arrays(session: Session, op_id: int, request: Any) -> None:
    handles = request.array_handles[:]
    session.arrays.check_unused(handles)
    if request.error.code not in range(Code.CANCELLED, Code.UNAUTHENTICATED + 1):
        raise invalid(f"{request.error.code} is not the code of an error.")
    session.arrays.fail(handles, StatusError(Code(request.error.code), request.error.message))
    reply = body(make_error_arrays_response={"array_handles": handles})
    session.replies.succeed(op_id, reply, awaited=False)


@_makes_arrays("result_handle", "assemble_array_from_single_device_arrays_response")
def assemble(session: Session, request: Any) -> list[Array]:
    handles = request.single_device_array_handles[:]
    shards = session.arrays.get_to_share(handles)
    if not shards or any(len(shard.spec.devices) != 1 for shard in shards):
        raise invalid("An array is assembled from one or more single-device arrays.")
    spec = session.allotment.specs.read_with_dtype(
        shards[0].spec.dtype, request.shape, request.sharding
    ).with_layout(shards[0].spec.layout)  # As jaxlib assumes, even of shards that differ.
    return _rearrange(session, handles, request, [(spec, [(shard, 0) for shard in shards])])


@_makes_arrays("result_handles", "disassemble_into_single_device_arrays_response")
def disassemble(session: Session, request: Any) -> list[Array]:
    return _shards_of(session, request, None)


@_makes_arrays("result_handle", "fully_replicated_shard_response")
def first_shard(session: Session, request: Any) -> list[Array]:
    return _shards_of(session, request, 1)


def _shards_of(session: Session, request: Any, count: int | None) -> list[Array]:
    handles = [request.array_handle]
    (array,) = session.arrays.get_to_share(handles)
    if len(array.spec.devices) == 1 and request.copy_semantics != messages.DONATE_INPUT:
        return [array]
    indices = range(count or len(array.spec.devices))
    return _rearrange(
        session, handles, request, [(array.spec.shard(i), [(array, i)]) for i in indices]
    )


@_makes_arrays("result_handles", "remap_arrays_response")
def remap_shards(session: Session, request: Any) -> list[Array]:
    handles = request.array_handles[:]
    sources = session.arrays.get_to_share(handles)
    specs = [session.allotment.specs.read_message(spec) for spec in request.plan.output_specs]
    picks = remap.read_picks(request.plan, [source.spec for source in sources], specs)
    resolved = [[(sources[source], shard) for source, shard in chosen] for chosen in picks]
    if _jax_of(session) < (0, 11, 2):  # It assumes its sources' layout, whatever the plan says.
        specs = [
            spec.with_layout(next((x.spec.layout for x, _ in chosen if x.spec.layout), spec.layout))
            for spec, chosen in zip(specs, resolved, strict=True)
        ]
    return _rearrange(session, handles, request, list(zip(specs, resolved, strict=True)))


def _jax_of(session: Session) -> tuple[int, ...]:
    """The client's release, which decides what it assumes where a request is silent."""
    return versions.release(session.identity.jax or versions.installed()["jax"])


def _rearrange(
    session: Session,
    handles: list[int],
    request: Any,
    outputs: list[tuple[ArraySpec, list[tuple[Array, int]]]],
) -> list[Array]:
    for spec, picks in outputs:
        _check_shards_fit(spec, picks)
    results = [session.dispatcher.rearrange(spec, picks) for spec, picks in outputs]
    # Plain JAX shares the shards even under ALWAYS_COPY, which jaxlib 0.12 sends for every read.
    _give_away_if_donated(session, handles, request)
    return results


def _check_shards_fit(spec: ArraySpec, picks: list[tuple[Array, int]]) -> None:
    def essence(spec: ArraySpec) -> tuple[object, ...]:
        # JAX calls a token a scalar in one place, and an empty vector in another.
        return spec.dtype, spec.dtype == TOKEN or spec.shard_shape, spec.memory_kind

    devices = tuple(source.spec.devices[index] for source, index in picks)
    if devices != spec.devices or any(essence(source.spec) != essence(spec) for source, _ in picks):
        shards = ", ".join(str(source.spec.shard(index)) for source, index in picks)
        raise invalid(f"{spec} cannot be made of the shards {shards}.")


def _give_away_if_donated(session: Session, handles: list[int], request: Any) -> None:
    if request.copy_semantics == messages.DONATE_INPUT:
        session.arrays.give_away(handles)


@_makes_arrays("result_handles", "copy_arrays_response")
def copy(session: Session, request: Any) -> list[Array]:
    handles, specs = request.array_handles[:], session.allotment.specs
    may_share, jax = request.copy_semantics != messages.ALWAYS_COPY, _jax_of(session)
    results = []
    for source in session.arrays.get_to_share(handles):
        devices = specs.checked_devices(request.device_ids or source.spec.devices)
        if len(devices) != len(source.spec.devices):
            raise invalid(f"{source.spec} cannot be copied to the devices {list(devices)}.")
        # jaxlib 0.11.2 leaves out the default memory kind, and other releases an unchanged one.
        is_kept = not request.HasField("memory_kind") and jax != (0, 11, 2)
        kind = source.spec.memory_kind if is_kept else request.memory_kind
        kind = specs.checked_memory_kind(kind, devices[0])
        spec = dataclasses.replace(source.spec, devices=devices, memory_kind=kind)
        # jaxlib assumes that a copy keeps its layout, except in these cases.
        known = session.allotment.runtime.platform.all_devices
        changes_platform = known[devices[0]].platform != known[source.spec.devices[0]].platform
        if kind == "unpinned_host" or jax == (0, 11, 1) or (changes_platform and jax > (0, 11, 1)):
            spec = spec.with_layout(layouts.DEFAULT)
        results.append(session.dispatcher.copy(source, spec, may_share))
    _give_away_if_donated(session, handles, request)
    return results


@_makes_arrays("result_handles", "reshard_arrays_response")
def reshard(session: Session, request: Any) -> list[Array]:
    handles = request.array_handles[:]
    if len(handles) != len(request.array_specs):
        raise invalid(f"{len(request.array_specs)} specs were given for {len(handles)} arrays.")
    results = []
    for source, target in zip(session.arrays.get(handles), request.array_specs, strict=True):
        spec = session.allotment.specs.read_message(target)
        same_array = (spec.dtype, spec.shape) == (source.spec.dtype, source.spec.shape)
        if not same_array or None in (spec.tiling, source.spec.tiling):
            raise invalid(f"{source.spec} cannot be resharded to {spec}.")
        results.append(session.dispatcher.reshard(source, spec))
    _give_away_if_donated(session, handles, request)
    return results


def copy_to_host(session: Session, op_id: int, request: Any) -> None:
    (array,) = session.arrays.get([request.array_handle])
    handle, strides = request.host_buffer_handle, request.byte_strides.strides[:]
    downloads = session.host_buffers.downloads
    reply = session.replies.when_done(op_id, _COPIED)
    if array.spec.shard_shape != array.spec.shape and array.spec.dtype != TOKEN:
        raise invalid(f"{array.spec} is tiled, so it has to be read shard by shard.")
    if array.spec.dtype == TOKEN:
        downloads[handle] = b""
        session.dispatcher.when_ready([array], reply)
        return

    def store(shard: Shard) -> None:
        if not session.closed:
            downloads[handle] = as_download(shard, array.spec, strides)

    def on_end(error: StatusError | None) -> None:
        if error:
            session.host_buffers.release(handle)
        reply(error)

    staging = session.server.allotments.is_cluster and session.dispatcher.driver.staging
    if strides or not (staging and staging.suits(array.spec)):  # It will wait on this machine.
        session.host_buffers.reserve(handle, array.spec.shard_bytes)
    session.dispatcher.fetch(array, store, on_end)


def check_ready(session: Session, op_id: int, request: Any) -> None:
    values = session.arrays.get(request.value_handles[:])
    session.dispatcher.when_ready(values, session.replies.when_done(op_id, _READY))


def is_deleted(session: Session, op_id: int, request: Any) -> None:
    deleted = session.arrays.is_deleted(request.array_handle)
    session.replies.succeed(op_id, body(is_array_deleted_response={"deleted": deleted}))


def delete(session: Session, op_id: int, request: Any) -> None:
    session.arrays.delete(request.array_handle[:])
    release_host_memory()
    session.replies.succeed_batched(op_id, _DELETED)


def destruct(session: Session, op_id: int, request: Any) -> None:
    session.arrays.forget(request.array_handle[:])
    release_host_memory()
    session.replies.succeed_batched(op_id, _DESTRUCTED)
