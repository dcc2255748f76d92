"""Checkpoints and profiles in MinIO, a real S3 server."""

import shutil
import socket

import pytest
from processes import free_port, wait_until

KEY, SECRET = "tester", "only-for-this-test"
PROGRAM = """
import orbax.checkpoint as ocp, s3fs
from orbax.checkpoint import v1
store = s3fs.S3FileSystem()
store.mkdir("bucket")
state = {"x": sharded(np.arange(2.0**16)), "key": jax.random.key(1), "step": 3}
def check(restored):
    assert (restored["x"] == state["x"]).all() and restored["key"] == state["key"]
    assert restored["step"] == 3
options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager("s3://bucket/run", options=options) as manager:
    for step in (1, 2, 3):
        manager.save(step, args=ocp.args.StandardSave(state))
store.rm("bucket/run/3/commit_success.txt")  # As if it had been cut short.
with ocp.CheckpointManager("s3://bucket/run") as manager:
    assert manager.all_steps() == [2], manager.all_steps()
    check(manager.restore(2, args=ocp.args.StandardRestore(state)))
v1.save_pytree("s3://bucket/v1", state)
check(v1.load_pytree("s3://bucket/v1", state))
with jax.profiler.trace("s3://bucket/trace"):
    jnp.ones(3).block_until_ready()
store.invalidate_cache()
print(*store.find("bucket"))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("minio"), reason="needs the program minio")
def test_a_save_and_a_restore(launch, tmp_path):
    port = free_port()
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": tmp_path}
    launch.command("minio", "server", "--address", f"127.0.0.1:{port}", "data", **settings)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening)
    aws = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
    aws |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    server = launch.server("--cpu-devices", 4, "--storage-root", "s3://bucket", **aws)
    program = launch.program(PROGRAM, target=server.target, ENABLE_PATHWAYS_PERSISTENCE=1, **aws)
    stored = program.succeeds().stdout
    assert "bucket/run/2/default/ocdbt.process_worker0/manifest.ocdbt" in stored
    assert stored.count(".xplane.pb") == 2
