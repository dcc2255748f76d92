"""The decisions about GPUs and TPUs that need neither the hardware nor its compiler."""

import types
from unittest import mock

import pytest

from pathways_plugin.cluster.worker import gpus, tpus
from pathways_plugin.common.errors import Code, SetupError, StatusError
from pathways_plugin.compat import collectives
from pathways_plugin.runtime import before_launch


@pytest.mark.parametrize(
    ("operation", "is_ordered"),
    [
        ("reduce-scatter-start(%a)", True),
        ("ragged-all-to-all-start(%a)", True),
        ("send(%a, %token)", True),
        ("recv-done(%a)", True),
        ("not-yet-invented(%a), replica_groups={{0,1}}", True),
        ('custom-call(%a), custom_call_target="mosaic_gpu_v2"', True),
        ('custom-call-start(%a), custom_call_target="my_kernel"', True),
        ('custom-call(%a), custom_call_target="__cublas$lt$matmul"', False),
        ('custom-call(%a), custom_call_target="lapack_spotrf_ffi"', False),
        ('custom-call(%a), custom_call_target="xla_ffi_partitioned_python_gpu_callback"', False),
        ("reduce(%all-gather.1, %send)", False),
    ],
)
def test_what_may_communicate_is_ordered(operation, is_ordered):
    assert collectives.may_be_in(f"  %b = f32[4]{{0}} {operation}\n") == is_ordered


def test_workers_on_one_gpu_look_like_hosts_of_their_own():
    shares = [
        gpus.share("cuda", [0, 2], rank, 4, {"CUDA_VISIBLE_DEVICES": "7,6,5"}) for rank in range(4)
    ]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["7", "7", "5", "5"]
    assert len({share["NCCL_HOSTID"] for share in shares}) == 4
    assert {share["XLA_PYTHON_CLIENT_PREALLOCATE"] for share in shares} == {"false"}
    assert gpus.is_shared(shares[0])
    assert not gpus.is_shared(gpus.share("cuda", [0, 1], 0, 2, {}))
    with pytest.raises(SetupError, match="or a multiple of it"):
        gpus.share("cuda", [0, 1], 0, 3, {})


def test_nccl_stays_on_loopback_if_the_worker_does():
    assert gpus.network("127.0.0.1", {}) == {"NCCL_SOCKET_IFNAME": "lo"}
    assert gpus.network("127.0.0.1", {"NCCL_SOCKET_IFNAME": "ib0"}) == {}
    assert gpus.network("node-1", {}) == {}


def test_a_program_that_fits_only_some_gpus_starts_on_none(local):
    """The figures claim room, as they do when the limit is a whole GPU that others use too."""

    def launch(temporary):
        needs = {"temp_size_in_bytes": temporary, "output_size_in_bytes": 2**20}
        signature = types.SimpleNamespace(name="jit_step", memory_stats=needs)
        before_launch.check_room({4: local[0], 5: local[1]}, signature)

    figures = {"pool_bytes": 2**20, "bytes_in_use": 2**20, "bytes_limit": 2**60}
    with mock.patch.object(type(local[0]), "memory_stats", lambda device: figures):
        launch(2**20)
        with pytest.raises(StatusError, match=r"jit_step needs .* device 4 has no room") as caught:
            launch(2**50)
    assert caught.value.code == Code.RESOURCE_EXHAUSTED


def test_a_tpu_of_several_hosts_is_refused_before_it_is_opened():
    pod = {"TPU_WORKER_HOSTNAMES": "a,b"}
    with pytest.raises(SetupError, match="not supported, and TPU_WORKER_HOSTNAMES names 2 hosts"):
        tpus.check_before_opening(None, pod)
    tpus.check_before_opening("cpu", pod)
    tpus.check_before_opening("tpu", {**pod, "TPU_PROCESS_BOUNDS": "1,1,1"})
    tpus.check_before_opening("tpu", {"TPU_WORKER_HOSTNAMES": "a"})
