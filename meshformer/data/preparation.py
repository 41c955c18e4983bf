"""From a spec to a vocabulary and tokenised splits, made once and then found again."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from meshformer.config.errors import MeshformerError
from meshformer.data.problem import EncodedProblem
from meshformer.data.readers.own_files import OwnFiles
from meshformer.data.spec import DataSpec
from meshformer.data.store.cache import digest, make_once
from meshformer.data.store.source import TextSource
from meshformer.data.store.splits import HOLD_OUT_PERIOD, PairSplit, Split
from meshformer.data.store.token_files import open_split, write_split
from meshformer.data.vocabularies.base import Vocabulary
from meshformer.data.vocabularies.kinds import is_learned, load_vocabulary, make_vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    vocabulary: Vocabulary
    train: Split
    eval: Split

    @property
    def has_inputs(self) -> bool:
        return isinstance(self.train, PairSplit)

    @property
    def fingerprint(self) -> str:
        """Depends on the tokens and the vocabulary, and not on where or when they were read."""
        return digest(self.vocabulary.fingerprint, self.train.fingerprint, self.eval.fingerprint)


def prepare(spec: DataSpec, has_inputs: bool, vocabulary: Vocabulary | None = None) -> PreparedData:
    """Tokenises what is not yet prepared. Several processes may call it at once.

    `has_inputs` says whether the model reads pairs; a problem without inputs overrules it.
    `vocabulary` is used in place of the one that the spec names.
    """
    if vocabulary is not None:
        spec = replace(spec, vocab=None)  # It may name a tokenizer file that has since gone.
    spec.check(has_inputs)
    train_source, eval_source = spec.sources(has_inputs)
    assert train_source is not None
    with train_source.up_to_date_folder() as folder:
        vocabulary = (
            vocabulary
            or given_vocabulary(spec)
            or _learned_vocabulary(spec.vocab_or_default, train_source, folder)
        )
        train = _tokenised(train_source, vocabulary, folder)
    _require_text(train)

    evaluation = _evaluation_split(eval_source, vocabulary)
    if evaluation is None:
        train, evaluation = _hold_out(train)
    elif evaluation.fingerprint == train.fingerprint:
        logger.warning("The evaluation data is the same as the training data.")
    logger.info("Training data: %s. Evaluation data: %s.", describe(train), describe(evaluation))
    return PreparedData(vocabulary, train, evaluation)


def prepare_eval(spec: DataSpec, has_inputs: bool, vocabulary: Vocabulary) -> Split:
    """The evaluation split alone. It needs the training data only to hold out a share of it."""
    spec.check(has_inputs, for_training=False)
    evaluation = _evaluation_split(spec.sources(has_inputs)[1], vocabulary)
    return prepare(spec, has_inputs, vocabulary).eval if evaluation is None else evaluation


def describe(split: Split) -> str:
    counts = split.counts().items()
    return ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in counts)


def given_vocabulary(spec: DataSpec) -> Vocabulary | None:
    """The vocabulary that the spec names, unless it has to be learned from the data."""
    source = spec.sources(has_inputs=True)[0] if spec.problem and not spec.vocab else None
    if source and isinstance(source.problem, EncodedProblem):
        return source.problem.known_vocabulary()
    return None if is_learned(spec.vocab_or_default) else make_vocabulary(spec.vocab_or_default)


def _learned_vocabulary(spec: str, source: TextSource, folder: Path) -> Vocabulary:
    def learn(destination: Path) -> None:
        logger.info("Learning the vocabulary %s from %s.", spec, source.name)
        examples: Iterable[Sequence[str]] = source.pairs()
        if not source.problem.has_inputs:
            examples = ([segment] for document in source.documents() for segment in document)
        make_vocabulary(spec, examples).save(destination)

    folder /= f"vocabulary-{digest(spec)[:12]}"
    make_once(folder, learn)
    vocabulary = load_vocabulary(folder)
    if vocabulary is None:
        raise MeshformerError(f"{folder} has lost its vocabulary. Delete it to have it made again.")
    return vocabulary


def _tokenised(source: TextSource, vocabulary: Vocabulary, folder: Path) -> Split:
    def write(destination: Path) -> None:
        logger.info("Tokenising %s into %s.", source.name, source.folder)
        write_split(destination, source, vocabulary)

    folder /= f"tokens-{vocabulary.fingerprint[:12]}"
    make_once(folder, write)
    return open_split(folder, source.name, vocabulary)


def _evaluation_split(source: TextSource | None, vocabulary: Vocabulary) -> Split | None:
    if source is None:
        return None
    with source.up_to_date_folder() as folder:
        split = _tokenised(source, vocabulary, folder)
    if isinstance(source.problem, OwnFiles):
        _require_text(split)
    return split if len(split) else None


def _require_text(split: Split) -> None:
    if not len(split):
        what = "complete pair" if isinstance(split, PairSplit) else "text"
        raise MeshformerError(f"{split.name} is empty: it holds no {what}. Check its contents.")


def _hold_out(split: Split) -> tuple[Split, Split]:
    if len(split) == 1:
        logger.warning("There is too little data to hold any out: evaluating on the training data.")
        return split, split
    which = f"the last {100 / HOLD_OUT_PERIOD:g}% of the text"
    if isinstance(split, PairSplit):
        which = f"one pair in {min(HOLD_OUT_PERIOD, len(split))}"
    logger.info("There is no evaluation data, so %s is held out.", which)
    return split.hold_out()
