"""What our operations need from a mesh, beyond the interface of Mesh TensorFlow's `MeshImpl`."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from meshformer.compat import mtf, tf
from meshformer.program import Target

# A value with one slice for each device, and perhaps a deferred all-reduce. It is `Any` because
# Mesh TensorFlow has a class for each kind of mesh, and no common base.
LaidOut = Any
# An int if the number is known while the graph is built, and a tensor if only at run time.
Index: TypeAlias = int | tf.Tensor
Carry = TypeVar("Carry")


class Capabilities(abc.ABC):
    """The interface that our meshes add to `MeshImpl`.

    The default methods suit a mesh that runs its operations one after another.
    """

    target: Target

    @abc.abstractmethod
    def reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        """Sums `x` over `mesh_axis`, and gives each device its part along `split_axis`."""

    def barrier(self, xs: Sequence[LaidOut]) -> list[LaidOut]:
        """Returns `xs`, and ensures that none of them is read before all have been computed.

        A compiler may assume nothing about the results, so it cannot fold them into constants.
        """
        return list(xs)

    def repeat(self, count: int, iteration: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
        """Runs `carry = iteration(index, carry)` for each index below `count`.

        A mesh may compile this as a loop. The index is then a tensor, and the shapes and types in
        `carry` must not change.
        """
        for index in range(count):
            carry = iteration(index, carry)
        return carry


class _StockMesh(Capabilities):
    """Implements `Capabilities` for one of Mesh TensorFlow's own meshes, with its collectives."""

    def __init__(self, impl: mtf.MeshImpl) -> None:
        self._impl, self.target = impl, Target()

    def reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        total = self._impl.allreduce(x, [mesh_axis], "SUM")
        return self._impl.allsplit(total, mesh_axis, split_axis)


def capabilities_of(impl: mtf.MeshImpl) -> Capabilities:
    return impl if isinstance(impl, Capabilities) else _StockMesh(impl)
