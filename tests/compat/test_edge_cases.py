"""Cases in which a patch has to act differently for different callers."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pathways_plugin.client import servers
from pathways_plugin.client.patches import interchange
from pathways_plugin.compat.plugin_executable import PluginExecutable


def test_only_the_programs_own_is_deleted_asks_the_server(remote, monkeypatch):
    x, started, start = jax.device_put(np.arange(4), remote[0]) + 1, [], PluginExecutable.start
    np.asarray(x)
    monkeypatch.setattr(PluginExecutable, "start", lambda *a: started.append(1) or start(*a))
    assert x.format.layout is not None
    assert (x.tolist(), len(x.addressable_shards), started) == ([1, 2, 3, 4], 1, [])
    assert (x.is_deleted(), started) == (False, [1])
    x.delete()
    assert x.format.layout is None
    with pytest.raises(RuntimeError, match="has been deleted"):
        x.tolist()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="only C can offer it before 3.12")
@pytest.mark.parametrize("interrupted", [memoryview, np.asarray])
@pytest.mark.parametrize("later", [np.asarray, jax.device_get])
def test_an_interrupted_read_raises_exactly_once(remote, monkeypatch, interrupted, later):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    x = jnp.arange(3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(interchange, "_buffer", interrupt)
        interrupted(x)
    try:
        assert later(x).tolist() == [0, 1, 2]
    except KeyboardInterrupt:
        pytest.fail("It was raised again.")


def test_steps_in_a_callback_are_not_remembered_for_ever(remote):
    step, remembered = jax.jit(jnp.negative), []

    def run_steps():
        x = jax.device_put(1, remote[0])
        for _ in range(500):
            x = step(x)
        remembered.append(len(servers.of(remote[0].client).throttle._recent))

    jax.jit(lambda: jax.debug.callback(run_steps))()
    jax.effects_barrier()
    assert 0 < remembered[0] < 200


def test_orbax_may_start_jax_from_inside_its_check_for_safetensors(launch, server):
    launch.program(
        """
        from orbax.checkpoint.experimental.v1._src.layout import safetensors_layout
        from orbax.checkpoint.utils import is_pathways_backend
        assert not jax._src.xla_bridge.backends_are_initialized()
        safetensors_layout.SafetensorsLayout()
        assert is_pathways_backend()
        """,
        target=server.target,
    ).succeeds()
