"""distilbert/distilgpt2's forward pass for one token, with a key-value cache."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

LAYERS, HEADS, WIDTH, VOCABULARY, MAX_TOKENS = 6, 12, 768, 50257, 128
PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"


def weights_file():
    return hf_hub_download("distilbert/distilgpt2", "model.safetensors")


def weights_of_the_same_shapes():
    shapes = {"wte": (VOCABULARY, WIDTH), "wpe": (1024, WIDTH), "ln_f": (WIDTH,)}
    widths = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for layer in range(LAYERS):
        shapes |= {f"h.{layer}.{name}": (WIDTH,) for name in ("ln_1", "ln_2")}
        shapes |= {f"h.{layer}.{name}": (WIDTH * a, WIDTH * b) for name, (a, b) in widths.items()}
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.standard_normal(shape, np.float32) / 50
        if name not in ("wte", "wpe"):
            weights[f"{name}.bias"] = np.zeros(shape[-1], np.float32)
    return weights


@jax.jit(donate_argnums=1)
def advance(weights, cache, position, token):
    def affine(name, x, product=jnp.matmul):
        return product(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def norm(name, x):
        return affine(name, (x - x.mean()) * jax.lax.rsqrt(x.var() + 1e-5), jnp.multiply)

    x = weights["wte.weight"][token] + weights["wpe.weight"][position]
    visible, updated = jnp.arange(MAX_TOKENS) <= position, []
    for layer, (keys, values) in enumerate(cache):
        mixed = affine(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        query, key, value = mixed.reshape(3, HEADS, -1)
        keys, values = keys.at[position].set(key), values.at[position].set(value)
        scores = jnp.einsum("hd,thd->ht", query, keys) / np.sqrt(WIDTH // HEADS)
        attended = jnp.einsum("ht,thd->hd", jax.nn.softmax(scores, where=visible), values)
        x += affine(f"h.{layer}.attn.c_proj", attended.ravel())
        hidden = jax.nn.gelu(affine(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x)))
        x += affine(f"h.{layer}.mlp.c_proj", hidden)
        updated.append((keys, values))
    return updated, position + 1, jnp.argmax(weights["wte.weight"] @ norm("ln_f", x))


class Decoder:
    def __init__(self, random_weights):
        stored = weights_of_the_same_shapes() if random_weights else load_file(weights_file())
        wanted = {k: v for k, v in stored.items() if not k.endswith(".attn.bias")}
        self.weights = jax.device_put(
            {k.removeprefix("transformer."): v for k, v in wanted.items()}
        )

    def restart(self):
        shape = MAX_TOKENS, HEADS, WIDTH // HEADS
        cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(LAYERS)]
        self.state = cache, jnp.int32(0), None
        for token in PROMPT:
            self.state = advance(self.weights, *self.state[:2], jnp.int32(token))
        jax.block_until_ready(self.state)

    def next_token(self):
        self.state = advance(self.weights, *self.state)
        return int(self.state[2])
