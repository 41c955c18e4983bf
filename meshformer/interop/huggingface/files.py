"""A model's files: fetching them from the hub, and reading and writing its safetensors."""

import contextlib
import fnmatch
import functools
import glob
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  NumPy learns of bfloat16 from it.
import numpy as np
import safetensors

from meshformer.checkpoint.tensor_files import TensorFiles
from meshformer.config.mesh import Region, whole_region
from meshformer.data.readers.hub import (
    HUB_NAME,
    download_files,
    split_revision,
)
from meshformer.data.vocabularies import special_ids
from meshformer.errors import MeshformerError
from meshformer.interop.huggingface.families import family_in
from meshformer.interop.huggingface.quantised import FP8_CODE, Quantisation, Stored
from meshformer.io.files import AnyPath, read_json

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
SHARD_BYTES = 2 * 2**30
# The companion files that stay valid with any tokenizer. Most are those of sentence-transformers.
_OF_MODEL = [
    *(CONFIG_FILE, "modules.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "[0-9]_*/config.json", "[0-9]_*/model.safetensors"),
    *("LICENSE*", "NOTICE*", "preprocessor_config.json", "processor_config.json"),
    "video_preprocessor_config.json",
]
# The files that travel with a model's weights. Its card does not, since that describes the
# pretrained model.
_COMPANIONS = [
    *special_ids.FILES,
    *("tokenizer.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    "additional_chat_templates/*.jinja",
    *_OF_MODEL,
]
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def is_model_folder(folder: AnyPath) -> bool:
    return any((folder / name).is_file() for name in (CONFIG_FILE, ADAPTER_CONFIG))


def describes_model(name: str) -> bool:
    """Whether a file that a run keeps is still right with another tokenizer."""
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _OF_MODEL)


def is_hub_name(name: str) -> bool:
    """Whether a name has the form `owner/model`, and `owner` is not a local folder."""
    return bool(HUB_NAME.fullmatch(name)) and not Path(name.partition("/")[0]).is_dir()


def download(name: str, *patterns: str) -> Path:
    """Downloads a model's files that match the patterns, and returns their cache folder."""
    return download_files(name, patterns, f"{name} is not a folder here, and")


def fetch(name: str) -> Path:
    """Downloads a model unless its config is unsupported, and returns its cache folder."""
    folder = download(name, CONFIG_FILE, ADAPTER_CONFIG)
    if (folder / ADAPTER_CONFIG).is_file():
        return download(name, *_COMPANIONS, ADAPTER_FILE)
    family, config = family_in(read_json(folder / CONFIG_FILE))
    family.read(config)
    folder = download(name, *_COMPANIONS, WEIGHTS_FILE, INDEX_FILE)
    if (folder / WEIGHTS_FILE).is_file():
        return folder
    # Only the index knows the names of the shards.
    return download(name, *(glob.escape(path.name) for path in _weight_files(folder)))


def place_of(folder: AnyPath, name: str) -> tuple[str, str | None]:
    """A model's folder or, if it was fetched by `name`, its hub name and its commit."""
    if is_hub_name(name):
        # The hub's cache names each snapshot's folder after its commit.
        return split_revision(name)[0], folder.name
    return str(folder.absolute()), None


def companions(folder: AnyPath) -> dict[str, bytes]:
    paths: Iterator[Any] = (
        path for pattern in _COMPANIONS for path in sorted(folder.glob(pattern))
    )
    try:
        return {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths if x.is_file()}
    except OSError as error:
        raise MeshformerError(f"cannot read {error.filename}: {error.strerror}.") from error


def _weight_files(folder: AnyPath) -> list[AnyPath]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise MeshformerError(
            f"{folder} has no {WEIGHTS_FILE}. Other formats are not read, since they can run "
            "code: load the model in transformers and write it with save_pretrained."
        )
    places = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in places.values()
    ):
        raise MeshformerError(f"{folder / INDEX_FILE} must map each weight to a file beside it.")
    return [folder / name for name in sorted(set(places.values()))]


def _byte_range(path: AnyPath, start: int, stop: int) -> bytes:
    if not isinstance(path, Path):
        return path.read_bytes(start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


class Tensors:
    """The tensors of a file or a model's folder, of which any region is read on demand.

    Quantised tensors appear as plain ones, and their scales are hidden.
    """

    def __init__(self, place: AnyPath, quantisation: Quantisation | None = None) -> None:
        self.metadata: dict[str, str] = {}
        self._stored: dict[str, Stored] = {}
        self._paths: dict[str, AnyPath] = {}
        # Where each tensor begins, in the files from which we have read bytes ourselves.
        self._starts: dict[AnyPath, dict[str, int]] = {}
        self._files = TensorFiles()
        for path in _weight_files(place) if place.is_dir() else [place]:
            with self._opened(path) as file:
                self.metadata |= file.metadata() or {}
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    self._stored[name] = Stored(tuple(header.get_shape()), header.get_dtype())
                    self._paths[name] = path
        self.quantised = quantisation.tensors(self._stored) if quantisation else {}
        parts = {key for x in self.quantised.values() for key in (x.values, x.scales)}
        self.shapes = {name: x.shape for name, x in self._stored.items() if name not in parts}
        self.shapes |= {name: x.shape for name, x in self.quantised.items()}

    @contextlib.contextmanager
    def _opened(self, path: AnyPath) -> Iterator[Any]:
        try:
            with self._files.open(path) as file:
                yield file
        except (OSError, safetensors.SafetensorError) as error:
            raise MeshformerError(f"cannot read {path}: {error}. Download it again.") from error

    def holds_floats(self, name: str) -> bool:
        return name in self.quantised or self._stored[name].code in _FLOATS

    def dtype(self, name: str) -> str:
        if name in self.quantised:
            return self.quantised[name].dtype
        if (code := self._stored[name].code) not in _FLOATS:
            raise MeshformerError(
                f"{name} is stored as {code}. The only quantised models that are read have MXFP4 "
                f"or block-scaled FP8 as the quantization_config of their {CONFIG_FILE}."
            )
        return _FLOATS[code]

    def whole(self, name: str) -> np.ndarray:
        if self.shapes[name]:
            return self.read(name, ())
        self.dtype(name)
        with self._opened(self._paths[name]) as file:
            return file.get_tensor(name)

    def read(self, name: str, region: Region) -> np.ndarray:
        """Reads a region of a tensor. Any axes after those of `region` are read whole."""
        self.dtype(name)
        region = (*region, *whole_region(self.shapes[name])[len(region) :])
        if quantised := self.quantised.get(name):
            return quantised.read(self._read_stored, region)
        return self._read_stored(name, region)

    def _read_stored(self, name: str, region: Region) -> np.ndarray:
        """Reads a region as it is stored, with FP8 as bytes, which safetensors cannot read."""
        path, (shape, code) = self._paths[name], self._stored[name]
        if code != FP8_CODE:
            with self._opened(path) as file:
                return file.get_slice(name)[region]
        with self._opened(path):
            start, width, rows = self._start(name), math.prod(shape[1:]), region[0]
            data = _byte_range(path, start + rows.start * width, start + rows.stop * width)
        return np.frombuffer(data, np.uint8).reshape(-1, *shape[1:])[:, *region[1:]]

    def _start(self, name: str) -> int:
        if (path := self._paths[name]) not in self._starts:
            end = 8 + int.from_bytes(_byte_range(path, 0, 8), "little")
            header = json.loads(_byte_range(path, 8, end))
            header.pop("__metadata__", None)
            self._starts[path] = {key: end + x["data_offsets"][0] for key, x in header.items()}
        return self._starts[path][name]


class Pending(NamedTuple):
    """A tensor whose values are made only when it is written."""

    shape: tuple[int, ...]
    dtype: str
    make: Callable[[], np.ndarray]
    # A tensor that is only passed on may be infinite, as a tower's bounds for clipping are.
    is_passed_on: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def tensors_in(content: bytes) -> dict[str, Pending]:
    """The tensors of a safetensors file that is held in memory."""
    tensors = {}
    for name, stored in safetensors.deserialize(content):
        dtype = _FLOATS[stored["dtype"]]
        make = functools.partial(np.frombuffer, stored["data"], dtype)
        tensors[name] = Pending(tuple(stored["shape"]), dtype, make, is_passed_on=True)
    return tensors


def write_file(path: Path, tensors: Mapping[str, Pending], **metadata: str) -> None:
    """Writes a safetensors file one tensor at a time, which the library's writer cannot do."""
    # The widest type comes first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: -np.dtype(tensors[name].dtype).itemsize)
    codes, end = {dtype: code for code, dtype in _FLOATS.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    for name in names:
        shape, dtype, *_ = tensors[name]
        offsets = [end, end := end + tensors[name].bytes]
        header[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            _, dtype, make, is_passed_on = tensors[name]
            with np.errstate(over="ignore"):
                values = np.ascontiguousarray(make(), dtype)
            if not (is_passed_on or np.isfinite(values).all()):
                raise MeshformerError(f"{name} does not fit {dtype}. Set master_dtype=float32.")
            file.write(values.view(np.uint8).data)


def write_tensors(folder: Path, tensors: dict[str, Pending]) -> None:
    """Writes a model's tensors as one file, or as shards with an index."""
    from huggingface_hub import split_state_dict_into_shards_factory

    plan = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in plan.filename_to_tensors.items():
        write_file(folder / file, {name: tensors[name] for name in names})
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        write_document(folder / INDEX_FILE, index)


def write_document(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", "utf-8")
