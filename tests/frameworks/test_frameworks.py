"""MaxText and Tunix, unmodified, give plain JAX's numbers. `.ci/frameworks` runs these."""

import json
import os
import pathlib

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HERE = pathlib.Path(__file__).parent
PLAIN = {"JAX_PLATFORMS": "cpu"}
OURS = {"JAX_PLATFORMS": "proxy", "ENABLE_PATHWAYS_PERSISTENCE": 1}
TINY_MAXTEXT = """
    run_name=run dataset_type=synthetic skip_jax_distributed_system=true dtype=float32
    base_num_decoder_layers=1 base_emb_dim=128 base_mlp_dim=256 head_dim=16 base_num_query_heads=4
    base_num_kv_heads=4 vocab_size=256 max_target_length=32 learning_rate=0.003
    learning_rate_schedule_steps=20 enable_checkpointing=true checkpoint_period=100
""".split()  # noqa: SIM905


def python_named_by(variable):
    if variable not in os.environ:
        pytest.skip(f"needs {variable}, which .ci/frameworks sets")
    return pathlib.Path(os.environ[variable])


@pytest.fixture
def run(launch):
    def start(python, module, *arguments, **variables):
        variables |= {"JAX_NUM_CPU_DEVICES": 4, "DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": 1}
        return launch.command(python, HERE / "stored_bytes.py", module, *arguments, **variables)

    return start


def printed(process, label):
    return json.loads(process.stdout.rpartition(f"{label} ")[2].splitlines()[0])


def assert_bypassed_client(process, direction, folder):
    """The client's TensorStore may touch metadata, which is a small part of a checkpoint."""
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    assert printed(process, "STORED")[direction] < size / 5


def test_maxtext_trains_saves_on_the_workers_and_resumes(run, tmp_path):
    python = python_named_by("MAXTEXT_PYTHON")
    (config,) = python.parent.parent.glob("lib/*/*/maxtext/configs/decoupled_base_test.yml")

    def train(name, steps, settings):
        places = f"base_output_directory={tmp_path / name}", f"metrics_file={name}{steps}.json"
        trainer = "maxtext.trainers.pre_train.train"
        return run(python, trainer, config, *TINY_MAXTEXT, *places, f"steps={steps}", **settings)

    def losses(name):
        rows = map(json.loads, (tmp_path / f"{name}.json").read_text().splitlines())
        return {int(row["step"]): row["learning/loss"] for row in rows}

    plain, first = train("plain", 8, PLAIN), train("ours", 5, OURS).succeeds()
    resumed = train("ours", 8, OURS).succeeds()
    plain.succeeds()
    expected = losses("plain8")
    assert expected[7] < expected[0]
    assert list(losses("ours8")) == [5, 6, 7]
    assert losses("ours5") | losses("ours8") == expected

    checkpoint = tmp_path / "ours/run/checkpoints/4"
    assert (checkpoint / "items/ocdbt.process_worker0").is_dir()
    assert_bypassed_client(first, "written", checkpoint)
    assert_bypassed_client(resumed, "read", checkpoint)
    with pytest.raises(AssertionError):  # The measure does notice arrays in the client.
        assert_bypassed_client(plain, "written", checkpoint)


def test_maxtexts_training_engine_saves_and_restores_on_the_workers(run, tmp_path):
    engine = run(python_named_by("MAXTEXT_PYTHON"), "maxtext_engine", **OURS).succeeds()
    for direction in ("written", "read"):
        assert_bypassed_client(engine, direction, tmp_path / "engine")


def test_tunix_trains_a_lora_adapter_and_resumes(run, tmp_path):
    python = python_named_by("TUNIX_PYTHON")
    plain = run(python, "tunix_training", "lora", "plain", **PLAIN)
    ours = run(python, "tunix_training", "lora", "ours", **OURS).succeeds()
    first, resumed = result = printed(ours, "RESULT")
    assert result == printed(plain.succeeds(), "RESULT")
    assert (first["steps"], resumed["steps"]) == ([0, 3], [3, 6])
    assert first["norms"] != resumed["norms"]
    for direction in ("written", "read"):
        assert_bypassed_client(ours, direction, tmp_path / "ours/3")


def test_tunix_runs_grpo_on_two_meshes(run):
    python = python_named_by("TUNIX_PYTHON")
    plain, ours = (run(python, "tunix_training", "grpo", **how) for how in (PLAIN, OURS))
    result = printed(ours.succeeds(), "RESULT")
    assert result == printed(plain.succeeds(), "RESULT")
    assert result["before"] != result["trainer"] == result["sampler"]
    assert result["sampler's devices"] == [2, 3]
