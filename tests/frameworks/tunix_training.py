"""Trains a tiny Llama with Tunix, by `lora FOLDER` or by `grpo`, and prints the results as JSON."""

import contextlib
import json
import os
import sys
from unittest import mock

import jax
import numpy as np
import optax
import qwix
import tunix
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.tests.test_common import MockVocab

WORDS, BATCH, LENGTH = len(MockVocab.DEFAULT_MAPPING), 4, 6
SIZES = {"embed_dim": 128, "hidden_dim": 512, "num_heads": 2, "num_kv_heads": 2, "head_dim": 8}
CONFIG = llama.ModelConfig(num_layers=1, vocab_size=WORDS, rope_theta=500, norm_eps=1e-5, **SIZES)
TRAINER = jax.sharding.Mesh(np.reshape(jax.devices()[:2], (2, 1)), ("fsdp", "tp"))
SAMPLER = jax.sharding.Mesh(np.reshape(jax.devices()[2:], (1, 2)), ("fsdp", "tp"))


def new_model():
    model = nnx.eval_shape(lambda: llama.Llama3(CONFIG, rngs=nnx.Rngs(0)))
    generator = np.random.default_rng(7)
    weights = jax.tree.map(
        lambda like: generator.uniform(-0.2, 0.2, like.shape).astype(like.dtype), nnx.state(model)
    )
    return placed(model, weights)


def placed(model, weights):
    nnx.update(model, jax.device_put(weights, nnx.get_named_sharding(weights, TRAINER)))
    return model


def norms(model, kind=nnx.Param):
    return [float(np.linalg.norm(leaf)) for leaf in jax.tree.leaves(nnx.state(model, kind))]


def inputs_for(tokens):
    return {
        "input_tokens": tokens,
        "input_mask": np.ones((BATCH, LENGTH), bool),
        "positions": np.tile(np.arange(LENGTH), (BATCH, 1)),
        "attention_mask": np.tile(np.tri(LENGTH, dtype=bool), (BATCH, 1, 1)),
    }


def train_adapter(folder, steps):
    """Starts from new weights, and from the folder's checkpoint if there is one."""
    base, adapter = new_model(), qwix.LoraProvider(module_path=".*up_proj", rank=64, alpha=8.0)
    model = qwix.apply_lora_to_model(base, adapter, **base.get_model_input(), rngs=nnx.Rngs(3))
    config = tunix.TrainingConfig(
        max_steps=steps, eval_every_n_steps=1000, checkpoint_root_directory=os.path.abspath(folder)
    )
    trainer = tunix.PeftTrainer(placed(model, nnx.state(model)), optax.adam(0.02), config)
    start = trainer.train_steps
    batches = np.random.default_rng(5).integers(WORDS, size=(6, BATCH, LENGTH), dtype=np.int32)
    with TRAINER:
        trainer.with_gen_model_input_fn(inputs_for).train(list(batches[:steps]))
    return {"steps": [start, trainer.train_steps], "norms": norms(model, nnx.LoRAParam)}


def lora(folder):
    return [train_adapter(folder, 3), train_adapter(folder, 6)]


def grpo():
    samples = []

    def count_letters(prompts, completions, **unused):
        samples.extend(completions)
        return [float(text.count("i")) for text in completions]

    roles = {tunix.Role.ACTOR: TRAINER, tunix.Role.REFERENCE: TRAINER, tunix.Role.ROLLOUT: SAMPLER}
    config = tunix.ClusterConfig(
        role_to_mesh=roles,
        training_config=tunix.RLTrainingConfig(
            max_steps=2, eval_every_n_steps=1000, actor_optimizer=optax.sgd(0.5)
        ),
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=4, max_tokens_to_generate=5, kv_cache_size=16, temperature=0.9
        ),
    )
    with guard_only_for_pathways():
        cluster = tunix.RLCluster(
            actor=new_model(), reference=new_model(), tokenizer=MockVocab(), cluster_config=config
        )
        options = tunix.GRPOConfig(num_generations=4, num_iterations=1)
        prompts = {"prompts": np.array(["Hello there", "distributed training"])}
        tunix.GRPOLearner(cluster, options, count_letters).train([prompts, prompts])
    sampler = cluster.rollout.model()
    return {
        "samples": samples,
        "before": norms(new_model()),
        "trainer": norms(cluster.actor_trainer.model),
        "sampler": norms(sampler),
        "sampler's devices": sorted(
            {device.id for leaf in jax.tree.leaves(nnx.state(sampler)) for device in leaf.devices()}
        ),
    }


def guard_only_for_pathways():
    """Tunix forbids moving weights between meshes through the host, which plain JAX on CPU does."""
    if os.environ["JAX_PLATFORMS"] == "proxy":
        return contextlib.nullcontext()
    guards = ("transfer_guard_device_to_host", "transfer_guard_host_to_device")
    return mock.patch.multiple(jax, **dict.fromkeys(guards, contextlib.nullcontext))


if __name__ == "__main__":
    print("RESULT", json.dumps({"lora": lora, "grpo": grpo}[sys.argv[1]](*sys.argv[2:])))
