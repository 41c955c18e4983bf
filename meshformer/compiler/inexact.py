"""Finds the operations of a program that exact mode cannot make exact, and refuses them."""

import re
from collections.abc import Iterator

from meshformer.errors import InexactError
from meshformer.program.exact import ON_GRID
from meshformer.program.program import CUSTOM_CALL_PREFIX

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?\S+ = \(?(\w+)\[.*? ([a-z][\w-]*)\((.*)")
_FLOATS = {"f16", "bf16", "f32", "f64", "c64", "c128"}
# The results of these XLA operations always depend on how a tensor is split.
_ALWAYS_INEXACT = {
    "convolution": "is a convolution",
    "rng": "draws other random numbers on each device",
    "fft": "is a Fourier transform",
    "cholesky": "factorises a matrix",
    "triangular-solve": "solves a linear system",
    "batch-norm-training": "is a batch norm",
    "batch-norm-grad": "is a batch norm",
    "select-and-scatter": "adds up the gradient of a pooling",
}
# These operations combine floats with a function. They are exact unless it adds or multiplies.
_COMBINING = {
    "reduce": "multiplies the entries of an axis, or sums them in float64",
    "reduce-window": "is a running or a windowed sum",
    "scatter": "adds values by index",
}


def _why_inexact(dtype: str, kind: str, combines: str | None, attributes: str) -> str | None:
    """Says why an instruction's result depends on the order of its terms, or returns None."""
    if dtype in ("f16", "bf16", "f32") and (kind, combines) in [("reduce", "add"), ("dot", None)]:
        # The back end replaces these with exact versions.
        return None
    if kind == "dot":
        return "is a product in float64, or of complex numbers"
    if kind == "custom-call" and _sums_over_devices(attributes):
        return "adds up floats from several devices"
    return _ALWAYS_INEXACT.get(kind) or (_COMBINING.get(kind) if combines else None)


def _inexact(hlo: str) -> Iterator[tuple[str, str]]:
    """Yields the name of each inexact op in a program's HLO, and the reason why it is inexact."""
    # `arithmetic` has "add" or "multiply" for each function so far that does so with floats.
    function, arithmetic = "", dict[str, str]()
    for line in hlo.splitlines():
        if line.endswith("{"):
            function = line.split()[0]
        if not (found := _INSTRUCTION.match(line)) or found[1] not in _FLOATS:
            continue
        dtype, kind, rest = found.groups()
        if kind in ("add", "multiply"):
            arithmetic[function] = kind
        named, applied = (re.search(x, rest) for x in (r'op_name="(.*?)"', r"to_apply=([^,\s]+)"))
        name = named[1] if named else kind
        combines = arithmetic.get(applied[1]) if applied else None
        if f"/{ON_GRID}" not in f"/{name}" and (
            action := _why_inexact(dtype, kind, combines, rest)
        ):
            yield name, action


def _sums_over_devices(attributes: str) -> bool:
    if f'"{CUSTOM_CALL_PREFIX}all_reduce"' in attributes:
        return b'"SUM"'.hex() in attributes
    return f'"{CUSTOM_CALL_PREFIX}reduce_scatter"' in attributes


def refuse_inexact(hlo: str) -> None:
    """Raises an error for the first op in a program's HLO whose result depends on the mesh."""
    for name, action in _inexact(hlo):
        raise InexactError(
            name.removesuffix("/XlaCustomCallV2"),
            action,
            "Use mtf.reduce_sum, mtf.einsum or mf.ops.contract for a sum and context.dropout for "
            "noise, or set exact=false.",
        )
