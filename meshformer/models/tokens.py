"""Turns a batch's features into a stack's `Tokens`, and measures the accuracy of predictions."""

import dataclasses
import functools

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.config.groups import PositionsConfig
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.errors import MeshformerError
from meshformer.layers.context import Mean, Tokens
from meshformer.models.base import Features, FedFeatures, MtfModel
from meshformer.ops.graph import graph_state
from meshformer.ops.hashing import fold
from meshformer.program.shared_prompts import SHARED


def _int_feature(features: Features, name: str) -> tf.Tensor | None:
    """Returns a feature as int32 [batch, length], without Tensor2Tensor's two axes of size 1."""
    if name not in features:
        return None
    x = tf.cast(features[name], tf.int32)
    return tf.squeeze(x, [2, 3]) if x.shape.rank == 4 else x


def _shifted(x: tf.Tensor, first: int) -> tf.Tensor:
    return tf.pad(x[:, :-1], [[0, 0], [1, 0]], constant_values=first)


class TokenFeature:
    """The inputs or the targets of a batch, with their mask, segments and positions.

    Whatever mixes positions, such as shifting the targets, is done here on whole rows, before they
    are split. It therefore needs no exchange between devices.
    """

    def __init__(
        self,
        model: MtfModel,
        problem: ProblemHParams,
        features: Features,
        mesh: mtf.Mesh,
        name: str,
    ) -> None:
        self._model, self._mesh, self.problem, self.mode = model, mesh, problem, model.mode
        self.name = name
        # A model may have replaced the fed features by its own, whose segments the host has not
        # counted.
        self._is_fed = isinstance(features, FedFeatures) and f"{name}_mask" in features
        ids = _int_feature(features, name)
        if ids is None or ids.shape.rank != 2 or not ids.shape.is_fully_defined():
            raise MeshformerError(f'features["{name}"] must be [batch, length], of known size.')
        self._ids: tf.Tensor = ids
        self.rows, length = ids.shape
        if length > (limit := model.hparams.context_length()):
            raise MeshformerError(f"{name} has rows of {length} tokens, and the limit is {limit}.")
        self._segment = _int_feature(features, f"{name}_segmentation")
        self._position = _int_feature(features, f"{name}_position")
        self._start = _int_feature(features, f"{name}_start")
        self._types = _int_feature(features, f"{name}_type")
        self._shared = features[SHARED] if name == "targets" and SHARED in features else None
        real = _int_feature(features, f"{name}_mask")
        if real is None and self._segment is not None:
            real = tf.minimum(self._segment, 1)
        elif real is None:
            pad_id = -1 if problem.pad_id is None else problem.pad_id
            real = tf.cast(tf.not_equal(ids, pad_id), tf.int32)
        self._real: tf.Tensor = real
        if self._segment is not None:
            self._starts = tf.not_equal(self._segment, _shifted(self._segment, -1))
            self._example = tf.cumsum(tf.cast(self._starts, tf.int32), axis=1)

    def imported(self, x: tf.Tensor) -> mtf.Tensor:
        """Puts a TensorFlow tensor of [batch, length] on the mesh."""
        return self._model.import_feature(self._mesh, x, "length")

    @property
    def ids(self) -> mtf.Tensor:
        return self.imported(self._ids)

    @property
    def real(self) -> mtf.Tensor:
        return self.imported(tf.cast(self._real, tf.float32))

    def tokens(self, shift: bool = False, hide_padding: bool = True) -> Tokens:
        """Returns the `Tokens` that a stack reads.

        With `shift`, each example moves one position to the right and begins with the start id, as
        a decoder needs. With `hide_padding`, attention cannot see masked positions.
        """
        ids, start_id, segment, real = self._ids, self.problem.start_id, self._segment, self._real
        if shift:
            # A masked target is left out of the loss, but it is still a real input if later targets
            # depend on it.
            real = tf.sign(tf.cumsum(real, axis=1, reverse=True))
            ids = _shifted(ids, start_id)
            if segment is not None or self._start is not None:
                starts = tf.range(ids.shape[1]) < 1 if segment is None else self._starts
                ids = tf.where(starts, start_id if self._start is None else self._start, ids)
        offsets = tf.range(ids.shape[1])
        if self._position is not None:
            position = self.imported(self._position)
        elif segment is not None:
            position = self.imported(offsets - tf.searchsorted(self._example, self._example))
        else:
            position = mtf.import_tf_tensor(self._mesh, offsets, [("length", ids.shape[1])])
        query_segment = key_segment = None if segment is None else self.imported(segment)
        if hide_padding:
            key_segment = self.imported(self._real if segment is None else segment * self._real)
        if self._is_fed and (self.name == "inputs" or not hide_padding):
            graph_state(self._mesh.graph).counted_segments += [query_segment, key_segment]
        real = self.imported(tf.cast(real, tf.float32))
        types = None if self._types is None else self.imported(self._types)
        needs_length = self._model.hparams[PositionsConfig].longest_short_text
        length = self.imported(self._text_lengths()) if needs_length else None
        tokens = Tokens(
            self.imported(ids), position, real, query_segment, key_segment, types, length
        )
        return tokens if self._shared is None else self._with_shared_prompt(tokens, self._shared)

    def _with_shared_prompt(self, tokens: Tokens, shared: tf.Tensor) -> Tokens:
        """Adds to `tokens` what attention needs in a batch that `program.shared_prompts` made."""
        (rows, group, width), offsets = shared.shape, tf.range(self._ids.shape[1])
        before = tf.where(offsets < width, tf.range(rows)[:, None] % group, group - 1) * width
        keys = tf.concat([tf.reshape(shared, [rows, -1]), tf.ones_like(self._ids[:, width:])], 1)
        feature = functools.partial(self._model.import_feature, self._mesh)
        return dataclasses.replace(
            tokens,
            key_segment=feature(keys, "memory_length"),
            shared_prompt=feature(shared, "group", "slice"),
            query_position=self.imported(before + offsets),
        )

    def _text_lengths(self) -> tf.Tensor:
        """Returns the length of each token's example, up to the example's last real token."""
        rows, length = self._ids.shape
        example = tf.zeros_like(self._ids) if self._segment is None else self._example - 1
        position = self._position
        if position is None:
            position = tf.range(length) - tf.searchsorted(example, example)
        index = example + tf.range(rows)[:, None] * length
        ends = tf.math.unsorted_segment_max((position + 1) * self._real, index, rows * length)
        return tf.gather(ends, index)

    def tokens_with_gaps(self) -> Tokens:
        """Returns `Tokens` in which attention sees all positions up to a row's last real token.

        A padding id before that token stands for a missing token, so it is not hidden.
        """
        if self._segment is not None:
            return self.tokens()
        inside = tf.minimum(tf.cumsum(self._real, axis=1, reverse=True), 1)
        return dataclasses.replace(self.tokens(), key_segment=self.imported(inside))

    def content_seeds(self) -> mtf.Tensor:
        """Returns a seed for each row that depends only on its tokens, and not on its batch."""
        keys = tf.bitcast(fold(self._ids, tf.range(self._ids.shape[1])), tf.int32)
        return self._model.import_feature(self._mesh, tf.reduce_sum(keys * self._real, 1))

    def accuracy(self, best: mtf.Tensor, count: mtf.Tensor) -> dict[str, Mean]:
        """Returns the accuracy of the predicted ids `best`, per token and per whole example.

        `count` is the number of real tokens.
        """
        real = self.real
        wrong = mtf.cast(mtf.not_equal(best, self.ids), tf.float32) * real
        *batch, length = real.shape.dims
        if self._segment is None:
            errors, sizes = (mtf.reduce_sum(x, reduced_dim=length) for x in (wrong, real))
        else:
            examples = mtf.Dimension("examples", length.size + 1)
            inputs, dims = [self.imported(self._example)], [*batch, examples]

            def by_example(example: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
                rows = x.shape[:-1].num_elements()
                index = tf.reshape(example, [rows, -1]) + tf.range(rows)[:, None] * examples.size
                sums = tf.math.unsorted_segment_sum(
                    tf.reshape(tf.cast(x, tf.int32), [rows, -1]), index, rows * examples.size
                )
                return tf.reshape(sums, [*x.shape[:-1], examples.size])

            errors, sizes = (ops.count(by_example, [*inputs, x], dims) for x in (wrong, real))
        present, failed = (mtf.reduce_sum(mtf.sign(x)) for x in (sizes, errors))
        return {
            "accuracy": Mean(count - mtf.reduce_sum(wrong), count),
            "accuracy_per_sequence": Mean(present - failed, present),
        }
