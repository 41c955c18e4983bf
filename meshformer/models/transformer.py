"""The transformer: an encoder, a decoder or both, from lists of layer types."""

import dataclasses
import functools
import math

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import BatchConfig, LoraConfig, PositionsConfig, TransformerConfig
from meshformer.config.modes import ModeKeys
from meshformer.config.registry import MODELS
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.layers import layer_stack
from meshformer.layers.cache import Cache, CacheEntries
from meshformer.layers.context import Context, Dimensions, Tokens, vocab_dim
from meshformer.layers.lora import with_token_rows
from meshformer.layers.noise import Noise
from meshformer.models import heads
from meshformer.models.base import Features, MtfModel
from meshformer.models.outputs import Outputs, vocabulary_logits
from meshformer.models.tokens import TokenFeature
from meshformer.ops.graph import graph_state
from meshformer.ops.variables import reference_weights
from meshformer.program.token_format import TokenFormat


@MODELS.register("mtf_bitransformer")
@MODELS.register("mtf_unitransformer")
@MODELS.register
class MtfTransformer(TokenFormat, MtfModel):
    """The built-in transformer: an encoder, a decoder or both, as its hparams describe.

    Its features are integers of [batch, length]: `targets`, and `inputs` if it has an encoder.
    Each may come with a `_mask`, and with `_segmentation` and `_position` for packed rows.
    At an example's first position, `targets_start` gives an id to read in place of the start id.
    `inputs_type` has BERT's token types. A classifier reads `inputs`, and labels as `targets`.
    """

    _is_reference = False

    def mtf_model_fn(self, features: Features, mesh: mtf.Mesh) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Builds the task's output and loss.

        By default these are float32 logits of [batch, length, vocab], and the cross-entropy in nats
        per real target token.
        """
        return self.task.build(self, features, mesh)

    def outputs(self, features: Features, mesh: mtf.Mesh, side: str = "targets") -> Outputs:
        """Runs the model on the tokens of the feature `side`. A loss is made from the result."""
        with tf1.variable_scope("transformer"):
            targets = TokenFeature(self, self.problem, features, mesh, side)
            x, context = self._forward(features, mesh, targets)
            factors = self._output_layer(x, context)
        run_again = functools.partial(self._run_again, features, mesh)
        return Outputs(self, features, targets, x, factors, context, run_again)

    def _run_again(
        self, features: Features, mesh: mtf.Mesh, side: str, as_reference: bool = False
    ) -> Outputs:
        if not (as_reference or self._is_reference):
            return self.outputs(features, mesh, side)
        # A separate instance in evaluation mode has no dropout, and its metrics are not reported.
        frozen = type(self)(self.hparams, ModeKeys.EVAL, self.problem_hparams)
        frozen._is_reference = True
        with reference_weights(mesh.graph):
            return frozen.outputs(features, mesh, side)

    def hidden_states(self, features: Features, mesh: mtf.Mesh) -> mtf.Tensor:
        """Runs the model on `inputs`, and returns its last layer as [batch, length, d_model].

        In a model with an encoder, this is the encoder's last layer.
        """
        return self.read_inputs(features, mesh)[0]

    def pool(self, x: mtf.Tensor, features: Features, how: str = "mean") -> mtf.Tensor:
        """Pools hidden states to [batch, d_model]. `how` is `first`, `last` or `mean`."""
        if how not in ("first", "last", "mean"):
            raise MeshformerError(f"pooling must be first, last or mean, and is {how!r}.")
        shares = heads.pooling_weights(features["inputs_mask"], how)
        shares = ops.cast(self.import_feature(x.mesh, shares, "length"), x.dtype)
        dims = [*x.shape.dims[:-2], x.shape[-1]]
        # In exact mode, `ops.contract` would round to a grid that depends on the padding's hidden
        # states.
        exact = graph_state(x.graph).exact
        return mtf.einsum([shares, x], dims) if exact else ops.contract(shares, x, dims)

    def read_inputs(self, features: Features, mesh: mtf.Mesh) -> tuple[mtf.Tensor, Context]:
        """Returns the `hidden_states` and their context, with which a task's head makes weights."""
        stack = "encoder" if self.has_encoder else "decoder"
        with tf1.variable_scope("transformer"):
            inputs = TokenFeature(self, self.problem, features, mesh, "inputs")
            context = self._context(stack, inputs.tokens(), self.noise(features, mesh, inputs.rows))
            return self._stack(stack, context), context

    def start_decoding(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> None:
        """Fills rows of a cache from the `inputs`, and from the prompts in `targets`."""
        with tf1.variable_scope("transformer"):
            targets = TokenFeature(self, self.problem, features, mesh, "targets")
            self._forward(features, mesh, targets, entries)

    def decoding_step(
        self, ids: mtf.Tensor, position: mtf.Tensor, features: Features, entries: CacheEntries
    ) -> mtf.Tensor:
        """Adds `ids` [batch..., step] to the cache, and returns the logits [batch, step, vocab].

        Where `position` is -1 there is no token, and the logits mean nothing.
        """
        with tf1.variable_scope("transformer"):
            mesh, live = ids.mesh, mtf.cwise(lambda x: tf.minimum(x + 1, 1), [position])
            graph_state(mesh.graph).live_tokens = live
            tokens = Tokens(ids, mtf.cwise(tf.nn.relu, [position]), mtf.cast(live, tf.float32))
            noise = self.noise(features, mesh, math.prod(ids.shape.to_integer_list[:-1]))
            context = self._context("decoder", tokens, noise)
            self._use_cache(context, features, entries, position)
            factors = self._output_layer(self._stack("decoder", context), context)
            return vocabulary_logits(factors, self.problem.vocab_size["targets"])

    def _use_cache(
        self,
        context: Context,
        features: Features,
        entries: CacheEntries,
        position: mtf.Tensor | None = None,
    ) -> None:
        mesh = context.mesh
        # `slot` maps each row of the step to a row of the cache. A step on all rows has none.
        slot = self.import_feature(mesh, features["slot"]) if "slot" in features else None
        context.cache = Cache(entries, mesh, position, slot)
        if self.hparams[PositionsConfig].longest_short_text:
            # LongRoPE must rotate all keys of a cache alike, so a cache's length decides whether
            # its texts count as short or long.
            length = mtf.constant(mesh, entries.shape.length, dtype=tf.int32)
            context.tokens = dataclasses.replace(context.tokens, text_length=length)

    def _forward(
        self,
        features: Features,
        mesh: mtf.Mesh,
        targets: TokenFeature,
        entries: CacheEntries | None = None,
    ) -> tuple[mtf.Tensor, Context]:
        noise, memory, losses = self.noise(features, mesh, targets.rows), None, {}
        if self.has_encoder:
            inputs = TokenFeature(self, self.problem, features, mesh, "inputs").tokens()
            context = self._context("encoder", inputs, noise)
            x = self._stack("encoder", context)
            if not self.has_decoder:
                return x, context
            memory, losses = (x, inputs.key_segment), context.losses
        context = self._context("decoder", self.task.decoder_tokens(targets, noise), noise)
        context.memory, context.losses = memory, losses
        if entries:
            self._use_cache(context, features, entries)
        return self._stack("decoder", context), context

    @property
    def _config(self) -> TransformerConfig:
        return self.hparams[TransformerConfig]

    def _context(self, stack: str, tokens: Tokens, noise: Noise) -> Context:
        hparams, training = self.hparams.for_stack(stack), self.mode == ModeKeys.TRAIN
        dims = Dimensions.of(hparams, tokens.ids.shape.dims[:-1])
        causal = stack == "decoder" and self._config.decoder_type == "autoregressive"
        return Context(hparams, dims, tokens, causal, training, noise, metrics=self.metrics)

    def _stack(self, name: str, context: Context) -> mtf.Tensor:
        config, positions = self._config, self.hparams[PositionsConfig]
        tokens, d_model = context.tokens, context.dims.d_model
        side = "inputs" if name == "encoder" else "targets"
        context.vocab_size = self.problem.vocab_size[side]
        x = ops.lookup(self._embedding(side, context), tokens.ids)
        if config.scale_embedding:
            x *= config.d_model**0.5
        if config.type_vocab_size:
            dims = [mtf.Dimension("token_types", config.type_vocab_size), d_model]
            types = tokens.type_ids or mtf.zeros(x.mesh, tokens.position.shape, tf.int32)
            x = ops.add_bias(x, ops.lookup(context.weight("type_embedding", dims, 1.0), types))
        if positions.position_encoding == "learned":
            dims = [mtf.Dimension("max_length", self._learned_positions()), d_model]
            offset = positions.position_offset
            rows = tokens.position + offset if offset else tokens.position
            x = ops.add_bias(x, ops.lookup(context.weight("positional_embedding", dims, 1.0), rows))
        layers = [
            layer for layer in config.stack_layers(name) if layer != "enc_att" or self.has_encoder
        ]
        with tf1.variable_scope(name):
            return layer_stack(ops.cast(x, context.dtype), layers, context)

    def _learned_positions(self) -> int:
        positions, max_length = self.hparams[PositionsConfig], self.hparams[BatchConfig].max_length
        needed, offset = max_length + positions.position_offset, positions.position_offset
        if (rows := positions.max_position_embeddings or needed) < needed:
            raise MeshformerError(
                f"max_length is {max_length}, and the model has learned only "
                f"{counted(rows - offset, 'position')}. Lower max_length."
            )
        return rows

    def _table(self, name: str, side: str, deviation: float, context: Context) -> mtf.Tensor:
        vocab = vocab_dim(self.problem.vocab_size[side], self.hparams)
        table = context.weight(name, [vocab, context.dims.d_model], deviation)
        return with_token_rows(table, name, self.problem.vocab_size[side], self.hparams[LoraConfig])

    def _embedding(self, side: str, context: Context) -> mtf.Tensor:
        if side == "inputs" and self.has_decoder and self._config.shared_embedding:
            self._require_one_vocabulary("shared_embedding")
            side = "targets"
        return self._table(f"{side}_embedding", side, 1.0, context)

    def _require_one_vocabulary(self, hparam: str) -> None:
        inputs, targets = (self.problem.vocab_size[side] for side in ("inputs", "targets"))
        if inputs != targets:
            raise MeshformerError(
                f"{hparam} needs one vocabulary, but the inputs have {inputs} ids and the targets "
                f"{targets}. Set {hparam}=false."
            )

    def _output_layer(self, x: mtf.Tensor, context: Context) -> heads.Factors:
        config = self._config
        if not config.shared_embedding_and_softmax_weights:
            table = self._table("softmax", "targets", config.d_model**-0.5, context)
        else:
            if not self.has_decoder:
                self._require_one_vocabulary("shared_embedding_and_softmax_weights")
            table = self._embedding("targets" if self.has_decoder else "inputs", context)
            x = x * config.d_model**-0.5 if config.scale_shared_logits else x
        has_head = config.masked_word_head
        factors = heads.masked_word(x, table, context) if has_head else heads.Factors(x, table)
        return factors._replace(cap=config.final_logit_softcapping)
