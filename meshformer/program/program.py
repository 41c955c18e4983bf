"""A compiled step, and the description of the model that it belongs to."""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from meshformer.checkpoint.roles import Role
from meshformer.config.mesh import Partition, Region
from meshformer.config.modes import ModeKeys
from meshformer.errors import MeshformerError
from meshformer.program.batch_format import Batch, BatchFormat
from meshformer.program.initializers import Initializer
from meshformer.program.nf4 import WORD, Matrices, Nf4, Read
from meshformer.program.shapes import BatchShapes

# The prefix of the name of each custom call in StableHLO that the back end replaces.
CUSTOM_CALL_PREFIX = "meshformer."
# The name, shape and type of each feature that a step is fed.
Signature = tuple[tuple[str, tuple[int, ...], str], ...]


def signature_of(feed: Mapping[str, np.ndarray]) -> Signature:
    return tuple((name, feed[name].shape, feed[name].dtype.str) for name in sorted(feed))


def rows_of(signature: Signature) -> int:
    return next(shape[0] for _, shape, _ in signature if shape)


class Stack(NamedTuple):
    """A variable's place in the array that stacks it with its counterparts in a loop's blocks.

    `name` is the array's name, and `size` is the number of blocks that one device holds.
    """

    name: str
    position: int
    size: int


@dataclass(frozen=True)
class VariableSpec:
    """Describes a variable: its shape, its split over the mesh, its type and its initializer.

    `owner` names the weight that an optimizer slot, a gradient sum or a reference weight belongs
    to.

    If `quantized` is set, devices hold the weight as 4-bit codes and scales. `shape` and `dtype`
    still describe its values, since the host reads and writes only those.
    """

    name: str
    role: Role
    partition: Partition
    dtype: np.dtype
    initializer: Initializer
    owner: str | None = None
    stack: Stack | None = None
    quantized: Matrices | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.partition.shape

    @property
    def nf4(self) -> Nf4 | None:
        """The packed form of a device's slice, or None if the variable is not quantized."""
        if not self.quantized:
            return None
        return Nf4(self.quantized, self.shape, self.partition.slice_shape)

    @property
    def held_shape(self) -> tuple[int, ...]:
        """The shape in which a device holds its slice."""
        return (sum(self.nf4.lengths),) if self.nf4 else self.partition.slice_shape

    @property
    def held_dtype(self) -> np.dtype:
        return WORD if self.quantized else self.dtype

    def encode(self, region: Region, read: Read) -> np.ndarray:
        """Reads a `region` with `read`, and converts it to the form that a device holds."""
        return self.nf4.pack(region, read) if self.nf4 else np.asarray(read(region), self.dtype)

    def decode(self, held: np.ndarray) -> np.ndarray:
        """Converts a device's slice to its values. Encoding those again loses nothing."""
        return self.nf4.unpack(held) if self.nf4 else held

    @property
    def slice_bytes(self) -> int:
        """The bytes that the variable takes on each device, averaged over a pipeline's stages."""
        return math.prod(self.held_shape) * self.held_dtype.itemsize // self.partition.stages

    @property
    def array(self) -> str:
        """The name of the array that holds the variable: its stack's name, or else its own."""
        return self.stack.name if self.stack else self.name

    @property
    def leading(self) -> tuple[int, ...]:
        """The axes before the variable's own in its array: (blocks,) in a stack, or else ()."""
        return (self.stack.size,) if self.stack else ()

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """The shape of a device's part of the array that holds the variable."""
        return (*self.leading, *self.held_shape)


def by_array(variables: Iterable[VariableSpec]) -> dict[str, VariableSpec]:
    """Maps each array's name to its first variable.

    That one can stand for the others, since the variables of a stack differ only in name and
    values.
    """
    arrays: dict[str, VariableSpec] = {}
    for spec in variables:
        arrays.setdefault(spec.array, spec)
    return arrays


def require_same_shapes(new: Mapping[str, VariableSpec], known: Mapping[str, VariableSpec]) -> None:
    for name, spec in new.items():
        if name in known and known[name].shape != spec.shape:
            raise MeshformerError(
                f"this batch would give {name} the shape {spec.shape}, but earlier ones gave it "
                f"{known[name].shape}."
            )
        if name in known and known[name].quantized != spec.quantized:
            raise MeshformerError(
                f"this step would quantize {name} along other dimensions than earlier ones did. "
                "Call mark_matrix with the same rows and columns in every mode."
            )


class Transfer(NamedTuple):
    """One collective operation, with the mesh axes that it spans and each device's input bytes."""

    kind: str
    axes: tuple[str, ...]
    bytes: int


@dataclass(frozen=True)
class Program:
    """The code that each device runs in a step: a TensorFlow function, or StableHLO as text.

    `code` takes the device's number, the features of `signature`, and the arrays that hold
    `variables`. It returns `outputs`, each of which is whole on every device. A TensorFlow function
    changes variables in place, while StableHLO also returns the new values of the arrays in
    `updated`.
    """

    code: Any
    signature: Signature
    variables: dict[str, VariableSpec]
    outputs: list[str]
    updated: list[str]
    # The FLOPs of the step's matrix products, summed over the whole mesh.
    flops: int
    traffic: list[Transfer]
    # The part of `flops` that is attention over packed rows, of which a kernel may skip some.
    packed_flops: int = 0
    # Whether this is a program of exact mode, whose local sums the back end must still make exact.
    exact: bool = False

    @property
    def read(self) -> list[str]:
        """The names of the arrays that the program reads and does not update."""
        return [name for name in by_array(self.variables.values()) if name not in self.updated]


class CacheShape(NamedTuple):
    """Identifies a KV cache by its rows, the length of the encoder's inputs, and its own length."""

    rows: int
    input_length: int
    length: int

    @property
    def prefix(self) -> str:
        return f"cache/{self.rows}x{self.input_length}x{self.length}"


# In the name of a recurrent state's entry, this follows the cache's prefix.
RECURRENT_ENTRY = "recurrent/"


class Step(NamedTuple):
    """A kind of step. `kind` is the name of the method of `StepBuilder` that builds it.

    `prefill`, `extend`, `generate`, `decode`, `copy` and `reorder` work on a `cache`.
    """

    kind: str
    cache: CacheShape | None = None

    @property
    def trains(self) -> bool:
        return self.kind in ("train", "accumulate", "gradients")


class LossForm(enum.Enum):
    """The form of a model's loss, which decides how a short batch can be padded."""

    # A loss for each row, which the trainer masks. The padding repeats a real row, since zeros
    # might give NaN.
    FOR_EACH_ROW = "for_each_row"
    # A scalar with a `loss_weight`, for which rows of zeros count as nothing.
    MASKED = "masked"
    # A scalar without a `loss_weight`. Padding might change it, so a short batch stays short.
    OPAQUE = "opaque"


@dataclass(frozen=True)
class ModelSpec:
    """A model's variables, dimension names and form of loss, as found in its first graph.

    `loss_form` is None if that graph had no loss.
    """

    variables: dict[str, VariableSpec]
    dimensions: frozenset[str]
    loss_form: LossForm | None


class ProgramSource(Protocol):
    """Provides a model's programs. It is the compiler, the program cache or the stored programs."""

    shapes: BatchShapes

    def batch_format(self, mode: ModeKeys) -> BatchFormat: ...

    def model_spec(self, example: Batch, mode: ModeKeys, trusted: bool) -> ModelSpec:
        """Builds the model for batches like `example`, and describes it.

        For a prediction, `example` may lack the features that only the loss needs. Unless the
        example is `trusted`, the graph is also lowered, since some errors show only then.
        """

    def require_memory(self, step: Step, signature: Signature) -> None:
        """Refuses, without compiling it, a step that is far too large for the devices."""

    def reads_in_parts(self, cache: CacheShape) -> bool:
        """Whether the model has the step `extend`. If not, `prefill` reads each prompt whole."""

    def is_recurrent(self, cache: CacheShape) -> bool:
        """Whether the cache holds a recurrent state, which cannot return to an earlier position."""

    def program(self, step: Step, signature: Signature) -> Program: ...
