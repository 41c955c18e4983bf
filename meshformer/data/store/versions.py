"""Where a source's tokens and vocabulary lie, when the first release may have made them too.

That release chose some tables' columns wrongly, and knew no tokenizer's rule for the start id. Its
tokens are used again where they cannot differ, where its run goes on, or where the files are gone.
"""

from pathlib import Path

from meshformer.data.readers.own_files import READING, OwnFiles
from meshformer.data.store.cache import digest
from meshformer.data.store.source import TextSource
from meshformer.data.vocabularies.base import Vocabulary
from meshformer.data.vocabularies.tokenizer import TokenizerVocabulary


def first_tokens(source: TextSource, vocabulary: Vocabulary) -> Path:
    return source.folder / f"tokens-{vocabulary.fingerprint[:12]}"


def keeps_first_reading(source: TextSource) -> bool:
    if not isinstance(source.problem, OwnFiles) or source.stamp() is None:
        return True
    return not source.problem.has_columns


def tokens_folder(source: TextSource, vocabulary: Vocabulary) -> Path:
    name = digest(vocabulary.fingerprint, READING, source.parses_special_tokens)
    own, first = source.folder / f"tokens-{name[:12]}", first_tokens(source, vocabulary)
    if source.parses_special_tokens:
        return own
    if isinstance(source.problem, OwnFiles) and source.problem.reading == 1:
        return first
    return first if first.is_dir() and not own.is_dir() and keeps_first_reading(source) else own


def as_prepared(source: TextSource, vocabulary: Vocabulary) -> Vocabulary:
    """The tokenizer as the first release read it, if only that release's tokens are left."""
    if isinstance(vocabulary, TokenizerVocabulary) and source.stamp() is None:
        earlier = vocabulary.without_rules()
        is_missing = not tokens_folder(source, vocabulary).is_dir()
        if is_missing and first_tokens(source, earlier).is_dir():
            return earlier
    return vocabulary
