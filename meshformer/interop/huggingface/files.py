"""A model's files: fetching them from the hub, and reading and writing its safetensors."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  NumPy learns of bfloat16 from it.
import numpy as np
import safetensors

from meshformer.config.errors import MeshformerError
from meshformer.config.files import read_json, write_safetensors
from meshformer.config.mesh import Region
from meshformer.data.readers.hub import naming_hub_failures
from meshformer.data.vocabularies import special_ids
from meshformer.interop.huggingface.families import family_named

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# An export holds this much of the model in memory beside the model itself.
SHARD_BYTES = 2 * 2**30
_FLOATS = ("F64", "F32", "F16", "BF16")


def is_hub_name(name: str) -> bool:
    """`owner/model`. Where `owner` is a folder here, it is a mistyped path instead."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.is_dir()


def fetch(name: str) -> Path:
    """The model's folder in the hub's cache. One that we cannot run is not downloaded."""
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Path:
        with naming_hub_failures(f"{name} is no folder here, and"):
            return Path(snapshot_download(name, allow_patterns=list(patterns)))

    config = read_json(download(CONFIG_FILE) / CONFIG_FILE)
    family_named(config.get("model_type")).read(config)
    weights = WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors"
    return download(*special_ids.FILES, "tokenizer.json", *weights)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise MeshformerError(f"cannot read {path}: {error}. Download it again.") from error


def _weight_files(folder: Path) -> list[Path]:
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


class Tensors:
    """A folder's tensors, of which any region is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(folder):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    self.shapes[name] = tuple(header.get_shape())
                    self._places[name] = path, header.get_dtype()

    def read(self, name: str, region: Region) -> np.ndarray:
        path, dtype = self._places[name]
        if dtype not in _FLOATS:
            raise MeshformerError(f"{name} is stored as {dtype}: quantised models are not read.")
        with _opened(path) as file:
            return file.get_slice(name)[region]


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """In one file, or in shards with an index."""
    shards: list[list[str]] = []
    waiting: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_safetensors(folder / str(len(shards)), waiting, format="pt")
        shards.append(list(waiting))
        waiting.clear()

    for name, value in tensors:
        if waiting and sum(x.nbytes for x in (value, *waiting.values())) > SHARD_BYTES:
            flush()
        waiting[name] = np.ascontiguousarray(value)
        total += value.nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / (file if len(shards) > 1 else WEIGHTS_FILE))
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_document(
            folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places}
        )


def write_document(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", "utf-8")
