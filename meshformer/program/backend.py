"""The interface of a back end, which holds the variables on devices and runs programs."""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshformer.checkpoint.writer import Slice
from meshformer.config.mesh import Partition
from meshformer.program.cluster import Cluster
from meshformer.program.memory import require_memory
from meshformer.program.nf4 import Read
from meshformer.program.program import Program, VariableSpec, require_same_shapes
from meshformer.program.target import Target

# An executable takes a feed and returns outputs, which stay on the device until `float` or
# `np.asarray` reads them. An output can be fed to another step without being read.
Executable = Callable[[Mapping[str, Any]], dict[str, Any]]


class Variable(abc.ABC):
    """A variable, held as slices on this process's devices.

    It takes no memory until it is first used or assigned, so loading never draws initial values.
    """

    def __init__(self, spec: VariableSpec, devices: list[int], seed: int) -> None:
        self.spec, self.exists = spec, False
        # The number of times that the host has assigned to it.
        self.assignments = 0
        self._devices, self._seed = list(filter(spec.partition.is_held_by, devices)), seed
        # For a frozen weight, the checkpoint folder of the run that already holds its current
        # value.
        self.stored_in: str | None = None

    @abc.abstractmethod
    def _write(self, device: int, value: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _read(self, device: int) -> np.ndarray:
        """Returns a device's slice in its stored form. Later steps do not change the result."""

    def assign(self, read: Read) -> None:
        """Sets each local slice to `read(region)`, one slice at a time."""
        holders: dict[str, list[int]] = {}
        for device in self._devices:
            holders.setdefault(str(self.spec.partition.region(device)), []).append(device)
        for devices in holders.values():
            value = self.spec.encode(self.spec.partition.region(devices[0]), read)
            for device in devices:
                self._write(device, value)
        self._note_assignment()

    def _note_assignment(self) -> None:
        self.exists, self.stored_in = True, None
        self.assignments += 1

    def reset(self) -> None:
        self.assign(lambda region: self.spec.initializer.slice(region, self._seed))

    def create(self) -> None:
        if not self.exists:
            self.reset()

    def slices(self) -> Iterator[Slice]:
        """Returns the current values of the slices of the `first_holders`.

        A quantized slice is expanded only when the iterator reaches it, to save memory.
        """
        self.create()
        held = {device: self._read(device) for device in self.first_holders()}
        return itertools.starmap(self._slice, held.items())

    def _slice(self, device: int, held: np.ndarray) -> Slice:
        spec = self.spec
        return Slice(spec.name, spec.shape, spec.partition.region(device), spec.decode(held))

    def first_holders(self) -> list[int]:
        """Returns the local devices that hold the first copy of their slice in the mesh."""
        return list(filter(self.spec.partition.is_first_copy, self._devices))


class Backend(abc.ABC):
    """A mesh's devices, the variables that they hold, and the means to run programs on them."""

    target: Target
    cluster: Cluster
    # This process's devices, by their number in the mesh.
    devices: list[int]
    # The kind of those devices, such as "NVIDIA H100" or "logical CPU device".
    device_kind: str
    # Each device's memory in bytes, if it is known. CPU devices share the machine's memory.
    memory: float = math.inf

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.variables: dict[str, Variable] = {}

    @abc.abstractmethod
    def _variable(self, spec: VariableSpec) -> Variable: ...

    @abc.abstractmethod
    def _executable(self, program: Program, rows: Partition | None) -> Executable: ...

    @abc.abstractmethod
    def profile(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        """Returns a context manager that writes a TensorBoard trace of the steps inside it."""

    @abc.abstractmethod
    def squaring(self, matrix: np.ndarray) -> Callable[[], object]:
        """Returns a function that squares `matrix` on a local device and waits for the result."""

    def expect_decoding(self) -> None:  # noqa: B027
        """Starts in the background any work that `has_cpu_kernels` would have to wait for."""

    def has_cpu_kernels(self) -> bool:
        """Whether programs may call `ops.cpu_kernels`."""
        return False

    def declare(self, specs: Mapping[str, VariableSpec]) -> None:
        """Adds the variables that are new, without allocating them, and checks that they fit."""
        require_same_shapes(specs, {name: x.spec for name, x in self.variables.items()})
        weights = sum(spec.slice_bytes for spec in specs.values() if spec.role.defines_model)
        require_memory(weights, self.memory, "the weights", "Lower d_model or the other sizes")
        self.variables |= {
            name: self._variable(spec) for name, spec in specs.items() if name not in self.variables
        }

    def load(self, program: Program, rows: Partition | None = None) -> Executable:
        """Declares a program's variables, and returns its executable.

        `rows` says how the batch is split. With it, a worker's feed needs to hold only the rows of
        its own devices.
        """
        self.declare(program.variables)
        return self._executable(program, rows)

    def forget(self, names: Iterable[str]) -> None:
        """Removes these variables. Their memory is freed once no executable uses them."""
        for name in names:
            self.variables.pop(name, None)

    def has_finished(self, outputs: Mapping[str, Any]) -> bool:
        """Whether the step that gave these outputs has ended. This does not wait for it."""
        return True

    def capture(self, names: Iterable[str]) -> Callable[[], Iterable[Slice]]:
        """Takes a snapshot of these variables' local slices, which later steps do not change.

        It returns a function that copies the slices to the host. Call that once, on any thread.
        """
        slices = [self.variables[name].slices() for name in names]
        return lambda: itertools.chain.from_iterable(slices)

    def whole(self, name: str) -> np.ndarray:
        """Assembles a copy of a variable from its slices. All workers must call this together."""
        variable = self.variables[name]
        whole = np.zeros(variable.spec.shape, variable.spec.dtype)
        for part in variable.slices():
            whole[part.region] = part.value
        return whole
