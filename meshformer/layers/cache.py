"""The cache in which layers keep tensors between decoding steps. It is split like the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.errors import MeshformerError
from meshformer.ops import state
from meshformer.ops.base import Dims
from meshformer.ops.graph import graph_state
from meshformer.ops.loop import Blocks
from meshformer.ops.variables import variable_info, zeros_variable
from meshformer.program import CacheShape, Role
from meshformer.program.program import RECURRENT_ENTRY

# In a decoding step, this dimension takes the place of `length`.
STEP_DIM = "step"


@dataclass
class CacheEntries:
    """The variables of one cache. The pass over a prompt records them for the other steps."""

    shape: CacheShape
    batch: list[mtf.Dimension]
    recorded: dict[str, tuple[Dims, tf.DType, Blocks | None]] = field(default_factory=dict)
    # The entries that steps write to, each with the index of its length axis. That is None for a
    # recurrent state.
    length_axes: dict[str, int | None] = field(default_factory=dict)
    # Whether decoding steps can read a prompt in parts, with no separate pass over it. For that,
    # every layer must handle several positions in a step, and none may use `Cache.once`.
    reads_in_parts: bool = True

    def variable(self, mesh: mtf.Mesh, name: str) -> mtf.Tensor:
        if name not in self.recorded:
            raise MeshformerError(
                f"a decoding step uses {name} of context.cache, and the pass over the prompt "
                "stores nothing under that name. Store it there too, where step_position is None."
            )
        dims, dtype, blocks = self.recorded[name]
        with tf1.variable_scope(mesh.graph.captured_variable_scope):
            x = zeros_variable(mesh, f"{self.shape.prefix}/{name}", dims, Role.SCRATCH, dtype)
        variable_info(x.operation).blocks = blocks
        return x


def is_decoding(mesh: mtf.Mesh) -> bool:
    return graph_state(mesh.graph).is_decoding


class Cache:
    """What a layer stores during decoding, so that a step need not read the earlier tokens again.

    Decoding calls a layer once on the prompt, and then once for each step. A stored tensor has the
    batch's dimensions, the length and any others. In a step, the dimension `step` replaces the
    length. Its size is 1, unless every layer passes `any_step=True` to say that it handles more.
    """

    def __init__(
        self,
        entries: CacheEntries,
        mesh: mtf.Mesh,
        position: mtf.Tensor | None = None,
        slot: mtf.Tensor | None = None,
    ) -> None:
        self._entries, self._mesh, self._slot = entries, mesh, slot
        self.position = position
        self._stored: dict[str, mtf.Tensor] = {}
        graph_state(mesh.graph).is_decoding = True

    def remember(self, name: str, x: mtf.Tensor, any_step: bool = False) -> None:
        """Stores `x` under `name`, at the positions of the current tokens."""
        entries, name = self._entries, self._scoped(name)
        entries.reads_in_parts &= any_step
        if self._stored.get(name) is x:
            return
        self._claim(name, x)
        x = self._batch_first(name, x)
        if self.position is None:
            axis = entries.length_axes[name] = self._axis(name, x, "length")
            dims = x.shape.dims
            dims[axis] = mtf.Dimension("length", entries.shape.length)
            self._record(name, x, dims)
            return
        variable, (*batch, step) = entries.variable(self._mesh, name), self.position.shape.dims
        dims = [*batch, *variable.shape.dims[len(batch) :]]
        dims[self._axis(name, variable, "length")] = step
        state.write(variable, self._arranged(name, x, dims), self.position, self._slot)

    def extend(self, name: str, x: mtf.Tensor, any_step: bool = False) -> mtf.Tensor:
        """Stores `x` under `name`, and returns all that is stored there, for every position.

        Positions after a row's current token hold stale values, so the layer must mask them.
        """
        self.remember(name, x, any_step)
        if self.position is None:
            return x
        variable = self._entries.variable(self._mesh, self._scoped(name))
        return state.Rows(variable, self.position, self._slot).output

    def earlier(self, name: str, by: int = 1) -> mtf.Tensor | None:
        """Returns, for each token of a step, what is stored `by` positions before it.

        The result is zero where that position lies before the start of the text. In the pass over a
        prompt, it is None.
        """
        if self.position is None:
            return None
        variable = self._entries.variable(self._mesh, name := self._scoped(name))
        axis = self._axis(name, variable, "length")
        return state.read(variable, axis, self.position - by, self._slot)

    def previous(self, name: str) -> mtf.Tensor | None:
        """Returns what is stored just before a step's first token, without the dimension `step`.

        In the pass over a prompt, the result is None.
        """
        if (x := self.earlier(name)) is None:
            return None
        step = x.shape.get_dim_by_name(STEP_DIM)
        return ops.unstack(ops.transpose(x, [step, *(x.shape - step)]))[0]

    def keep(self, name: str, x: mtf.Tensor) -> None:
        """Stores a recurrent state for each row under `name`, in place of the previous state.

        `x` has the batch's dimensions and no length. It must be the state after the row's last
        token for which `context.tokens.real` is 1, or what `recall` gave if there is none. A step
        may have several tokens. Since such a cache cannot go back, decoding guesses no tokens, and
        reuses a row only for a prompt that continues the row's whole text.
        """
        entries, name = self._entries, RECURRENT_ENTRY + self._scoped(name)
        self._claim(name, x)
        x = self._batch_first(name, x)
        if self.position is None:
            entries.length_axes[name] = None
            self._record(name, x, x.shape.dims)
            return
        variable, rank = entries.variable(self._mesh, name), len(entries.batch)
        dims = [*x.shape.dims[:rank], *variable.shape.dims[rank:]]
        state.fill(variable, self._arranged(name, x, dims), self._slot)

    def recall(self, name: str) -> mtf.Tensor | None:
        """Returns the state that `keep` stored last, or zeros for a row whose text starts now.

        In the pass over a prompt, the result is None.
        """
        if self.position is None:
            return None
        variable = self._entries.variable(self._mesh, RECURRENT_ENTRY + self._scoped(name))
        return state.recall(variable, self.position, self._slot)

    def once(self, names: list[str], make: Callable[[], list[mtf.Tensor]]) -> list[mtf.Tensor]:
        """Caches tensors that are the same in every step, such as the encoder's keys.

        The pass over a prompt calls `make` and stores its results under `names`. Steps read them
        back.
        """
        names = [self._scoped(name) for name in names]
        self._entries.reads_in_parts = False
        if self.position is not None:
            return [self._entries.variable(self._mesh, name) for name in names]
        tensors = make()
        for name, x in zip(names, tensors, strict=True):
            if self._entries.batch[-1].name in x.shape.dimension_names:
                x = self._batch_first(name, x)
            self._record(name, x, x.shape.dims)
        return tensors

    def _claim(self, name: str, x: mtf.Tensor) -> None:
        if self._stored.setdefault(name, x) is not x:
            raise MeshformerError(f"two tensors are cached as {name}. Give each its own name.")

    @staticmethod
    def _arranged(name: str, x: mtf.Tensor, dims: Dims) -> mtf.Tensor:
        """Transposes a step's tensor to `dims`, the order in which its entry is stored."""
        if set(dims) != set(x.shape.dims):
            raise MeshformerError(f"a step must store {name} as {mtf.Shape(dims)}, not {x.shape}.")
        return ops.transpose(x, dims)

    def _record(self, name: str, x: mtf.Tensor, dims: Dims) -> None:
        """Declares an entry of the shape `dims`, and fills it with `x`."""
        batch, loop = self._entries.batch, graph_state(x.graph).loop
        has_rows = x.shape.dimension_names[: len(batch)] == [dim.name for dim in batch]
        dims = [*batch, *dims[len(batch) :]] if has_rows else dims
        self._entries.recorded[name] = dims, x.dtype, loop.blocks if loop else None
        state.fill(self._entries.variable(self._mesh, name), x, self._slot if has_rows else None)

    def _batch_first(self, name: str, x: mtf.Tensor) -> mtf.Tensor:
        batch = [x.shape[self._axis(name, x, dim.name)] for dim in self._entries.batch]
        return ops.transpose(x, [*batch, *(dim for dim in x.shape if dim not in batch)])

    @staticmethod
    def _axis(name: str, x: mtf.Tensor, dim: str) -> int:
        if dim not in x.shape.dimension_names:
            raise MeshformerError(
                f"to be cached, {name} needs the dimension {dim}. Its shape is {x.shape}."
            )
        return x.shape.dimension_names.index(dim)

    @staticmethod
    def _scoped(name: str) -> str:
        return f"{tf1.get_variable_scope().name}/{name}"
