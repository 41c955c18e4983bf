"""Turns a `DataSpec` into a vocabulary and tokenised splits, which are cached on disk."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from meshformer.config.options import Origin
from meshformer.data.learning import learned_vocabulary
from meshformer.data.problem import EncodedProblem, Kind
from meshformer.data.readers.files import find_files
from meshformer.data.readers.own_files import READING, OwnFiles
from meshformer.data.spec import DataSpec, absolute_data
from meshformer.data.store.cache import digest
from meshformer.data.store.encoding import Encoding
from meshformer.data.store.source import StoredSource, TextSource
from meshformer.data.store.splits import Mixture, PairSplit, Split, StoredTokens, parts_of
from meshformer.data.store.token_files import open_tokens, write_tokens
from meshformer.data.vocabularies.base import Vocabulary
from meshformer.data.vocabularies.chat import refuse_rendered_text
from meshformer.data.vocabularies.kinds import is_learned, make_vocabulary
from meshformer.data.vocabularies.templates import with_chat_template
from meshformer.errors import MeshformerError
from meshformer.io.units import counted

log = logging.getLogger(__name__)
_SHOWN_CHARACTERS = 400


@dataclass(frozen=True)
class PreparedData:
    vocabulary: Vocabulary
    train: Split | Mixture
    eval: Split | Mixture
    # The number of pairs, examples or documents in the training files, including held-out ones.
    held: dict[str, int]
    # What a run keeps of each source, by its name. The parts of `train` come first, in order.
    sources: dict[str, StoredSource]
    has_conversations: bool

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens and the vocabulary, whatever place they were read from."""
        return digest(self.vocabulary.fingerprint, self.train.fingerprint, self.eval.fingerprint)


def prepare(
    spec: DataSpec,
    encoding: Encoding,
    vocabulary: Vocabulary | None = None,
    max_length: int | None = None,
) -> PreparedData:
    """Tokenises the data that is not yet cached. Several processes may call this at once.

    `vocabulary` is used in place of the one that the spec names. With `max_length`, it is an error
    if truncation would leave no example with an answer.
    """
    spec.check(encoding)
    sources, eval_sources = spec.sources(encoding)
    _check_overlap(spec, sources, eval_sources)
    if vocabulary is None:
        spec.check_vocabulary()
        sources[0].generate()
        given = given_vocabulary(spec)
        vocabulary = given or learned_vocabulary(spec.vocab_or_default, sources, encoding)
        vocabulary = with_chat_template(vocabulary, spec.config.chat_template)
    opener = _Opener(spec, encoding, vocabulary, max_length)
    splits = [opener.open(source, for_training=True) for source in sources]
    evaluation = opener.evaluation(eval_sources)
    if evaluation is None:
        kept, held_out = zip(*map(opener.hold_out, splits), strict=True)
        splits, evaluation = list(kept), _joined(sources, held_out)
    elif {x.fingerprint for x in splits} & {x.fingerprint for x in parts_of(evaluation)}:
        log.warning("The evaluation data is the same as the training data.")
    train = _joined(sources, splits)
    train = replace(train, weights=spec.config.weights) if isinstance(train, Mixture) else train
    log.info("Training data: %s. Evaluation data: %s.", describe(train), describe(evaluation))
    found = opener.held, opener.sources, opener.has_conversations
    return PreparedData(vocabulary, train, evaluation, *found)


def prepare_eval(
    spec: DataSpec, encoding: Encoding, vocabulary: Vocabulary, max_length: int | None = None
) -> Split | Mixture:
    """Prepares the evaluation data, reading the training data only to hold out a share of it."""
    spec.check(encoding, for_training=False)
    opener = _Opener(spec, encoding, vocabulary, max_length)
    evaluation = opener.evaluation(spec.sources(encoding)[1])
    return evaluation or prepare(spec, encoding, vocabulary, max_length).eval


def describe(data: Split | Mixture) -> str:
    if isinstance(data, Mixture):
        return "; ".join(f"{name} has {describe(part)}" for name, part in data.parts.items())
    return ", ".join(
        counted(n, what.replace("_", " ").removesuffix("s")) for what, n in data.counts().items()
    )


def given_vocabulary(spec: DataSpec) -> Vocabulary | None:
    """The vocabulary that the spec names, unless it has to be learned from the data."""
    if spec.config.problem and not spec.config.vocab and isinstance(spec.problem, EncodedProblem):
        return spec.problem.known_vocabulary()
    return None if is_learned(spec.vocab_or_default) else make_vocabulary(spec.vocab_or_default)


def _joined(sources: Sequence[TextSource], splits: Sequence[Split]) -> Split | Mixture:
    """The only split, or a mixture whose parts are named by their paths' differing ends."""
    if len(splits) == 1:
        return splits[0]
    names = [os.path.basename(source.name) for source in sources]
    if len(set(names)) < len(names):
        # The leading slash lets `commonpath` compare a URL with a local path.
        paths = [os.path.join("/", source.name) for source in sources]
        shared = os.path.commonpath([os.path.dirname(path) for path in paths])
        names = [os.path.relpath(path, shared) for path in paths]
    return Mixture(dict(zip(names, splits, strict=True)))


def _files_read(sources: Sequence[TextSource]) -> set[str]:
    """The files that the sources read, apart from any that are gone since they were tokenised."""
    names: set[str] = set()
    for problem in (x.problem for x in sources):
        if isinstance(problem, OwnFiles):
            with contextlib.suppress(MeshformerError):
                names.update(map(str, find_files(problem.data, problem.split)))
    return names


def _check_overlap(
    spec: DataSpec, train: Sequence[TextSource], evaluation: Sequence[TextSource]
) -> None:
    """Refuses a folder or a pattern for training that also holds files of the evaluation data."""
    # Listing the training files can be slow in a bucket.
    if not (evaluated := _files_read(evaluation)):
        return
    trained = _files_read(train)
    is_same_data = trained == evaluated and len(train) == len(evaluation)
    if is_same_data or not (shared := trained & evaluated):
        return
    unnamed = shared - set(map(absolute_data, spec.config.train_data))
    message = (
        f"--train_data includes {counted(len(shared), 'file')} of the evaluation data, such as "
        f"{min(unnamed or shared)}, so the evaluation would look better than it is."
    )
    # A stored run keeps its data, and a user who names a file in both flags does so on purpose.
    if unnamed and not any(source.stored.tokens for source in train):
        raise MeshformerError(
            f"{message} Move the evaluation files elsewhere, or name the training files without "
            "them, as in --train_data='FOLDER/train*'."
        )
    log.warning(message)


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


class _Opener:
    def __init__(
        self, spec: DataSpec, encoding: Encoding, vocabulary: Vocabulary, max_length: int | None
    ) -> None:
        self._encoding, self._vocabulary, self._max_length = encoding, vocabulary, max_length
        self._trains_on_all = spec.config.train_on == "all"
        self._chose_special_tokens = spec.config.origin_of("special_tokens") != Origin.DEFAULT
        self.held: dict[str, int] = {}
        self.sources: dict[str, StoredSource] = {}
        self.has_conversations = False

    def _tokenised(self, source: TextSource) -> Path:
        def write(destination: Path) -> None:
            log.info("Tokenising %s into %s.", source.name, source.folder)
            write_tokens(destination, source, self._vocabulary, self._encoding)

        name = digest(self._vocabulary.fingerprint, READING, source.parses_special_tokens)
        with source.up_to_date_folder():
            if not (folder := source.stored_tokens()):
                source.make_once(folder := source.folder / f"tokens-{name[:12]}", write)
        return folder

    def open(self, source: TextSource, for_training: bool) -> Split:
        folder = self._tokenised(source)
        stored = open_tokens(folder, source, self._vocabulary, self._trains_on_all)
        split, index = self._encoding.split(stored), stored.index
        if not len(split) and (for_training or isinstance(source.problem, OwnFiles)):
            what = "text" if index["kind"] == Kind.TEXT else f"complete {index['kind'].value[:-1]}"
            raise MeshformerError(f"{split.name} is empty: it holds no {what}. Check its contents.")
        spec = index["spec"] or source.stored.spec
        if not spec and isinstance(source.problem, OwnFiles) and source.stamp():
            # A stored run goes on from its tokens even if a new run would refuse its files.
            with contextlib.suppress(MeshformerError):
                spec = source.problem.spec.to_json()
        commits = source.problem.commits if isinstance(source.problem, OwnFiles) else {}
        self.sources.setdefault(source.name, StoredSource([folder.name], spec, commits))
        if for_training:
            self._announce(stored, split)
        if not (self._chose_special_tokens or source.stored.tokens or index["has_conversations"]):
            refuse_rendered_text(self._vocabulary, index["findings"].spelt, source.name)
        index["findings"].warn(source.name, "--special_tokens=parse")
        if isinstance(split, PairSplit) and self._max_length and not self._has_rows(split):
            split.report_cuts(self._max_length)
            raise MeshformerError(
                f"no example in {split.name} has an answer within max_length ({self._max_length}). "
                "Raise max_length, or check that the messages have the role assistant."
            )
        return split

    def _announce(self, stored: StoredTokens, split: Split) -> None:
        index, name = stored.index, stored.source.name
        is_text = index["kind"] == Kind.TEXT
        unit = "documents" if is_text else index["kind"].value
        count = index["sequences"] if is_text else len(split)
        self.held[unit] = self.held.get(unit, 0) + count
        self.has_conversations |= index["has_conversations"]
        if count > (1 if is_text else 0):
            log.info(f"{name} holds {counted(count, unit.removesuffix('s'))}.")
        if index["preview"]:
            roles = {"no loss": "loss"} if self._trains_on_all else {}
            lines = (f"\n  {roles.get(x, x):8}{_shortened(text)!r}" for x, text in index["preview"])
            log.info("The first example of %s, as the model sees it:%s", name, "".join(lines))

    def _has_rows(self, split: Split) -> bool:
        return not self._max_length or split.has_rows(self._max_length)

    def evaluation(self, sources: Sequence[TextSource]) -> Split | Mixture | None:
        splits = [self.open(source, for_training=False) for source in sources]
        return _joined(sources, splits) if any(map(len, splits)) else None

    def hold_out(self, split: Split) -> tuple[Split, Split]:
        if len(split) == 1 or not all(map(self._has_rows, parts := split.hold_out())):
            log.warning(
                "There is too little data to hold any out: evaluating on the training data."
            )
            return split, split
        log.info("There is no evaluation data, so %s is held out.", split.held_out_share)
        return parts
