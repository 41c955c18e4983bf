"""The `Context` that every layer gets: the hparams, the named dimensions and the tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.config.groups import (
    AttentionConfig,
    DropoutConfig,
    LoraConfig,
    PrecisionConfig,
    TransformerConfig,
)
from meshformer.config.hparams import HParams
from meshformer.errors import MeshformerError
from meshformer.layers import mixing, projection, weights
from meshformer.layers.cache import Cache
from meshformer.layers.lora import Adapter
from meshformer.layers.noise import Noise, shared_dims
from meshformer.ops.base import Dims

Function = TypeVar("Function", bound=Callable[..., Any])

# Layers are keyed by `id`, since a layer may be any callable, even an unhashable one.
_REPEATABLE_LAYERS: dict[int, Callable[..., Any]] = {}


def repeatable(layer: Function) -> Function:
    """Marks a layer whose code does not depend on its depth, so that a loop can repeat it."""
    _REPEATABLE_LAYERS[id(layer)] = layer
    return layer


def is_repeatable(layer: Callable[..., Any]) -> bool:
    return id(layer) in _REPEATABLE_LAYERS


@dataclass(frozen=True)
class WholeBlock:
    """A layer that applies its own norms and residual connections. Its result replaces `x`.

    `prepare` is called once for the whole stack, with the stack's input, and may fill
    `context.shared`.
    """

    run: Callable[[mtf.Tensor, "Context"], mtf.Tensor]
    prepare: Callable[[mtf.Tensor, "Context"], None]
    # Whether it leaves tensors in `context.shared` for later layers. It then cannot be in a loop.
    shares: bool = False

    def __call__(self, x: mtf.Tensor, context: "Context") -> mtf.Tensor:
        return self.run(x, context)


class Mean(NamedTuple):
    """A metric as a total and a count, so that batches of unequal size add up correctly."""

    total: mtf.Tensor
    count: mtf.Tensor


@dataclass(frozen=True)
class Dimensions:
    """The model's standard dimensions. `memory_heads` counts the heads of keys and values."""

    batch: list[mtf.Dimension]
    d_model: mtf.Dimension
    d_ff: mtf.Dimension
    d_kv: mtf.Dimension
    heads: mtf.Dimension
    memory_heads: mtf.Dimension

    @classmethod
    def of(cls, hparams: HParams, batch: list[mtf.Dimension]) -> "Dimensions":
        model, attention = hparams[TransformerConfig], hparams[AttentionConfig]
        heads = mtf.Dimension("heads", attention.num_heads)
        grouped = attention.num_memory_heads not in (0, attention.num_heads)
        return cls(
            batch,
            mtf.Dimension("d_model", model.d_model),
            mtf.Dimension("d_ff", model.d_ff),
            mtf.Dimension("d_kv", attention.d_kv),
            heads,
            mtf.Dimension("memory_heads", attention.num_memory_heads) if grouped else heads,
        )


def vocab_dim(size: int, hparams: HParams) -> mtf.Dimension:
    """Returns the dimension `vocab` for `size` ids, padded to a multiple of `vocab_divisor`."""
    divisor = hparams[TransformerConfig].vocab_divisor
    return mtf.Dimension("vocab", divisor * math.ceil(size / divisor))


@dataclass(frozen=True)
class Tokens:
    """The tokens that a stack of layers works on.

    The tensors are [batch..., length], except that `position` may be just [length] if the rows are
    not packed. `real` is 1.0 for a token and 0.0 for padding.

    `segment` numbers the examples of a packed row, and a query sees the keys whose `key_segment`
    equals its own `segment`. In rows that are not packed, `segment` is None, and `key_segment` is 1
    for the keys that may be seen.

    `text_length` is the number of tokens in each token's example. Only models with LongRoPE have
    it. `shared_prompt` is [batch..., group, slice], in a batch that `program.shared_prompts` made.
    """

    ids: mtf.Tensor
    position: mtf.Tensor
    real: mtf.Tensor
    segment: mtf.Tensor | None = None
    key_segment: mtf.Tensor | None = None
    type_ids: mtf.Tensor | None = None
    text_length: mtf.Tensor | None = None
    shared_prompt: mtf.Tensor | None = None
    # With a `shared_prompt`, each query's index among the keys, which start with the whole prompt.
    query_position: mtf.Tensor | None = None


@dataclass
class Context:
    """What a layer is given beside its input: the settings, and methods that work on any mesh.

    `hparams` has the model's settings and `dims` its standard dimensions, such as `dims.d_model`.
    `tokens` has each token's `position`, `real` (0 for padding) and, in packed rows, `segment`.
    `training` and `causal` describe the pass. `cache` is None except in decoding.
    """

    hparams: HParams
    dims: Dimensions
    tokens: Tokens
    causal: bool
    training: bool
    noise: Noise
    # The encoder's output and its `key_segment`, for `enc_att`. A decoding step has None here, and
    # reads the cache instead.
    memory: tuple[mtf.Tensor, mtf.Tensor] | None = None
    cache: Cache | None = None
    # What `add_loss` and `add_metric` have collected.
    losses: dict[str, mtf.Tensor] = field(default_factory=dict)
    metrics: dict[str, Mean] = field(default_factory=dict)
    # What `layers.positions` prepares once for all the attention layers of the stack.
    rotary: list[mtf.Tensor] | None = None
    relative_bias: mtf.Tensor | None = None
    local_rotary: list[mtf.Tensor] | None = None
    # Tensors that a `WholeBlock` has prepared, or has left for later layers.
    shared: dict[str, Any] = field(default_factory=dict)
    # The size of the vocabulary of this stack's tokens.
    vocab_size: int = 0

    @property
    def mesh(self) -> mtf.Mesh:
        return self.tokens.ids.mesh

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.hparams[PrecisionConfig].activation_dtype)

    @property
    def step_position(self) -> mtf.Tensor | None:
        """The position of each token of a decoding step, or -1 where the step has no token.

        It is None in any other pass, including the one over the prompt.
        """
        return self.cache.position if self.cache else None

    def mapped(self, part: Callable[[mtf.Tensor], mtf.Tensor]) -> "Context":
        """Returns a context for the rows that `part` selects, with no losses or metrics yet."""

        def parts(nest: Any) -> Any:
            return tf.nest.map_structure(lambda x: None if x is None else part(x), nest)

        tokens = Tokens(**parts(vars(self.tokens)))
        nests = "memory", "rotary", "local_rotary", "shared"
        dropped = self.tokens.ids.shape.ndims - tokens.ids.shape.ndims
        return replace(
            self,
            dims=replace(self.dims, batch=self.dims.batch[dropped:]),
            tokens=tokens,
            noise=self.noise.mapped(part),
            losses={},
            metrics={},
            **{name: parts(getattr(self, name)) for name in nests},
        )

    def weight(self, name: str, dims: Dims, deviation: float | tuple[float, ...]) -> mtf.Tensor:
        """Creates a float32 weight with the dimensions `dims`, drawn from a normal distribution.

        Its standard deviation is `deviation`, unless the hparam `initializer_range` is set.
        """
        deviation = self.hparams[TransformerConfig].initializer_range or deviation
        return weights.normal_weight(self.mesh, name, dims, deviation)

    def dense(
        self,
        x: mtf.Tensor,
        reduced: mtf.Dimension,
        new: mtf.Dimension,
        name: str,
        adapter: Adapter | None = None,
    ) -> mtf.Tensor:
        """Applies `mf.layers.dense` with the model's `use_bias` and `initializer_range`."""
        model = self.hparams[TransformerConfig]
        return projection.dense(
            x, reduced, new, name, model.use_bias, model.initializer_range, adapter
        )

    def adapter(self, name: str) -> Adapter | None:
        """The LoRA adapter of the built-in projection `name`, or None if it has none."""

        def dropout(x: mtf.Tensor, rate: float) -> mtf.Tensor:
            return self.drop(x, rate, set(), x.shape.dims[len(self.dims.batch) :])

        config = self.hparams[LoraConfig]
        return Adapter(name, config, dropout) if name in config.adapted_projections() else None

    def dropout(self, x: mtf.Tensor, hparam: str = "layer_prepostprocess_dropout") -> mtf.Tensor:
        """Applies dropout to [batch..., length, width] in training, at the rate in `hparam`.

        `hparam` may name one of your own hparams, if you also define `<hparam>_broadcast_dims`.
        """
        holder = self.hparams[DropoutConfig] if hparam in DropoutConfig.declared else self.hparams
        rate, broadcast_dims = getattr(holder, hparam), getattr(holder, f"{hparam}_broadcast_dims")
        names = ["batch", "length", "d_ff" if hparam == "relu_dropout" else "d_model"]
        shared = shared_dims(hparam, broadcast_dims, names)
        varied = [
            dim for dim, name in zip(x.shape[-2:], names[1:], strict=True) if name not in shared
        ]
        return self.drop(x, rate, shared, varied)

    def drop(self, x: mtf.Tensor, rate: float, shared: set[str], varied: Dims) -> mtf.Tensor:
        if not self.training:
            return x
        return ops.dropout(x, self.noise.seeds(shared), self.noise.salt(), rate, varied)

    def add_loss(self, name: str, total: mtf.Tensor) -> None:
        """Adds a float32 sum over tokens to the training loss, and reports it under `name`.

        The model divides it by the number of real targets, so microbatches add up exactly.
        """
        self.losses[name] = self.losses[name] + total if name in self.losses else total

    def add_metric(self, name: str, mean: Mean) -> None:
        """Reports a `Mean(total, count)` as a metric, summed over all layers that use `name`."""
        if earlier := self.metrics.get(name):
            mean = Mean(earlier.total + mean.total, earlier.count + mean.count)
        self.metrics[name] = mean

    def shift(self, name: str, x: mtf.Tensor, by: int = 1) -> mtf.Tensor:
        """Returns, for each token, the `x` of the token `by` places earlier in its example.

        The result is zero where there is no such token. Decoding keeps `x` in the cache under
        `name`, and several shifts of the same `x` may use the same name.
        """
        if by < 1:
            raise MeshformerError(f"shift looks back, so `by` must be at least 1, and is {by}.")
        return mixing.shift(name, x, by, self.tokens.position, self.tokens.segment, self.cache)

    def carry(self, name: str, x: mtf.Tensor, decay: mtf.Tensor | float = 1.0) -> mtf.Tensor:
        """Computes `h[t] = decay[t] * h[t - 1] + x[t]`, starting from zero in each example.

        `decay` may have any of the dimensions of `x`. Decoding keeps the state under `name`.
        """
        return mixing.carry(name, x, decay, self.tokens.position, self.tokens.segment, self.cache)

    def once(self, names: list[str], make: Callable[[], list[mtf.Tensor]]) -> list[mtf.Tensor]:
        """Returns `make()`. Decoding computes it once for the prompt, and caches it as `names`."""
        return self.cache.once(names, make) if self.cache else make()
