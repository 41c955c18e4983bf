"""Compiled programs on disk, with which a run needs no TensorFlow. They are never migrated.

Each `meshformer compile` writes one folder in the run's `programs`: an index, and each program's
StableHLO. A run uses all the folders that were made for its hparams and its platform.
"""

import contextlib
import functools
import gzip
import hashlib
import inspect
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshformer.checkpoint import Slice, open_store, write_part
from meshformer.config.groups import MeshConfig, TaskConfig, TransformerConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import AUTO_LAYOUT, Region, whole_region
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.config.registry import LAYERS, MODELS, TASKS
from meshformer.data.store.cache import digest, locked, make_once
from meshformer.errors import MeshformerError
from meshformer.io.files import AnyPath, read_json, remove_folder, staged, write_json
from meshformer.model.documents import (
    is_recipe,
    problem_document,
    program_document,
    program_from,
    program_key,
    variables_document,
    variables_from,
)
from meshformer.program.batch_format import Batch, BatchFormat
from meshformer.program.initializers import Initializer
from meshformer.program.program import (
    RECURRENT_ENTRY,
    CacheShape,
    LossForm,
    ModelSpec,
    Program,
    Signature,
    Step,
    VariableSpec,
)
from meshformer.program.shapes import BatchShapes
from meshformer.program.token_format import TokenFormat

FORMAT_VERSION = 1
FOLDER = "programs"
_FOLDER_NAME = re.compile(r"[0-9a-f]{12}(\.[0-9a-f]+\.partial)?")
_INDEX = "index.json"
# The code that decides what a program computes and how it is called.
_COMPILING_PACKAGES = ("compiler", "config", "layers", "model", "models", "ops", "program", "tasks")


@dataclass(frozen=True)
class Precompiled:
    """The folder of a run with stored programs, and the `command` that compiles them.

    The command lacks its `--platform` flag, which error messages add.
    """

    run: AnyPath
    command: str
    usr_dir: str | None = None


@functools.cache
def source_digest(usr_dir: str | None) -> str:
    """Hashes our code and that in `usr_dir`, so that a change invalidates the stored programs."""
    package, checksum = Path(__file__).parent.parent, hashlib.sha256()
    folders = [package / name for name in _COMPILING_PACKAGES]
    checksum.update((package / "compat.py").read_bytes())
    for folder in folders + ([Path(usr_dir)] if usr_dir else []):
        for path in sorted(folder.rglob("*.py")):
            checksum.update(path.read_bytes())
    return checksum.hexdigest()


def user_entries(hparams: HParams, model: str) -> dict[str, Any]:
    """Returns, by name, whichever of the model, the task and the layers a user has registered."""
    config, task = hparams[TransformerConfig], hparams[TaskConfig].task
    entries = [(model, MODELS.imported(model)), (task, TASKS.imported(task))]
    entries += [(n, LAYERS.imported(n)) for n in (*config.encoder_layers, *config.decoder_layers)]
    return {name: x for name, x in entries if x and not x.__module__.startswith("meshformer.")}


def user_code(hparams: HParams, model: str) -> dict[str, str]:
    """Returns a hash of the source code of each of the `user_entries`."""
    digests = {}
    for name, entry in sorted(user_entries(hparams, model).items()):
        # Code that was typed into an interactive interpreter has no source to hash.
        with contextlib.suppress(OSError, TypeError):
            digests[name] = digest(inspect.getsource(entry))
    return digests


def stored_indexes(run: AnyPath) -> Iterator[tuple[AnyPath, dict[str, Any]]]:
    """Yields each folder of programs with its index, newest first. Unreadable ones are skipped."""
    paths: Iterable[AnyPath] = (run / FOLDER).glob(f"*/{_INDEX}")
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        try:
            index = read_json(path)
        except MeshformerError:
            continue
        if index.get("format_version") == FORMAT_VERSION and not path.parent.suffix:
            yield path.parent, index


def _format_document(model: BatchFormat, example: Batch) -> dict[str, Any]:
    """Describes a model's batches as JSON, so that a run can prepare them without the model."""
    base = TokenFormat if isinstance(model, TokenFormat) else BatchFormat
    for hook in ("prepare_batch", "finish_predictions"):
        if getattr(type(model), hook) is not getattr(base, hook):
            raise MeshformerError(
                f"{type(model).__name__} has its own {hook}, which a run without TensorFlow could "
                "not call. Move that work into mtf_model_fn, or run it without --precompiled."
            )
    return {
        "is_tokens": base is TokenFormat,
        "has_task_head": model.has_task_head,
        "sides": model.sides,
        "sequence_features": model.sequence_features,
        "example": {name: [x.shape, x.dtype.name] for name, x in example.items()},
    }


def store_programs(
    where: Precompiled,
    made_for: Mapping[str, Any],
    model: tuple[BatchFormat, Batch, ModelSpec],
    programs: Iterable[tuple[Step, Program]],
    seed: int,
) -> AnyPath:
    """Writes the programs to a new folder of the run, and returns that folder.

    `made_for` holds the `platform`, the `model`'s name and the `hparams` that its graphs read.
    Folders that were compiled from other source code are removed.
    """
    (batch_format, example, spec), programs = model, list(programs)
    variables = dict(spec.variables)
    for _, program in programs:
        variables = program.variables | variables
    # Other libraries' initializers need TensorFlow, so their values are drawn now and stored.
    drawn = [x for x in variables.values() if not is_recipe(x.initializer)]
    index = {
        **made_for,
        "source": source_digest(where.usr_dir),
        "problem": problem_document(batch_format.hparams),
        "seed": seed if drawn else None,
        "batches": _format_document(batch_format, example),
        "loss_form": spec.loss_form and spec.loss_form.value,
        "dimensions": sorted(spec.dimensions),
        "model_variables": list(spec.variables),
        "variables": variables_document(variables),
        "programs": {
            program_key(step, program.signature): {
                "variables": list(program.variables),
                **program_document(program),
            }
            for step, program in programs
        },
    }

    def write(folder: Path) -> None:
        for step, program in programs:
            path = folder / f"{program_key(step, program.signature)}.mlir.gz"
            path.write_bytes(gzip.compress(program.code.encode()))
        if drawn:
            store = open_store(folder)
            write_part(store.partial_folder(0), 0, (_initial_value(x, seed) for x in drawn))
            store.commit(0, {"roles": {}}, workers=1)
        write_json(folder / _INDEX, index, FORMAT_VERSION)

    folder = where.run / FOLDER / digest(index)[:12]
    with locked(folder.parent) if isinstance(folder, Path) else contextlib.nullcontext():
        current = {path for path, x in stored_indexes(where.run) if x["source"] == index["source"]}
        earlier: list[AnyPath] = [*folder.parent.iterdir()]
        for path in earlier:
            is_ours = path.is_dir() and _FOLDER_NAME.fullmatch(path.name)
            if is_ours and (path == folder or path not in current):
                remove_folder(path)
        if isinstance(folder, Path):
            make_once(folder, write)
        else:
            with staged(folder, last=[_INDEX]) as scratch:
                write(scratch)
    return folder


def _initial_value(spec: VariableSpec, seed: int) -> Slice:
    whole = whole_region(spec.shape)
    return Slice(spec.name, spec.shape, whole, spec.initializer.slice(whole, seed))


@dataclass(frozen=True)
class _Drawn(Initializer):
    """An initializer that reads the values that were drawn and stored at compile time."""

    folder: AnyPath
    name: str

    def slice(self, region: Region, seed: int) -> np.ndarray:
        return open_store(self.folder).open(0).read(self.name, region)


class StoredPrograms:
    """Serves stored programs in place of the compiler.

    It resolves `layout=auto` in `hparams` to the layout that the programs were compiled for.
    """

    def __init__(
        self, where: Precompiled, hparams: HParams, model: str, platform: str, seed: int
    ) -> None:
        self._hparams, self._command = hparams, f"{where.command} --platform={platform}"
        self._root, wanted = where.run / FOLDER, {"model": model, "platform": platform}
        found = [
            (_differences(index, hparams, wanted, seed, where.usr_dir), folder, index)
            for folder, index in stored_indexes(where.run)
        ]
        if not found:
            raise self._refusal(f"there are no programs in {self._root}.")
        if nearest := min((differences for differences, _, _ in found), key=len):
            raise self._refusal(
                f"the programs in {self._root} were made for {'; '.join(nearest[:5])}."
            )
        self._folder, self._index = next((f, index) for other, f, index in found if not other)
        if (config := hparams[MeshConfig]).layout == AUTO_LAYOUT:
            config.assign(Origin.DERIVED, layout=self._index["hparams"]["layout"])
        self._matching = [
            (folder, index)
            for other, folder, index in found
            if not other and index["hparams"]["layout"] == config.layout
        ]
        self.shapes = BatchShapes(hparams, fixed=True)

    def _refusal(self, reason: str) -> MeshformerError:
        return MeshformerError(f"{reason}\nWhere TensorFlow is installed, run: {self._command}")

    def batch_format(self, mode: ModeKeys) -> BatchFormat:
        stored = self._index["batches"]
        example = {name: np.ones(*kind) for name, kind in stored["example"].items()}
        members = {
            "has_task_head": stored["has_task_head"],
            "sides": stored["sides"],
            "sequence_features": tuple(stored["sequence_features"]),
            "example_batch": lambda _: example,
        }
        base = TokenFormat if stored["is_tokens"] else BatchFormat
        return type("StoredFormat", (base,), members)(self._hparams, mode)

    def _variables(self, names: list[str], index: dict[str, Any]) -> dict[str, VariableSpec]:
        stored = {name: index["variables"][name] for name in names}
        return variables_from(stored, self.shapes.mesh, functools.partial(_Drawn, self._folder))

    def model_spec(self, example: Batch, mode: ModeKeys, trusted: bool) -> ModelSpec:
        index = self._index
        variables = self._variables(index["model_variables"], index)
        return ModelSpec(variables, frozenset(index["dimensions"]), LossForm(index["loss_form"]))

    def require_memory(self, step: Step, signature: Signature) -> None:
        """Does nothing, since there is no graph. The back end checks the compiled program."""

    def reads_in_parts(self, cache: CacheShape) -> bool:
        return any(key.startswith("extend-") for _, x in self._matching for key in x["programs"])

    def is_recurrent(self, cache: CacheShape) -> bool:
        start = f"{cache.prefix}/{RECURRENT_ENTRY}"
        return any(name.startswith(start) for _, x in self._matching for name in x["variables"])

    def program(self, step: Step, signature: Signature) -> Program:
        key = program_key(step, signature)
        for folder, index in self._matching:
            if stored := index["programs"].get(key):
                try:
                    code = gzip.decompress((folder / f"{key}.mlir.gz").read_bytes()).decode()
                except (OSError, EOFError, zlib.error) as error:
                    raise self._refusal(
                        f"cannot read the program {folder / key}: {error}."
                    ) from error
                variables = self._variables(stored["variables"], index)
                return program_from(stored, code, signature, variables)
        given = ", ".join(f"{name} {list(shape)}" for name, shape, _ in signature if shape[1:])
        raise self._refusal(f"{self._root} has no program for the step {step.kind} on {given}.")


def _differences(
    index: dict[str, Any], hparams: HParams, wanted: dict[str, str], seed: int, usr_dir: str | None
) -> list[str]:
    """Lists, in words, how the settings of the stored programs differ from those of this run."""
    if index["source"] != source_digest(usr_dir):
        return ["another version of meshformer" + (" or of --t2t_usr_dir" if usr_dir else "")]
    given: dict[str, Any] = wanted | hparams.values()
    made = {name: index[name] for name in wanted} | index["hparams"]
    if hparams[MeshConfig].layout == AUTO_LAYOUT and index["chose_layout"]:
        del made["layout"]
    if index["seed"] is not None:
        made["random_seed"], given["random_seed"] = index["seed"], seed
    differences = [f"{n}={x}, not {given.get(n)}" for n, x in made.items() if x != given.get(n)]
    now, then = user_code(hparams, wanted["model"]), index["user_code"]
    differences += [f"another version of {n}" for n in now if now[n] != then.get(n, now[n])]
    if index["problem"] != problem_document(hparams):
        differences.append("another vocabulary")
    return differences
