"""The same model in JAX: one compiled step that updates its state in place."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp

from benchmarks.workloads import BETAS, EPSILON, LEARNING_RATE, WORKLOADS, Workload

jax.config.update("jax_platforms", "cpu")


def loss_of(weights, batch, key, model: Workload):
    draws = itertools.count()

    def dropout(x, shape=None):
        if not model.dropout:
            return x
        shape, kept = shape or (len(x), 1, x.shape[-1]), 1 - model.dropout
        return x * (jax.random.bernoulli(jax.random.fold_in(key, next(draws)), kept, shape) / kept)

    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale

    def dense(x, kernel):
        return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)

    def heads(x):
        return x.reshape(*x.shape[:2], -1, model.heads, model.d_kv).transpose(2, 0, 3, 1, 4)

    def layer(x, own, memory, causal):
        if "wi" in own:
            return dense(dropout(jax.nn.relu(dense(x, own["wi"]))), own["wo"])
        if "qkv" in own:
            q, k, v = heads(dense(x, own["qkv"]))
        else:
            (q,), (k, v) = heads(dense(x, own["q"])), heads(dense(memory, own["kv"]))
        scores = q @ k.mT
        if causal and "qkv" in own:
            scores = jnp.where(jnp.tri(model.length, dtype=bool), scores, -1e30)
        y = jax.nn.softmax(scores) @ dropout(v, (*v.shape[:-1], 1))
        return dense(y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], -1), own["o"])

    def stack(name, ids, memory=None):
        *layers, last = weights[name]
        x = dropout(weights["table"][ids] + weights["positions"])
        for own in layers:
            x += dropout(layer(norm(x, own["scale"]), own, memory, name == "decoder"))
        return dropout(norm(x, last["scale"]))

    memory = stack("encoder", batch["inputs"]) if model.translates else None
    x = stack("decoder", jnp.pad(batch["targets"][:, :-1], ((0, 0), (1, 0))), memory)
    logits = (x * model.d_model**-0.5).reshape(-1, model.d_model) @ weights["table"].T
    wanted = jnp.take_along_axis(logits, batch["targets"].reshape(-1, 1), 1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, -1) - wanted)


def make(workload: str, **changes):
    model = dataclasses.replace(WORKLOADS[workload], **changes)
    weights, batch = jax.tree.map(jnp.array, (model.peer_weights(), model.features()))
    state = [weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in BETAS)]
    numbers, (beta1, beta2) = itertools.count(1), BETAS

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, batch, number):
        weights, m, v = state
        loss, grads = jax.value_and_grad(loss_of)(weights, batch, jax.random.key(number), model)
        m = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, m, grads)
        v = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, v, grads)
        rate = LEARNING_RATE * jnp.sqrt(1 - beta2**number) / (1 - beta1**number)
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + EPSILON), weights, m, v
        )
        return [weights, m, v], loss

    def step():
        state[:], loss = jax.block_until_ready(update(state, batch, next(numbers)))
        return float(loss)

    return step
