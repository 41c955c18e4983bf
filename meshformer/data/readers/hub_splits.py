"""Which files of a data set on the hub make up each split, by its card or by the files' names."""

import collections
import functools
import logging
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fsspec.utils import glob_translate

from meshformer.data.readers.folders import CACHED, DATA_FILE, METADATA_FILE, split_of
from meshformer.errors import MeshformerError
from meshformer.io.files import validated
from meshformer.io.units import counted

log = logging.getLogger(__name__)

# The paths of each split's files, by the split's name.
Splits = dict[str, list[str]]

DEFAULT_CONFIG = "default"
# What `push_to_hub` writes. Here a split may have any name.
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
# Of formats that have equally many files, the earliest is read.
_FORMATS = ("parquet", "pq", "arrow", "arrows", "feather", "ipc", "jsonl", "ndjson", "json", "csv")
_Patterns = str | list[str]


@dataclass(frozen=True)
class _DeclaredSplit:
    split: str
    path: _Patterns


@dataclass(frozen=True)
class Config:
    """An entry of `configs` in a data set's card."""

    config_name: str = DEFAULT_CONFIG
    data_files: _Patterns | list[_DeclaredSplit] | dict[str, _Patterns] | None = None
    data_dir: str = ""
    default: bool = False

    def splits(self, paths: Collection[str]) -> Splits:
        """The config's splits, out of all the repository's `paths`."""
        if not (declared := self.data_files):
            return splits_by_name(paths, self.data_dir)
        patterns: dict[str, list[str]] = collections.defaultdict(list)
        entries: Iterable[str | _DeclaredSplit]
        if isinstance(declared, dict):
            entries = [_DeclaredSplit(*pair) for pair in declared.items()]
        else:
            entries = [declared] if isinstance(declared, str) else declared
        for entry in entries:
            split, path = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
            patterns[split] += [path] if isinstance(path, str) else path
        splits = {}
        for split, own in patterns.items():
            found = {x for y in own for x in matching(paths, posixpath.join(self.data_dir, y))}
            # Files in an unknown format are kept, so that their reader can say what they are.
            splits[split] = sorted(filter(_is_data, found)) or sorted(found)
        return splits


@functools.lru_cache(maxsize=8)
def configs_in(card: str, place: str) -> list[Config]:
    """The configs that a card declares in its YAML header, or else one for the whole repository."""
    import yaml

    header = re.match(r"\s*---[ \t]*\n(.*?)^---", card, re.DOTALL | re.MULTILINE)
    advice = "Name the files themselves, or a folder or a quoted glob within the data set"
    try:
        # This loader leaves values as text, so a config named `no` or 2019 keeps its name.
        metadata = yaml.load(header[1], yaml.BaseLoader) if header else None
        declared = metadata.get("configs") if isinstance(metadata, dict) else None
        # Cards from before 2023 list the bare names of a loading script's configs.
        if not isinstance(declared, list) or all(isinstance(x, str) for x in declared):
            return [Config()]
        return validated(list[Config], declared, "`configs` is wrong")
    except (yaml.YAMLError, RecursionError, MeshformerError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise MeshformerError(f"cannot read the header of {place}: {reason}. {advice}.") from error


def default_config(configs: list[Config]) -> Config | None:
    """The config that the hub loads when none is named, if there is one."""
    marked = [x for x in configs if x.default] or [
        x for x in configs if x.config_name == DEFAULT_CONFIG or len(configs) == 1
    ]
    return marked[0] if marked else None


def matching(paths: Collection[str], pattern: str) -> list[str]:
    """The path itself, or else the visible files that match it as a glob."""
    if (pattern := posixpath.normpath(pattern).lstrip("/")) in paths:
        return [pattern]
    try:
        expression = re.compile(glob_translate(pattern))
    except (ValueError, re.error) as error:
        raise MeshformerError(f"{pattern} is not a valid glob: {error}.") from error
    return [x for x in paths if expression.match(x) and not _is_hidden(x)]


def splits_by_name(paths: Collection[str], folder: str = "") -> Splits:
    """The splits below a folder, by the hub's conventions for the names of files and folders.

    If no name marks a split, all data is the training split. If some do, the rest is left out.
    """
    prefix = posixpath.normpath(f"/{folder}/x").lstrip("/").removesuffix("x")
    names = [x.removeprefix(prefix) for x in paths if x.startswith(prefix)]
    names = [x for x in names if _is_data(x) and not _is_hidden(x)]
    marked = {x: shard[1] for x in names if (shard := _SHARD.fullmatch(x))}
    marked = marked or {x: split for x in names if (split := split_of(x))}
    splits: Splits = collections.defaultdict(list)
    for name, split in (marked or dict.fromkeys(names, "train")).items():
        splits[split].append(prefix + name)
    return {split: list(_in_one_format(*files)) for split, files in splits.items()}


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") for part in path.split("/"))


def _is_data(path: str) -> bool:
    name = posixpath.basename(path)
    is_other = METADATA_FILE.fullmatch(name) or CACHED.fullmatch(name) or name == "config.json"
    return bool(DATA_FILE.fullmatch(name)) and not is_other


def _stem_and_format(path: str) -> tuple[str, str]:
    stem, _, suffix = re.sub(r"\.(gz|zstd?)$", "", path.lower()).rpartition(".")
    return posixpath.basename(stem), suffix


# The readers ask for a split's files many times, and the cache lets the warning appear once.
@functools.cache
def _in_one_format(*paths: str) -> tuple[str, ...]:
    """Keeps the paths in the commonest format, since repositories often hold their data in two."""
    by_format = collections.defaultdict(list)
    for path in paths:
        by_format[_stem_and_format(path)[1]].append(path)
    ranked = [*(x for x in _FORMATS if x in by_format), *sorted(by_format)]
    kept = max((by_format[x] for x in ranked), key=len)
    stems = {_stem_and_format(x)[0] for x in kept}
    if others := [x for x in paths if _stem_and_format(x)[0] not in stems]:
        log.warning(
            f"a split is read in one format, that of {kept[0]}, which leaves out "
            f"{counted(len(others), 'file')} such as {others[0]}. To read other files, name them "
            "after the data set, as in hf://datasets/OWNER/NAME/PATH."
        )
    return tuple(kept)
