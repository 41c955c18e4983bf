"""Variables as JAX arrays. The blocks of a loop share one array, with a first axis for them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from meshformer.backends.xla.drawing import drawn
from meshformer.backends.xla.runtime import jax
from meshformer.checkpoint.writer import Slice
from meshformer.program import Variable, VariableSpec, initializers

_ALIGNMENT = 64


def abstract_array(
    spec: VariableSpec, mesh: jax.sharding.Mesh, leading: tuple[int, ...]
) -> jax.ShapeDtypeStruct:
    """The shape, type and sharding of the array that holds a variable.

    `leading` has the size of one device's axis of blocks, or is empty without that axis. In a
    pipeline, that axis is sharded over the stages.
    """
    partition = spec.partition
    shape, splits = spec.shape, list[str | tuple[str, ...] | None](partition.axes)
    if spec.quantized:
        # Each device holds one vector, and the array is those vectors one after the other.
        cuts = tuple(filter(None, partition.axes))
        shape, splits = (spec.held_shape[0] * math.prod(mesh.shape[x] for x in cuts),), [cuts]
    axes = jax.sharding.PartitionSpec(*[partition.stage_axis] * len(leading), *splits)
    shape = (*(size * partition.stages for size in leading), *shape)
    sharding = jax.sharding.NamedSharding(mesh, axes)
    return jax.ShapeDtypeStruct(shape, spec.held_dtype, sharding=sharding)


def _to_device(value: np.ndarray, device: jax.Device) -> jax.Array:
    # JAX would otherwise cut 64-bit values down to 32 bits.
    with jax.enable_x64(True):
        return jax.device_put(value, device)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocates zeros that are aligned, so that a CPU device can use them without a copy.

    NumPy's memory has huge pages, which are faster to read.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class Array:
    """A sharded array on the mesh. A step that updates it gets it as a donated buffer."""

    def __init__(
        self, spec: VariableSpec, mesh: jax.sharding.Mesh, devices: dict[int, jax.Device]
    ) -> None:
        self._type, self._devices = abstract_array(spec, mesh, spec.leading), devices
        self._shape = spec.shard_shape
        self._size = spec.stack.size if spec.stack else 1
        # The value is held either as one global array, for steps, or as each local device's shard.
        self._whole: jax.Array | None = None
        self._shards: dict[int, jax.Array] = {}
        # Written slices, by device and block. They stay on the host until their shard is complete
        # or is read.
        self._waiting: dict[int, dict[int, np.ndarray]] = {}

    @property
    def value(self) -> jax.Array:
        if self._whole is None:
            shards = [self.shard(device) for device in self._devices]
            join = jax.make_array_from_single_device_arrays
            self._whole, self._shards = join(self._type.shape, self._type.sharding, shards), {}
        return self._whole

    @value.setter
    def value(self, value: jax.Array) -> None:
        self._whole = value

    def _take_apart(self) -> None:
        if self._whole is not None:
            shards = {shard.device: shard.data for shard in self._whole.addressable_shards}
            self._shards = {number: shards[device] for number, device in self._devices.items()}
            self._whole = None

    def shard(self, device: int) -> jax.Array:
        self._take_apart()
        if waiting := self._waiting.pop(device, None):
            old = self._shards.pop(device, None)
            is_new = old is None or len(waiting) == self._size
            # This is always a copy, since a CPU device may use the memory that it is given.
            shard = _aligned_zeros(self._shape, self._type.dtype)
            if not is_new:
                shard[...] = old
            del old
            for block, value in waiting.items():
                shard.reshape(self._size, -1)[block] = value.reshape(-1)
            self._shards[device] = _to_device(shard, self._devices[device])
        return self._shards[device]

    def write(self, device: int, block: int, value: np.ndarray) -> None:
        self._take_apart()
        self._waiting.setdefault(device, {})[block] = value
        if len(self._waiting[device]) == self._size:
            self.shard(device)

    def draw(self, block: int, lookups: dict[int, initializers.Lookup]) -> None:
        """Makes each device in `lookups` draw its own slice of a block's initial values."""
        self._take_apart()
        for device in lookups:
            self._waiting.get(device, {}).pop(block, None)
        shards = {self._devices[device]: self._shards.pop(device, None) for device in lookups}
        new = drawn(shards, self._shape, block, list(lookups.values()))
        self._shards |= zip(lookups, new, strict=True)

    def read(self, device: int, block: int) -> np.ndarray:
        flat = np.asarray(self.shard(device)).reshape(self._size, -1)[block]
        # On a CPU, `flat` is a view of memory that the next step overwrites.
        return flat.copy() if self._devices[device].platform == "cpu" else flat


class XlaVariable(Variable):
    def __init__(self, spec: VariableSpec, array: Array, devices: list[int], seed: int) -> None:
        super().__init__(spec, devices, seed)
        self.array, self._block = array, spec.stack.position if spec.stack else 0

    def _write(self, device: int, value: np.ndarray) -> None:
        self.array.write(device, self._block, value)

    def _read(self, device: int) -> np.ndarray:
        return self.array.read(device, self._block).reshape(self.spec.held_shape)

    def _lookups(self) -> dict[int, initializers.Lookup]:
        """What each local device needs to draw its slice. It is empty if the host must draw."""
        spec = self.spec
        if spec.quantized or math.prod(spec.shard_shape) < initializers.MANY_VALUES:
            return {}
        return {
            device: lookup._replace(table=np.asarray(lookup.table, spec.dtype))
            for device in self._devices
            if (lookup := spec.initializer.lookup(spec.partition.region(device), self._seed))
        }

    def reset(self) -> None:
        if lookups := self._lookups():
            self.array.draw(self._block, lookups)
            self._note_assignment()
        else:
            super().reset()

    def slice_of(self, device: int, shard: np.ndarray) -> Slice:
        """This variable's part of a device's shard of the array."""
        return self._slice(device, shard[self._block, ...] if self.spec.stack else shard)

    def as_own_array(self, mesh: jax.sharding.Mesh, devices: dict[int, jax.Device]) -> jax.Array:
        """This variable as a separate array, with a first axis for the pipeline's stages.

        Stages that do not hold the variable have zeros.
        """
        self.create()
        spec, partition = self.spec, self.spec.partition
        kind = abstract_array(dataclasses.replace(spec, quantized=None), mesh, (1,))

        def values(device: int) -> np.ndarray:
            if partition.is_held_by(device):
                return spec.decode(self._read(device))
            return np.zeros(partition.slice_shape, spec.dtype)

        shards = [_to_device(values(number)[None], device) for number, device in devices.items()]
        return jax.make_array_from_single_device_arrays(kind.shape, kind.sharding, shards)


def capture(
    variables: Sequence[XlaVariable], spare_bytes: Mapping[int, float]
) -> Callable[[], Iterable[Slice]]:
    """Snapshots the variables, whose memory the next step will reuse.

    Each device copies as many shards as fit into its `spare_bytes`. That is far faster than a
    transfer to the host, which can then overlap with later steps. The other shards are transferred
    now. The function that is returned finishes the transfers, and gives the slices.
    """
    wanted = [(variable, device) for variable in variables for device in variable.first_holders()]
    spare, shards, urgent = dict(spare_bytes), {}, []
    for array, device in dict.fromkeys((variable.array, device) for variable, device in wanted):
        shard = array.shard(device)
        if shard.nbytes <= spare[device]:
            spare[device] -= shard.nbytes
            with jax.enable_x64(True):
                shard = jax.device_put(shard, may_alias=False)
        else:
            shard.copy_to_host_async()
            urgent.append((array, device))
        shards[array, device] = shard
    # On a CPU, the host's array would be a view of the memory that is donated.
    to_host = np.array if jax.default_backend() == "cpu" else np.asarray
    fetched = {key: to_host(shards.pop(key)) for key in urgent}

    def fetch() -> Iterable[Slice]:
        # Shards are fetched one at a time, so that each frees its device memory as it arrives.
        for key in list(shards):
            fetched[key] = np.asarray(shards.pop(key))
        # A list would hold the dequantized values of all quantized weights at once.
        return (x.slice_of(device, fetched[x.array, device]) for x, device in wanted)

    return fetch
