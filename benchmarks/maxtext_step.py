"""A small MaxText model's training step, on plain JAX and through an embedded server, in turns.

maxtext-env/bin/python benchmarks/maxtext_step.py        (docs/frameworks.md makes that environment)
"""

import json
import pathlib
import statistics
import subprocess
import sys
import sysconfig
import tempfile

from contenders import PLAIN, environment

ROUNDS, STEPS, WARM_UP_STEPS = 3, 60, 10
CONFIG = pathlib.Path(sysconfig.get_path("purelib"), "maxtext/configs/decoupled_base_test.yml")
FLAGS = f"""
    run_name=run dataset_type=synthetic skip_jax_distributed_system=true dtype=float32
    base_num_decoder_layers=2 base_emb_dim=128 base_mlp_dim=256 head_dim=16 base_num_query_heads=4
    base_num_kv_heads=4 vocab_size=256 max_target_length=64 enable_checkpointing=false
    metrics_file=metrics.json steps={STEPS}
""".split()


def step_seconds(platform):
    """As MaxText reports it: the whole of its loop, with reading and logging the metrics."""
    command = [sys.executable, "-m", "maxtext.trainers.pre_train.train", CONFIG, *FLAGS]
    settings = {**environment(platform), "DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"base_output_directory={folder}"]
        done = subprocess.run([*command, *flags], cwd=folder, env=settings, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode()[-3000:])
        rows = pathlib.Path(folder, "metrics.json").read_text().splitlines()[WARM_UP_STEPS:]
    return statistics.mean(json.loads(row)["perf/step_time_seconds"] for row in rows)


if __name__ == "__main__":
    for _ in range(ROUNDS):
        plain, ours = step_seconds(PLAIN), step_seconds("proxy")
        print(f"plain {plain * 1e3:.1f} ms, embedded {ours * 1e3:.1f} ms: {ours / plain:.2f} times")
