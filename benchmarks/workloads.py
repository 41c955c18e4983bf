"""The models and batches that every contestant gets."""

from dataclasses import dataclass

import numpy as np

from meshformer import HParams, get_hparams

LEARNING_RATE = 1e-3
BETAS = 0.9, 0.999
EPSILON = 1e-8
# The side of the square matrices whose product shows how fast the machine can compute.
PRODUCT_SIZE = 2048


@dataclass(frozen=True)
class Workload:
    """Tensor2Tensor's transformer: RMS norm before each layer, ReLU, learned positions, one table
    for embeddings and logits, and dropout masks that all positions of a row share."""

    layers: int
    batch: int
    length: int
    d_model: int = 256
    d_ff: int = 1024
    heads: int = 4
    d_kv: int = 64
    vocab: int = 8192
    dropout: float = 0.0
    translates: bool = False

    @property
    def stacks(self) -> dict[str, list[str]]:
        plain = ["att", "drd"] * self.layers
        if self.translates:
            return {"encoder": plain, "decoder": ["att", "enc_att", "drd"] * self.layers}
        return {"decoder": plain}

    @property
    def flops(self) -> int:
        """Of a training step's matrix products, with every attention score counted."""
        inner = self.heads * self.d_kv
        attention = 4 * self.d_model * inner + 2 * self.length * inner
        layers = [layer for stack in self.stacks.values() for layer in stack]
        per_token = sum(2 * self.d_model * self.d_ff if x == "drd" else attention for x in layers)
        return 6 * self.batch * self.length * (per_token + self.d_model * self.vocab)

    def hparams(self, overrides: str) -> HParams:
        values = {
            "transformer_type": "encdec" if self.translates else "decoder",
            **{f"{name}_layers": layers for name, layers in self.stacks.items()},
            "batch_size": self.batch,
            "max_length": self.length,
            "d_model": self.d_model,
            "d_ff": self.d_ff,
            "num_heads": self.heads,
            "d_kv": self.d_kv,
            "layer_prepostprocess_dropout": self.dropout,
            "attention_dropout": self.dropout,
            "relu_dropout": self.dropout,
            "label_smoothing": 0,
            "activation_dtype": "float32",
            "optimizer": "Adam",
            "optimizer_adam_beta1": BETAS[0],
            "optimizer_adam_beta2": BETAS[1],
            "optimizer_adam_epsilon": EPSILON,
            "learning_rate_schedule": "constant",
            "learning_rate_constant": LEARNING_RATE,
        }
        return get_hparams("mtf_transformer_single").update(**values).parse(overrides)

    def features(self) -> dict[str, np.ndarray]:
        random, sides = np.random.default_rng(0), ["targets", "inputs"][: 1 + self.translates]
        shape = self.batch, self.length
        return {side: random.integers(2, self.vocab, shape, np.int32) for side in sides}

    def weights(self) -> dict[str, np.ndarray]:
        """The same for every contestant, under meshformer's names."""
        random, d_model = np.random.default_rng(1), self.d_model

        def normal(deviation: float, *shape: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32) * np.float32(deviation)

        weights = {
            "targets_embedding": normal(1, self.vocab, d_model),
            "positional_embedding": normal(1, self.length, d_model),
        }
        for stack, layers in self.stacks.items():
            weights[f"{stack}/layer_norm_scale"] = 1 + normal(0.1, len(layers) + 1, d_model)
            for index, layer in enumerate(layers):
                scope = f"{stack}/{layer}_{index}"
                if layer == "drd":
                    for name, shape in {
                        "wi": (d_model, self.d_ff),
                        "wo": (self.d_ff, d_model),
                    }.items():
                        kernel = normal(shape[0] ** -0.5, *shape)
                        weights[f"{scope}/dense_relu_dense/{name}/kernel"] = kernel
                else:
                    shape = 4, self.heads, d_model, self.d_kv
                    weights[f"{scope}/{layer}/qkvo"] = normal(0.4 * d_model**-0.5, *shape)
        return {f"transformer/{name}": weight for name, weight in weights.items()}

    def peer_weights(self) -> dict:
        """The same weights as plain matrices, one for each product."""
        weights = {n.removeprefix("transformer/"): x for n, x in self.weights().items()}
        tree = {"table": weights["targets_embedding"], "positions": weights["positional_embedding"]}
        for stack, layers in self.stacks.items():
            *scales, last = weights[f"{stack}/layer_norm_scale"]
            tree[stack] = [{"scale": scale} for scale in [*scales, last]]
            for index, (layer, own) in enumerate(zip(layers, tree[stack], strict=False)):
                scope = f"{stack}/{layer}_{index}"
                if layer == "drd":
                    own |= {
                        n: weights[f"{scope}/dense_relu_dense/{n}/kernel"] for n in ("wi", "wo")
                    }
                    continue
                parts = weights[f"{scope}/{layer}/qkvo"].transpose(0, 2, 1, 3)
                q, k, v, o = parts.reshape(4, self.d_model, -1)
                own["o"] = o.T.copy()
                if layer == "att":
                    own["qkv"] = np.hstack([q, k, v])
                else:
                    own |= {"q": q, "kv": np.hstack([k, v])}
        return tree


WORKLOADS = {
    "small": Workload(layers=4, batch=16, length=128),
    "translation": Workload(layers=3, batch=32, length=64, dropout=0.1, translates=True),
    "wide": Workload(layers=2, batch=4, length=256, d_model=1024, d_ff=4096, heads=16),
    "long": Workload(layers=2, batch=1, length=4096),
}
DATA_PARALLEL = "mesh_shape=all:2,layout=batch:all"
MODEL_PARALLEL = "mesh_shape=all:2,layout=vocab:all;d_ff:all;heads:all"
BOTH_WAYS = "mesh_shape=batch:2;model:2,layout=batch:batch;vocab:model;d_ff:model;heads:model"
