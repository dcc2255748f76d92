"""Fine-tunes distilbert/distilgpt2 for a few steps: `fine_tune.py WEIGHTS_FILE`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import load_file

LAYERS, HEADS, STEPS = 6, 12, 2
OPTIMISER = optax.adamw(1e-5)


def loss_of(weights, tokens):
    def affine(name, x, product=jnp.matmul):
        return product(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def norm(name, x):
        return affine(name, jax.nn.standardize(x), jnp.multiply)

    given, wanted = tokens[:, :-1], tokens[:, 1:]
    x = weights["wte.weight"][given] + weights["wpe.weight"][: given.shape[1]]
    for name in (f"h.{layer}" for layer in range(LAYERS)):
        mixed = affine(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
        heads = jnp.unstack(mixed.reshape(*given.shape, 3, HEADS, -1), axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += affine(f"{name}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(affine(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)))
        x += affine(f"{name}.mlp.c_proj", hidden)
    logits = norm("ln_f", x) @ weights["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean()


@jax.jit(donate_argnums=(0, 1))
def step(weights, state, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
    updates, state = OPTIMISER.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, loss


stored = {k: v for k, v in load_file(sys.argv[1]).items() if not k.endswith(".attn.bias")}
weights = jax.device_put({k.removeprefix("transformer."): v for k, v in stored.items()})
state, random = OPTIMISER.init(weights), np.random.default_rng(0)
for _ in range(STEPS):
    weights, state, loss = step(weights, state, random.integers(50257, size=(2, 33), dtype="i"))
    print(float(loss), flush=True)
