"""The same Llama in plain JAX, with cuDNN's attention packed by offsets."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks import llama
from benchmarks.contestants.llama_ours import peak_bytes


def _attend(q, k, v, batch):
    if jax.default_backend() == "cpu":
        segments = batch["segmentation"]
        mask = segments[:, None, :, None] == segments[:, None, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
    lengths = jnp.diff(batch["starts"], append=q.shape[1])
    offsets = jnp.pad(batch["starts"], ((0, 0), (0, 1)), constant_values=-1)
    packing = {
        "q_seqlen": lengths,
        "kv_seqlen": lengths,
        "q_offsets": offsets,
        "kv_offsets": offsets,
    }
    scale, causal = q.shape[-1] ** -0.5, cudnn.MaskType.PADDING_CAUSAL
    return cudnn.dot_product_attention(q, k, v, **packing, scale=scale, mask_type=causal)


def loss_of(weights, batch, model: llama.Llama):
    cos, sin = jnp.cos(batch["angles"]), jnp.sin(batch["angles"])

    def norm(x, scale):
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + llama.NORM_EPSILON)
        return (x * scale).astype(model.dtype)

    def rotated(x):
        first, second = jnp.split(x, 2, -1)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(turned, -1).astype(x.dtype)

    x = weights["table"][batch["ids"]].astype(model.dtype)
    for index, block in enumerate(weights["blocks"]):
        own = {name: matrix.astype(model.dtype) for name, matrix in block.items()}
        qkv = norm(x, weights["norms"][2 * index]) @ own["qkv"]
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, model.d_kv), 3, 2)
        x += _attend(rotated(q), rotated(k), v, batch).reshape(x.shape) @ own["o"]
        y = norm(x, weights["norms"][2 * index + 1])
        x += (jax.nn.silu(y @ own["wi"]) * (y @ own["wi_linear"])) @ own["wo"]
    logits = norm(x, weights["norms"][-1]) @ weights["table"].astype(model.dtype).T
    wanted = jnp.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits.astype(jnp.float32), -1) - wanted)


def make(workload: str):
    model, numbers, (beta1, beta2) = llama.LLAMAS[workload], itertools.count(1), llama.BETAS
    weights, batch = jax.tree.map(jnp.array, (model.peer_weights(), model.peer_features()))
    state = [weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in llama.BETAS)]
    kept = 1 - llama.LEARNING_RATE * llama.WEIGHT_DECAY
    kept = jax.tree.map(lambda _: kept, weights) | {"norms": 1.0}

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, batch, number):
        weights, m, v = state
        loss, grads = jax.value_and_grad(loss_of)(weights, batch, model)
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
        grads = jax.tree.map(lambda g: g * (llama.CLIP / jnp.maximum(norm, llama.CLIP)), grads)
        m = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, m, grads)
        v = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, v, grads)
        rate = llama.LEARNING_RATE * jnp.sqrt(1 - beta2**number) / (1 - beta1**number)

        def moved(w, kept, m, v):
            return w * kept - rate * m / (jnp.sqrt(v) + llama.EPSILON)

        return [jax.tree.map(moved, weights, kept, m, v), m, v], loss

    def step():
        state[:], loss = update(state, batch, next(numbers))
        return {"loss": float(loss), "peak": peak_bytes()}

    return step
