"""Converts programs and variables to and from JSON, for the program cache and stored programs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshformer.config.hparams import HParams
from meshformer.config.mesh import MeshSpec, Partition
from meshformer.data.store.cache import digest
from meshformer.program import Program, Role, Signature, Stack, Step, Transfer, VariableSpec
from meshformer.program.initializers import Constant, Initializer, Normal
from meshformer.program.nf4 import Matrices

Document = dict[str, Any]

_INITIALIZERS: dict[str, Any] = {"Constant": Constant, "Normal": Normal}


def program_key(step: Step, signature: Signature) -> str:
    return f"{step.kind}-{digest(step.cache, signature)[:12]}"


def problem_document(hparams: HParams) -> Document | None:
    return dataclasses.asdict(hparams.problem_hparams) if hparams.problem_hparams else None


def is_recipe(initializer: Initializer) -> bool:
    """Whether an initializer can be stored as JSON. One from another library cannot."""
    return type(initializer) in _INITIALIZERS.values()


def variables_document(variables: Mapping[str, VariableSpec]) -> Document:
    def document(spec: VariableSpec) -> Document:
        start: Any = spec.initializer
        recipe = [type(start).__name__, vars(start)] if is_recipe(start) else None
        cut = {name: getattr(spec.partition, name) for name in ("dims", "axes", "stage")}
        kind = {"role": spec.role.value, "dtype": spec.dtype.name, "owner": spec.owner}
        return (
            cut | kind | {"stack": spec.stack, "initializer": recipe, "quantized": spec.quantized}
        )

    return {name: document(spec) for name, spec in variables.items()}


def variables_from(
    document: Document, mesh: MeshSpec, drawn: Callable[[str], Initializer] | None = None
) -> dict[str, VariableSpec]:
    """Reads the variables' specs. `drawn(name)` supplies any initializer that was not stored."""

    def spec(name: str, stored: Document) -> VariableSpec:
        recipe = stored["initializer"]
        start = drawn(name) if drawn and not recipe else _INITIALIZERS[recipe[0]](**recipe[1])
        dims = tuple((dim, size) for dim, size in stored["dims"])
        partition = Partition(mesh, dims, tuple(stored["axes"]), stored["stage"])
        role, dtype = Role(stored["role"]), np.dtype(stored["dtype"])
        stack = Stack(*stored["stack"]) if stored["stack"] else None
        quantized = Matrices(*map(tuple, stored["quantized"])) if stored["quantized"] else None
        return VariableSpec(name, role, partition, dtype, start, stored["owner"], stack, quantized)

    return {name: spec(name, stored) for name, stored in document.items()}


def program_document(program: Program) -> Document:
    """Returns a program's fields as JSON, apart from its code, signature and variables."""
    names = "outputs", "updated", "flops", "traffic", "packed_flops", "exact"
    return {name: getattr(program, name) for name in names}


def program_from(
    stored: Document, code: str, signature: Signature, variables: dict[str, VariableSpec]
) -> Program:
    results = stored["outputs"], stored["updated"], stored["flops"]
    traffic = [Transfer(kind, tuple(axes), size) for kind, axes, size in stored["traffic"]]
    rest = traffic, stored["packed_flops"], stored["exact"]
    return Program(code, signature, variables, *results, *rest)
