"""The base class of tasks."""

import abc
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from meshformer.config.data_config import DataConfig
from meshformer.config.groups import BatchConfig, DecodingConfig, TransformerConfig
from meshformer.config.hparams import HParams
from meshformer.config.modes import ModeKeys
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.data import Batch, Mixture, PreparedData, Sample, Split, Vocabulary
from meshformer.data.batching.rows import Rows
from meshformer.data.cutting import answer_span, cut_text, kept_places
from meshformer.data.store.encoding import Encoder, Preview, TokenBlock
from meshformer.data.store.source import TextSource
from meshformer.data.store.splits import StoredTokens
from meshformer.errors import MeshformerError
from meshformer.io.units import agreeing, counted
from meshformer.program.batch_format import padded_rows
from meshformer.program.shapes import BatchShapes
from meshformer.program.task_format import Feature, choose_task
from meshformer.tasks.policy import Policy

if TYPE_CHECKING:
    from meshformer.compat import mtf
    from meshformer.layers.context import Tokens
    from meshformer.layers.noise import Noise
    from meshformer.models.base import Features
    from meshformer.models.outputs import Outputs
    from meshformer.models.tokens import TokenFeature
    from meshformer.models.transformer import MtfTransformer

log = logging.getLogger(__name__)
Ids = list[int]
# For a loss that compares two passes, where dropout would add noise to a small difference.
NO_DROPOUT: Mapping[str, Any] = dict.fromkeys(
    ["layer_prepostprocess_dropout", "attention_dropout", "relu_dropout", "lora_dropout"], 0.0
)


class Example(NamedTuple):
    """The `ids` of one text, and which of them are `counted` in its loss or its score.

    A decoder reads the first id and does not predict it. `inputs` are an encoder's.
    """

    ids: Sequence[int]
    counted: Sequence[bool]
    inputs: Ids | None = None

    @classmethod
    def of(cls, prompt: Ids, answer: Ids, inputs: Ids | None = None) -> "Example":
        return cls(prompt + answer, [False] * len(prompt) + [True] * len(answer), inputs)

    def at(self, places: np.ndarray) -> "Example":
        """The example with only the ids at these places."""
        ids, counted = (np.asarray(x)[places].tolist() for x in (self.ids, self.counted))
        return Example(ids, counted, self.inputs)


def side_features(side: str, rows: Sequence[Sequence[int]]) -> Batch:
    """Rows of ids as a batch. The segmentation marks the padding, since any id may be a token."""
    return {
        side: padded_rows(rows),
        f"{side}_segmentation": padded_rows([[1] * len(x) for x in rows]),
    }


def example_features(examples: Sequence[Example], side: str = "targets") -> Batch:
    """A batch with one example in each row."""
    batch = side_features(side, [x.ids[1:] for x in examples])
    starts = np.array([x.ids[:1] for x in examples], np.int32)
    batch[f"{side}_mask"] = padded_rows([x.counted[1:] for x in examples])
    batch[f"{side}_start"] = starts * batch[f"{side}_segmentation"]
    if examples[0].inputs is not None:
        batch |= side_features("inputs", [x.inputs or [] for x in examples])
    return batch


def warn_of_cuts(lengths: Sequence[int], limit: int, reason: str, loss: str = "their end") -> None:
    """Says what the texts that are longer than `limit` lose, if there are any."""
    if long := [number for number, length in enumerate(lengths) if length > limit]:
        log.warning(
            f"{len(long):,} of {counted(len(lengths), 'text')} "
            f"{agreeing(len(long), 'loses', 'lose')} {loss}, since {reason}. The first is number "
            f"{long[0] + 1:,}, with {lengths[long[0]]:,} tokens."
        )


class Task(abc.ABC):
    """What a model learns: the ids that each record becomes, the batches, the loss and the metrics.

    Training, evaluation, scoring and decoding all get their token ids from here, so they cannot
    disagree. To add a task, subclass the built-in one that is nearest, and register it with
    `@mf.register_task`.
    """

    #: Further hparams with their defaults, which exist once the task is chosen.
    own_hparams: ClassVar[Mapping[str, Any]] = {}
    #: Values of built-in hparams that a run takes, unless --hparams names them.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: AdamW's rate for a run that names neither a rate nor a set: without LoRA, and with it. If
    #: there is none, such a run gets the defaults for fine-tuning.
    learning_rates: ClassVar[tuple[float, float] | None] = None
    #: The metrics that can rank checkpoints, each with "min" or "max" for its best value. The first
    #: is the default of --eval_metric.
    metrics: ClassVar[Mapping[str, str]] = {"loss": "min", "accuracy": "max"}
    #: False if the model's output is something else than logits over the vocabulary.
    predicts_tokens: ClassVar[bool] = True
    #: The features of a training batch that hold token ids, if not `inputs` and `targets`.
    token_features: ClassVar[Sequence[str]] = ()
    #: The other features of a training batch.
    features: ClassVar[Mapping[str, Feature]] = {}
    #: Whether its loss reads `outputs.teacher`, so that a run needs --teacher.
    needs_teacher: ClassVar[bool] = False
    #: Whether its `rollout` asks for rewards, so that a run needs --reward.
    needs_rewards: ClassVar[bool] = False
    #: The columns that it reads from a table, if it does not leave the choice to the readers.
    columns: tuple[str, ...] = ()

    def __init__(self, hparams: HParams, has_encoder: bool) -> None:
        self.hparams, self.has_encoder = hparams, has_encoder

    @classmethod
    def suits(cls, hparams: HParams, has_encoder: bool, data: DataConfig | None) -> bool:
        """Whether this built-in task is the default for such a model and such data."""
        return True

    @classmethod
    def hparams_for(cls, decode_hparams: Mapping[str, Any]) -> dict[str, Any]:
        """The hparams that follow from the --decode_hparams that a run has been given."""
        return {}

    @property
    def max_length(self) -> int:
        return self.hparams[BatchConfig].max_length

    @property
    def problem(self) -> ProblemHParams:
        assert self.hparams.problem_hparams
        return self.hparams.problem_hparams

    @property
    def loss_settings(self) -> list[Any]:
        """The values that its metrics depend on, beside the model and the data."""
        return [getattr(self.hparams, name) for name in self.own_hparams]

    @property
    def has_decoder(self) -> bool:
        return self.hparams[TransformerConfig].transformer_type != "encoder"

    @property
    def generates(self) -> bool:
        """Whether the model writes one token after another, so that it can decode and score."""
        return False

    # From records to stored tokens.

    @property
    def revision(self) -> str | None:
        """Text that changes when its ids may, for a task whose ids are not the built-in ones."""
        return None

    @abc.abstractmethod
    def texts(self, source: TextSource) -> Iterator[Sequence[str]]:
        """The texts of each record, from which a vocabulary can be learned."""

    @abc.abstractmethod
    def blocks(self, source: TextSource, encoder: Encoder) -> Iterator[TokenBlock]:
        """The ids of all records, some at a time."""

    @abc.abstractmethod
    def preview(self, block: TokenBlock, vocabulary: Vocabulary) -> Preview:
        """The first record of a block, as the model will see it."""

    @abc.abstractmethod
    def split(self, stored: StoredTokens) -> Split:
        """The stored ids as records again."""

    def fitted_hparams(self, data: PreparedData) -> dict[str, Any]:
        """The hparams that a new run takes from its data, unless the user has set them."""
        return {}

    def check_data(self, data: Split | Mixture) -> None:  # noqa: B027
        """Refuses data that the model cannot train or be evaluated on."""

    def check_metric(self, metric: str) -> None:  # noqa: B027
        """Refuses one of `metrics` that the model, as fitted to its data, does not report."""

    # Batches.

    @abc.abstractmethod
    def rows(self, split: Split) -> Rows:
        """The rows from which a split's batches are put together."""

    @property
    def rows_per_batch(self) -> int:
        """How many of those rows a batch of training reads."""
        return self.hparams[BatchConfig].batch_size

    @property
    def steps_per_batch(self) -> int:
        """How many steps train on each batch. Only a task that `samples` may have several."""
        return 1

    @property
    def samples(self) -> bool:
        """Whether each batch goes through `rollout` before the model reads it."""
        return False

    @property
    def sampling(self) -> tuple[float, int]:
        """The temperature and the most tokens of a sample, unless --decode_hparams names them."""
        return 1.0, self.hparams[DecodingConfig].decode_extra_length

    def rollout(self, batch: Batch, policy: Policy) -> Batch:
        """The batch to train or evaluate on, from a batch of the data and the model's samples."""
        return batch

    def example_targets(self) -> np.ndarray:
        """The targets of a batch of one row, where they are not tokens."""
        return np.zeros(1, np.int32)

    def checked_targets(self, targets: np.ndarray) -> np.ndarray:
        """Checks a batch's targets on the host, where they are not tokens."""
        return targets

    # From Python's strings to ids.

    def input_ids(
        self, texts: Sequence[str], encoder: Encoder, name: str = "the texts"
    ) -> list[Ids]:
        """What the model's first stack reads for each text. A warning calls them by `name`."""
        vocabulary, rows = encoder.vocabulary, encoder.encode_and_warn(texts, name)
        if self.has_encoder:
            return list(map(vocabulary.with_ends, rows))
        return [vocabulary.with_start(row) or [self.problem.start_id] for row in rows]

    def context_for(self, lengths: Sequence[int], loss: str = "their end") -> int:
        """The model's context, with a warning if texts of these `lengths` do not all fit it."""
        shapes = BatchShapes(self.hparams)
        warn_of_cuts(lengths, shapes.lengths[-1], shapes.limit, loss)
        return shapes.lengths[-1]

    def cut(self, rows: list[Ids], keeps_end: bool = False) -> list[Ids]:
        """Cuts texts to the model's context. With `keeps_end`, each keeps its last token."""
        context = self.context_for(list(map(len, rows)))
        return [cut_text(row, context, int(keeps_end)) for row in rows]

    def cut_examples(
        self, examples: Sequence[Example], vocabulary: Vocabulary | None, share: float
    ) -> list[Example]:
        """Cuts examples to the model's context, of which a prompt keeps at least this `share`."""
        loss = "their prompt's beginning" + (" or their answer's end" if share else "")
        context = self.context_for([len(x.ids) - 1 for x in examples], loss)
        start = self.start_ids(vocabulary)
        inputs = self.cut([x.inputs or [] for x in examples], keeps_end=True)
        cut = (
            x.at(kept_places(x.ids, answer_span(x.counted), context, start, share))
            for x in examples
        )
        return [
            x._replace(inputs=row if self.has_encoder else None)
            for x, row in zip(cut, inputs, strict=True)
        ]

    def start_ids(self, vocabulary: Vocabulary | None) -> Ids:
        """The ids that a prompt which begins with them keeps when it loses its beginning."""
        return (vocabulary.start_ids if vocabulary else []) or [self.problem.start_id]

    @abc.abstractmethod
    def text_features(self, x: list[str], y: Any, encoder: Encoder) -> tuple[Batch, Any]:
        """The `x` and `y` of `fit`, `evaluate` or `predict`, where `x` is strings."""

    def examples(self, samples: Sequence[Sample], encoder: Encoder) -> list[Example]:
        """The ids that `score` gives a probability, for a task that `generates`."""
        raise NotImplementedError

    def split_start(self, ids: Ids, vocabulary: Vocabulary | None) -> tuple[Ids, Ids]:
        """The start id that decoding adds to a row of ids, if any, and the rest of the row."""
        return [], ids

    # The graph.

    def decoder_tokens(self, targets: "TokenFeature", noise: "Noise") -> "Tokens":
        """What the decoder reads: by default each example moved one place, behind its start."""
        return targets.tokens(shift=True, hide_padding=False)

    def build(
        self, model: "MtfTransformer", features: "Features", mesh: "mtf.Mesh"
    ) -> "tuple[mtf.Tensor, mtf.Tensor]":
        """The model's output and its loss."""
        if model.mode == ModeKeys.PREDICT:
            outputs = model.outputs(features, mesh)
            return outputs.logits(), outputs.cross_entropy()
        outputs = model.outputs(features, mesh, [*self.token_features, "targets"][0])
        return outputs.logits(), self.loss(outputs)

    def loss(self, outputs: "Outputs") -> "mtf.Tensor":
        """A scalar, made by `outputs.cross_entropy`, `outputs.mean` or a sum of those."""
        return outputs.cross_entropy()

    def summarize(self, sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
        """The metrics that are not means, from the total and the count of each that is."""
        if "cross_entropy" not in sums:
            return {}
        total, count = sums["cross_entropy"]
        return {"perplexity": math.exp(min(total / (count or 1), 700))}


def task_of(hparams: HParams, data: DataConfig | None = None, has_inputs: bool = True) -> Task:
    """The task of a model. Its encoder is left out where its data has no inputs."""
    problem = hparams.problem_hparams
    has_inputs = problem.has_inputs if problem else has_inputs
    has_encoder = has_inputs and hparams[TransformerConfig].transformer_type != "decoder"
    return choose_task(hparams, has_encoder, data)


def strings_in(value: Any) -> list[str] | None:
    """The strings of a list, an array or a column, or one string. None for anything else."""
    if isinstance(value, str):
        return [value]
    # TensorFlow's tensors have a type of their own, and hold bytes.
    kind = getattr(getattr(value, "dtype", np.dtype(object)), "kind", "not text")
    is_column = isinstance(value, list | tuple) or hasattr(value, "__array__")
    if not (is_column and kind in "OUT" and np.iterable(value)):
        return None
    items = list(value)
    return items if items and all(isinstance(x, str) for x in items) else None


def paired_strings(x: list[str], y: Any) -> list[str] | None:
    """`y` as one string for each of `x`, or None if there is no `y`."""
    if y is not None and len(strings_in(y) or ()) != len(x):
        raise MeshformerError(f"x has {counted(len(x), 'string')}, so y must be as many strings.")
    return strings_in(y)
