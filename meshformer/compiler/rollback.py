"""Restores a model's own state when a training step's update is skipped."""

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op
from meshformer.ops.variables import roles, slot_variable
from meshformer.program import Role


class _Remember(Op):
    """Reads a variable before the model changes it.

    With several microbatches, the variable `kept` carries that value from the first to the last.
    """

    def __init__(
        self, variable: mtf.Variable, kept: mtf.Variable | None, is_first: mtf.Tensor | None
    ) -> None:
        super().__init__("remember", [is_first], [], mesh=variable.mesh)
        self.variable, self._kept = variable, kept
        self.value: LaidOut = None

    def compute(self, on: Devices, is_first: LaidOut) -> LaidOut:
        self.value = on.variable(self.variable).read()
        if self._kept is not None:
            kept = on.variable(self._kept)
            self.value = on.map(_chosen, is_first, self.value, kept.read())
            kept.assign(self.value)
        return ()


class _RollBack(Op):
    """Gives a variable its remembered value back, unless the update was `applied`."""

    def __init__(self, before: _Remember, applied: mtf.Tensor) -> None:
        super().__init__("roll_back", [applied], [])
        self._before = before

    def compute(self, on: Devices, applied: LaidOut) -> LaidOut:
        variable = on.variable(self._before.variable)
        variable.assign(on.map(_chosen, applied, variable.read(), self._before.value))
        return ()


def _chosen(flag: tf.Tensor, this: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.where(flag > 0, this, other)


def guard_state(
    graph: mtf.Graph, start: int, is_first: mtf.Tensor | None, applied: mtf.Tensor | None
) -> None:
    """Undoes the changes to state from operation `start` on, unless the update is `applied`.

    `applied` is None in every microbatch but the last. `is_first` is None without microbatches.
    """
    for variable, role in roles(graph).items():
        if role in (Role.MODEL_STATE, Role.RECURRENT_STATE):
            kept = None
            if is_first is not None:
                dims, dtype = variable.shape.dims, variable.slice_dtype
                kept = slot_variable(variable, "before_step", dims, Role.SCRATCH, dtype)
            before = _Remember(variable, kept, is_first)
            graph.operations.insert(start, graph.operations.pop())
            if applied is not None:
                _RollBack(before, applied)
