"""Variables that are not weights, and what each variable is for."""

from meshformer.compat import mtf, tf
from meshformer.ops.base import Dims
from meshformer.ops.graph import graph_state
from meshformer.program import Role
from meshformer.program.initializers import Constant


def zeros_variable(
    mesh: mtf.Mesh, name: str, dims: Dims, role: Role, dtype: tf.DType = tf.float32
) -> mtf.Tensor:
    x = mtf.get_variable(
        mesh, name, mtf.Shape(list(dims)), dtype, initializer=Constant(0.0), trainable=False
    )
    x.operation.role = role
    return x


def slot_variable(
    weight: mtf.Variable,
    name: str,
    dims: Dims,
    role: Role = Role.OPTIMIZER_SLOT,
    dtype: tf.DType = tf.float32,
) -> mtf.Variable:
    """Zeros that belong to a weight, with some of its dimensions, and are stored as it is."""
    slot = zeros_variable(weight.mesh, f"{weight.name}_slot_{name}", dims, role, dtype).operation
    slot.owner = weight
    return slot


def is_trained(variable: mtf.Variable) -> bool:
    """A weight that the hparams freeze stays `trainable`, so that it is stored as weights are."""
    return variable.trainable and not graph_state(variable.graph).is_frozen(variable.name)


def roles(graph: mtf.Graph) -> dict[mtf.Variable, Role]:
    """A user's variable that is not trainable is state if the graph assigns to it."""
    assigned = {v for op in graph.operations if isinstance(op, mtf.Assign) for v in op.variables}

    def role(variable: mtf.Variable) -> Role:
        if variable.trainable:
            return Role.WEIGHT if is_trained(variable) else Role.FROZEN_WEIGHT
        usual = Role.MODEL_STATE if variable in assigned else Role.FROZEN_WEIGHT
        return getattr(variable, "role", usual)

    return {variable: role(variable) for variable in graph.all_variables}
