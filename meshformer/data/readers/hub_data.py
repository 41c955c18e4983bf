"""The data that an address such as hf://datasets/OWNER/NAME:CONFIG:SPLIT names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote

from meshformer.data.readers.folders import TRAIN_NAMES, VALIDATION_NAMES, SplitName, split_of
from meshformer.data.readers.hub_repository import PREFIX, HubFile, Repository
from meshformer.data.readers.hub_splits import (
    Config,
    Splits,
    configs_in,
    default_config,
    matching,
    splits_by_name,
)
from meshformer.errors import MeshformerError, suggestion

_CARD = "README.md"
# The splits that serve for evaluation, with the preferred one first.
_EVALUATION = (*VALIDATION_NAMES, "test")
_TRAIN_WORD = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
# One slash will do after the scheme, since `Path` folds the two.
_ADDRESS = re.compile(
    r"(?i:hf):/+datasets/(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/(pr|convert)/[^/:]+|[^/:]+))?"
    r"(/(?P<path>[^:]*))?(?P<choice>(:[^:]+){0,2})"
)
_WEB_PAGE = re.compile(r"https?:/+(?:huggingface|hf)\.co/datasets/([\w.-]+/[\w.-]+)")


@dataclass(frozen=True)
class Address:
    """The parts of hf://datasets/OWNER/NAME[@REVISION][/PATH][:CONFIG][:SPLIT]."""

    name: str
    revision: str | None = None
    path: str = ""
    # A config, a split, or both. Only the repository can tell which of them a single word is.
    choice: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Address | None":
        """The address in a flag's value, or None if the value is not about the hub."""
        if page := _WEB_PAGE.match(text):
            raise MeshformerError(
                f"{page[0]} is a web page. Write the data set as {PREFIX}{page[1]}."
            )
        if not text.lower().startswith("hf:/"):
            return None
        if not (found := _ADDRESS.fullmatch(text)):
            raise MeshformerError(
                f"{text} does not name a data set on the hub. Write {PREFIX}OWNER/NAME, and then "
                "any of @REVISION, /PATH, :CONFIG and :SPLIT, in that order."
            )
        revision, path = found["revision"] and unquote(found["revision"]), found["path"] or ""
        return cls(found["name"], revision, path.strip("/"), (*found["choice"].split(":")[1:],))

    def __str__(self) -> str:
        path = f"/{self.path}" if self.path else ""
        return ":".join([f"{PREFIX}{self.version}{path}", *self.choice])

    @property
    def version(self) -> str:
        """OWNER/NAME, with @REVISION if one is named."""
        return f"{self.name}@{quote(self.revision, safe='')}" if self.revision else self.name

    def choosing(self, *choice: str) -> "Address":
        return replace(self, choice=choice)

    def evaluation_splits(self) -> Iterator["Address"]:
        """The addresses that this one's evaluation data may have, with the preferred one first."""
        *config, last = self.choice or [""]
        for name in _EVALUATION:
            # The split train_sft goes with test_sft.
            if _TRAIN_WORD.search(last):
                yield self.choosing(*config, _TRAIN_WORD.sub(name, last))
            if len(self.choice) < 2:
                yield self.choosing(*self.choice, name)


@dataclass(frozen=True)
class HubData:
    """An address with the repository that it is read from. Its `str` includes the commit."""

    address: Address
    repository: Repository

    def __str__(self) -> str:
        return str(replace(self.address, revision=self.repository.commit))

    def files(self, split: SplitName | None) -> list[HubFile]:
        """The files of `split`, or with None those of all the splits that the address names."""
        address, known = self.address, self.repository.files
        is_folder = any(x.startswith(f"{address.path}/") for x in known)
        if not address.path:
            paths = self._of_config(split)
        elif is_folder:
            splits = splits_by_name(known, address.path)
            paths = self._of_split(splits, address.choosing(), address.choice, split)
        elif address.choice:
            raise MeshformerError(
                f"in {address}, only a folder can be followed by a split, and {address.path} is "
                "none. Leave out the colon and what follows it."
            )
        elif not (paths := matching(known, address.path)):
            raise MeshformerError(f"there is no file {address}. {suggestion(address.path, known)}")
        return [known[x] for x in paths]

    @cached_property
    def _configs(self) -> list[Config]:
        if not (card := self.repository.files.get(_CARD)):
            return [Config()]
        text = card.local_copy().read_text(encoding="utf-8-sig", errors="replace")
        return configs_in(text, str(card))

    def _of_config(self, split: SplitName | None) -> list[str]:
        choice, whole = self.address.choice, self.address.choosing()
        configs, known = {x.config_name: x for x in self._configs}, self.repository.files
        if choice and choice[0] in configs:
            splits = configs[choice[0]].splits(known)
            return self._of_split(splits, whole.choosing(choice[0]), choice[1:], split)
        default = default_config(self._configs)
        splits = default.splits(known) if default else {}
        is_split = len(choice) == 1 and (choice[0] in splits or len(configs) == 1)
        if default and (is_split or not choice):
            return self._of_split(splits, whole, choice, split)
        example = whole.choosing(next(iter(configs)))
        if choice:
            raise MeshformerError(
                f"{whole} has no config {choice[0]!r}. {suggestion(choice[0], configs)} A config "
                f"comes before any split, as in {example}:train."
            )
        raise MeshformerError(
            f"{whole} has {len(configs):,} configs, and none is its default. Name one after a "
            f"colon, as in {example}. {suggestion('', configs)}"
        )

    def _of_split(
        self, splits: Splits, place: Address, named: tuple[str, ...], use: SplitName | None
    ) -> list[str]:
        """The files of the split that is `named`, or else of the usual split for this `use`."""
        if not any(splits.values()):
            raise MeshformerError(self._without_data(place))
        if named and (name := ":".join(named)) not in splits:
            raise MeshformerError(f"{place} has no split {name!r}. {suggestion(name, splits)}")
        if not (named or use):
            return sorted({x for paths in splits.values() for x in paths})
        usual = TRAIN_NAMES if use == "train" else _EVALUATION
        fitting = [x for x in named or usual if x in splits]
        # A data set's only split is used whatever its name, but test data is never trained on
        # unless the user names it.
        is_for_evaluation = any(split_of(x) in ("validation", "test") for x in splits)
        if len(splits) == 1 and not (use == "train" and is_for_evaluation):
            fitting += splits
        if not fitting:
            raise MeshformerError(
                f"{place} has no {use} split. Name a split after a colon, as in "
                f"{place}:{next(iter(splits))}. {suggestion('', splits)}"
            )
        if not splits[fitting[0]]:
            raise MeshformerError(
                f"the card of {place} names no existing file for the split {fitting[0]!r}. Name "
                f"the files themselves, as in {place.choosing()}/PATH."
            )
        return splits[fitting[0]]

    def _without_data(self, place: Address) -> str:
        known = [x for x in self.repository.files if not x.startswith(".")]
        if any(x.endswith(".py") and "/" not in x for x in known):
            converted = Address(place.name, "refs/convert/parquet")
            return (
                f"{place} has a loading script, which is never run, and no data files. If the hub "
                f"has converted it, read {unquote(str(converted))}/CONFIG."
            )
        return (
            f"{place} has no data files in text, CSV, TSV, JSON, Parquet or Arrow. The repository "
            f"holds {', '.join(known[:5]) or 'nothing'}{' and more' if len(known) > 5 else ''}. "
            f"A file with another suffix is read if you name it, as in {place.choosing()}/PATH."
        )


class HubDataSets:
    """Opens addresses, and pins each revision to one commit however often it is named.

    `commits` has the commits that a run has read before, by `Address.version`.
    """

    def __init__(self, downloads: Path, commits: Mapping[str, str] | None = None) -> None:
        self._downloads, self._commits = downloads, commits or {}
        self._repositories: dict[str, Repository] = {}

    def open(self, address: Address) -> HubData:
        if (version := address.version) not in self._repositories:
            revision = self._commits.get(version) or address.revision or "main"
            self._repositories[version] = Repository(address.name, revision, self._downloads)
        return HubData(address, self._repositories[version])
