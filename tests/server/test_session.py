"""A real session on real devices, with no transport."""

import gc
import weakref

import numpy as np
import pytest
import raw
from hypothesis import given, settings
from hypothesis import strategies as st

from pathways_plugin.protocol import messages

REUSE = {"copy_semantics": messages.REUSE_INPUT}


def shards_of(peer, array, count):
    handles = [peer.new_handle() for _ in range(count)]
    fields = {"array_handle": array, "result_handles": handles, **REUSE}
    peer.call("disassemble_into_single_device_arrays", **fields)
    return handles


def assemble(peer, shards, spec):
    handle = peer.new_handle()
    fields = {"shape": spec["shape"], "sharding": spec["sharding"], "result_handle": handle}
    kind = "assemble_array_from_single_device_arrays"
    peer.send(kind, single_device_array_handles=shards, **fields, **REUSE)
    return handle


def read_error(peer, array):
    return peer.error_of("check_value_ready", value_handles=[array])


def test_work_waits_for_its_upload_while_other_reads_go_on(peer):
    program, finished, late = (
        peer.compile(lambda x: x * 2, (2,)),
        peer.put([5]),
        peer.announce((2,)),
    )
    result = peer.execute(program, late)
    waiting = peer.send("check_value_ready", value_handles=[result])
    assert peer.get(finished) == [5]
    assert not peer.replies_to(waiting)
    peer.upload(late, np.float32([1, 2]).tobytes())
    assert peer.reply_to(waiting).HasField("check_value_ready_response")
    assert peer.get(result) == [2, 4]


@pytest.mark.parametrize("end", ["delete", "donate"])
def test_a_read_sees_the_value_from_before_a_later_delete_or_donation(peer, end):
    program = peer.compile(lambda x: x + 1, (2**19,), donate=0)
    late = peer.announce((2**19,))
    array = peer.execute(program, late)
    reading = peer.send("copy_to_host_buffer", array_handle=array, host_buffer_handle=999)
    if end == "delete":
        peer.call("delete_array", array_handle=[array])
    else:
        peer.execute(program, array)
    peer.upload(late, bytes(2**21))
    assert peer.reply_to(reading).HasField("copy_to_host_buffer_response")
    assert set(np.frombuffer(peer.session.host_buffers.downloads[999], np.float32)) == {1}
    assert peer.call("is_array_deleted", array_handle=array).deleted


def test_aliases_survive_a_destruct_but_not_a_delete(peer):
    first, second = peer.put([1], (0, 1)), peer.put([2], (0, 1))
    kept, lost = shards_of(peer, first, 2), shards_of(peer, second, 2)
    copied = peer.new_handle()
    peer.call("copy_arrays", array_handles=[second], result_handles=[copied], copy_semantics=1)
    peer.call("destruct_array", array_handle=[first])
    peer.call("delete_array", array_handle=[second])
    assert [peer.get(shard) for shard in [*kept, copied]] == [[1], [1], [2]]
    assert "deleted or donated" in read_error(peer, lost[1])


def test_shared_memory_is_counted_once_and_freed_with_its_last_name(peer):
    array = peer.put(np.zeros(100), (0, 1))
    shards = shards_of(peer, array, 2)
    assert peer.session.bytes_held() == 800
    peer.call("destruct_array", array_handle=[array, shards[0]])
    assert peer.session.bytes_held() == 400
    peer.call("destruct_array", array_handle=[shards[1]])
    assert peer.session.bytes_held() == 0


def test_a_closed_session_frees_its_arrays_without_the_garbage_collector(peer):
    program, array = peer.compile(lambda x, y: x + y, (1,), (1,)), peer.put([1])
    peer.execute(program, array, peer.announce((1,)))
    value = weakref.ref(peer.session.arrays.get([array])[0].value)
    gc.disable()
    try:
        peer.session.close()
        peer.session.run()
        assert value() is None
    finally:
        gc.enable()


def test_a_failure_passes_to_everything_made_from_it(peer):
    program = peer.compile(lambda x: x + 1, (1,))
    peer.call("make_error_arrays", error={"code": 15, "message": "lost"}, array_handles=[500])
    assert read_error(peer, peer.execute(program, peer.execute(program, 500))) == "DATA_LOSS: lost"
    assert peer.get(peer.execute(program, peer.put([1]))) == [2]


def test_an_upload_that_never_comes_fails_and_lets_later_work_run(connect):
    peer = connect(link_timeout=0.2)
    program = peer.compile(lambda x: x + 1, (1,))
    stuck, later = peer.execute(program, peer.announce((1,))), peer.execute(program, peer.put([1]))
    assert read_error(peer, stuck).startswith("ABORTED: An array's data never came")
    assert peer.get(later) == [2]


@pytest.mark.parametrize("how", ["timed out", "deleted"])
def test_an_upload_that_comes_after_it_was_given_up_is_dropped(connect, how):
    peer = connect(link_timeout=0.05)
    if how == "timed out":
        read_error(peer, handle := peer.announce((1,)))
    else:
        peer.session.host_buffers.discard(handle := 5)
    peer.upload(handle, bytes(4))
    assert peer.session.bytes_held() == 0


def test_an_upload_of_the_wrong_size_fails_its_array(peer):
    array = peer.announce((3,))
    peer.upload(array, bytes(8))
    assert (
        read_error(peer, array) == "INVALID_ARGUMENT: float32[3] needs 12 bytes, but 8 were sent."
    )


def test_an_upload_too_large_for_the_host_fails_its_array(connect):
    peer = connect(max_transfer_size=2**60)
    array = peer.announce((2**56,))
    peer.session.host_buffers.begin(array, 2**58)
    assert read_error(peer, array).startswith("RESOURCE_EXHAUSTED: The server has no host memory")


def test_a_backlog_holds_the_sender_until_it_clears(connect):
    peer, room = connect(max_queued_steps=10), []
    program, array = peer.compile(lambda x: x + 1, (1,)), peer.announce((1,))
    late = array
    for _ in range(20):
        array = peer.execute(program, array)
    peer.session.dispatcher.queue.when_there_is_room(lambda: room.append(True))
    assert not room
    peer.upload(late, bytes(4))
    assert room
    assert peer.get(array) == [20]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (raw.spec((2,), (9,)), "distinct devices from 0 to 3, got [9]"),
        (raw.spec((2,), (1, 1)), "distinct devices"),
        (raw.spec((-2,)), "No array can have the shape [-2]"),
        (raw.spec((2,), memory_kind="attic"), "no memory of kind 'attic'"),
        (raw.spec((2,), (0, 1), tiling=raw.tiles(3)), "does not cover 2 devices"),
        (raw.spec((2,), (0, 1), tiling=raw.tiles(1, 2)), "does not fit the shape [2]"),
        (raw.spec((2,), (0, 1), tiling=raw.tiles(2)), "One buffer cannot fill the tiles"),
        ({**raw.spec((2,)), "dtype": b"\x08\x63\xff"}, "pars"),
        ({**raw.spec((2,)), "dtype": b"\x08\x50"}, "does not know the dtype number 80"),
        ({**raw.spec((2,)), "byte_strides": {"strides": [-4]}}, "strides [-4] do not fit"),
    ],
)
def test_a_malformed_array_is_an_error_when_read(peer, fields, message):
    peer.upload(7, bytes(8))
    peer.send("make_array_from_host_buffer", host_buffer_handle=7, array_handle=7, **fields)
    assert message in read_error(peer, 7)
    assert peer.session.bytes_held() == 0


def test_unknown_handles_are_errors_that_elastic_code_does_not_retry(peer):
    errors = [
        read_error(peer, 404),
        peer.error_of("loaded_executable_metadata", loaded_executable_handle=404),
        peer.error_of("loaded_executable_fetch_execute_result", result_status_handle=404),
        peer.error_of("check_future", future_handle=404),
        read_error(peer, peer.execute(404)),
    ]
    assert all(error.startswith("INVALID_ARGUMENT") and "404" in error for error in errors)
    inner = peer.call("loaded_executable_cost_analysis", loaded_executable_handle=404).status
    assert "404" in inner.message


def test_a_handle_in_use_keeps_its_array(peer):
    array = peer.put([1])
    error = peer.error_of("copy_arrays", array_handles=[peer.put([2])], result_handles=[array])
    assert error.startswith("ALREADY_EXISTS")
    assert peer.get(array) == [1]


def test_arguments_that_do_not_fit_the_program_are_refused(peer):
    program = peer.compile(lambda x: x + 1, (1,))
    assert "takes 1 arguments, not 0" in read_error(peer, peer.execute(program))
    assert "runs on [0], but got" in read_error(peer, peer.execute(program, peer.put([1], (2,))))
    assert "takes shards of float32[1]" in read_error(peer, peer.execute(program, peer.put([1, 2])))


def test_shards_that_do_not_fit_are_not_assembled(peer):
    shards = [peer.put([1], (0,)), peer.put([1, 2], (1,))]
    array = assemble(peer, shards, raw.spec((2,), (0, 1), tiling=raw.tiles(2)))
    assert "cannot be made of the shards" in read_error(peer, array)


def test_a_program_that_does_not_parse_names_the_servers_version(peer):
    fields = raw.compile_fields(lambda x: x, (1,))
    fields["program"]["data"] = b"not MLIR"
    assert "The server's jaxlib 0." in peer.error_of("compile", **fields)


def test_a_request_that_does_not_parse_is_answered(peer):
    peer.send_bytes(raw.request(77, "init").SerializeToString() + b"\x7a\x01\xff")
    assert "does not parse" in peer.reply_to(77).response_metadata.status.message


@pytest.mark.parametrize("form", ["ranges", "devices"])
def test_both_forms_of_a_remap_plan(peer, form):
    shards = [peer.put([device], (device,)) for device in range(4)]
    whole = assemble(peer, shards, raw.spec((4,), (0, 1, 2, 3), tiling=raw.tiles(4)))
    plan = {"output_specs": [raw.spec((2,), (1, 3), tiling=raw.tiles(2))]}
    if form == "ranges":
        source = {"from_start": [1], "from_end": [4], "from_step": [2]}
        plan["mappings"] = [{**source, "to_start": [0], "to_end": [2], "to_step": [1]}]
    else:
        parts = [{"device_list": {"device_ids": [3, 1]}}]
        plan["input_devices_for_output"] = [{"input_devices": parts}]
    peer.call("remap_arrays", plan=plan, array_handles=[whole], result_handles=[600], **REUSE)
    assert [peer.get(shard) for shard in shards_of(peer, 600, 2)] == [[1], [3]]


def test_a_download_in_column_order(peer):
    array = peer.put([[1, 2, 3], [4, 5, 6]])
    assert peer.get(array, byte_strides={"strides": [4, 8]}) == [1, 4, 2, 5, 3, 6]


def test_the_default_device_assignment_is_replica_major(peer):
    reply = peer.call("get_default_device_assignment", num_replicas=2, num_partitions=2)
    columns = reply.device_assignment.computation_devices
    assert [column.replica_device_ids for column in columns] == [[0, 2], [1, 3]]
    assert "do not fit 4" in peer.error_of(
        "get_default_device_assignment", num_replicas=2**60, num_partitions=1
    )


def test_tracebacks_are_released_once_each_and_only_on_replies_that_nobody_keeps(peer):
    array = peer.put([1])
    for context in range(1, 301, 3):
        peer.send("check_value_ready", context=context, value_handles=[404] * (context % 2))
        peer.send("delete_array")
        peer.send("is_array_deleted", context=context + 1, array_handle=array)
        names = {"array_handle": array, "result_handle": 1000 + context}
        peer.send("fully_replicated_shard", context=context + 2, **names)
    in_the_run = [r for r in peer.replies if r.WhichOneof("response")]
    in_the_run = [r for r in in_the_run if r.response_metadata.seq_num != 2**55]
    assert all(reply.HasField("fully_replicated_shard_response") for reply in in_the_run)
    assert [reply.response_metadata.seq_num for reply in in_the_run] == [0, 1, 2, 3]
    released = [i for r in in_the_run for i in r.response_metadata.destroyed_user_context_ids]
    assert released == list(range(1, 4 * 66 + 1))


@settings(max_examples=300)
@given(st.data())
def test_a_corrupted_request_gets_one_answer_and_the_session_goes_on(connect, data):
    peer = connect()
    array, both = peer.put([1, 2], (0, 1)), {"copy_semantics": 2, "result_handles": [51, 52]}
    target = raw.spec((2,), (2, 3), tiling=raw.tiles(2))
    kind, fields = data.draw(
        st.sampled_from(
            [
                ("make_array_from_host_buffer", {**target, "array_handle": 50}),
                ("disassemble_into_single_device_arrays", {"array_handle": array, **both}),
                ("copy_arrays", {"array_handles": [array] * 2, "device_ids": [3, 2], **both}),
                (
                    "reshard_arrays",
                    {"array_handles": [array] * 2, "array_specs": [target] * 2, **both},
                ),
                ("get_default_layout", {"dtype": target["dtype"], "dims": [2, 3]}),
            ]
        )
    )
    envelope = messages.Envelope(request_metadata={"op_id": 1000}).SerializeToString()
    corrupted = bytearray(raw.request(1000, kind, **fields).SerializeToString())
    places = st.integers(len(envelope) + 3, len(corrupted) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3)):
        corrupted[place] = byte
    peer.send_bytes(bytes(corrupted))
    peer.reply_to(1000)
    assert peer.get(peer.put([3])) == [3]
    peer.session.close()
