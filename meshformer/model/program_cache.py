"""Caches the programs of a model that only predicts, in the user's cache folder.

The second time that such a model is opened, nothing is traced and TensorFlow is not loaded.
"""

import contextlib
import functools
import gzip
import importlib.metadata
import json
import os
import shutil
import zlib
from collections.abc import Callable
from typing import Any

from meshformer.config.hparams import HParams
from meshformer.config.modes import ModeKeys
from meshformer.data.store.cache import digest, user_cache
from meshformer.io.files import write_atomically
from meshformer.model.documents import (
    Document,
    problem_document,
    program_document,
    program_from,
    program_key,
    variables_document,
    variables_from,
)
from meshformer.model.stored import source_digest
from meshformer.program import Batch, CacheShape, ModelSpec, Program, ProgramSource, Signature, Step
from meshformer.program.shapes import BatchShapes
from meshformer.program.token_format import TokenFormat

# Each folder belongs to one model with one set of hparams. Beyond this many, the least recently
# used are deleted.
KEPT_FOLDERS = 64


class CachedPrograms:
    """A disk cache in front of a built-in transformer's compiler, which it opens only on a miss.

    The cache's key covers the hparams and our own code. `made_for` holds everything else that a
    program depends on.
    """

    def __init__(
        self,
        hparams: HParams,
        made_for: Any,
        open_compiler: Callable[[HParams], ProgramSource],
        has_cpu_kernels: Callable[[], bool],
    ) -> None:
        # The hparams are copied, since a later change to them would store programs under the wrong
        # key.
        self._hparams = hparams = hparams.copy()
        self._compiler = functools.cache(functools.partial(open_compiler, hparams))
        self.shapes = BatchShapes(hparams)
        tracers = importlib.metadata.distributions(name="tensorflow")
        code = source_digest(None), [tracer.version for tracer in tracers]
        key = digest(code, hparams.values(), problem_document(hparams), made_for)
        self._folder = user_cache() / "programs" / key[:24]
        if not self._folder.exists():
            # The compiler will be needed. Opening it now loads TensorFlow while the CPU kernels
            # compile.
            self._compiler()
        self._prefix = "kernels-" if has_cpu_kernels() else ""

    def _cached(self, name: str, make: Callable[[ProgramSource], Any]) -> Any:
        """Returns the cached JSON document `name`, or makes it if it is missing or damaged."""
        path = self._folder / f"{self._prefix}{name}.json.gz"
        with contextlib.suppress(OSError, EOFError, zlib.error):
            return json.loads(gzip.decompress(path.read_bytes()))
        text = json.dumps(make(self._compiler()))
        # A cache that cannot be written costs only time.
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, gzip.compress(text.encode(), compresslevel=1))
            folders = sorted(self._folder.parent.iterdir(), key=lambda x: -x.stat().st_mtime)
            for folder in folders[KEPT_FOLDERS:]:
                shutil.rmtree(folder)
        return json.loads(text)

    def batch_format(self, mode: ModeKeys) -> TokenFormat:
        return TokenFormat(self._hparams, mode)

    def model_spec(self, example: Batch, mode: ModeKeys, trusted: bool) -> ModelSpec:
        def make(compiler: ProgramSource) -> Document:
            spec = compiler.model_spec(example, mode, trusted)
            variables = variables_document(spec.variables)
            return {"variables": variables, "dimensions": sorted(spec.dimensions)}

        stored = self._cached("model", make)
        with contextlib.suppress(OSError):
            os.utime(self._folder)
        variables = variables_from(stored["variables"], self.shapes.mesh)
        return ModelSpec(variables, frozenset(stored["dimensions"]), None)

    def require_memory(self, step: Step, signature: Signature) -> None:
        """Does nothing, since programs are checked when they are compiled and when loaded."""

    def reads_in_parts(self, cache: CacheShape) -> bool:
        return self._cached("reads_in_parts", lambda compiler: compiler.reads_in_parts(cache))

    def is_recurrent(self, cache: CacheShape) -> bool:
        return self._cached("is_recurrent", lambda compiler: compiler.is_recurrent(cache))

    def program(self, step: Step, signature: Signature) -> Program:
        def make(compiler: ProgramSource) -> Document:
            program = compiler.program(step, signature)
            variables = variables_document(program.variables)
            return program_document(program) | {"code": program.code, "variables": variables}

        stored = self._cached(program_key(step, signature), make)
        variables = variables_from(stored["variables"], self.shapes.mesh)
        return program_from(stored, stored["code"], signature, variables)
