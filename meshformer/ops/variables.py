"""What each variable is for: a weight, an optimizer's slot, state, or a weight of the reference."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshformer.compat import add_keywords, mtf, rename, rewire, tf, tf1, variable_scope_store
from meshformer.config.teacher import TEACHER_SCOPE
from meshformer.ops.base import Dims
from meshformer.ops.blocks import Blocks
from meshformer.ops.graph import graph_state
from meshformer.program import Role
from meshformer.program.initializers import Constant

# Begins the name of each weight of the reference model. The rest is the name of its twin.
REFERENCE_PREFIX = "reference/"


@dataclass
class VariableInfo:
    """What we record about a variable beyond what Mesh TensorFlow does."""

    # None if the role follows from `trainable` and from what the graph assigns to.
    role: Role | None = None
    # For a slot, the weight that it belongs to and is stored like.
    owner: mtf.Variable | None = None
    # For a weight of the reference model, the name of the trained weight that it starts as.
    twin: str | None = None
    # For a weight that Muon updates, the dimensions of its rows and those of its columns.
    matrix: tuple[list[mtf.Dimension], ...] = ()
    # For a variable that was made in a loop, the blocks for which it stands.
    blocks: Blocks | None = None


def variable_info(variable: mtf.Variable) -> VariableInfo:
    return vars(variable).setdefault("meshformer_info", VariableInfo())


def zeros_variable(
    mesh: mtf.Mesh, name: str, dims: Dims, role: Role, dtype: tf.DType = tf.float32
) -> mtf.Tensor:
    x = mtf.get_variable(
        mesh, name, mtf.Shape(list(dims)), dtype, initializer=Constant(0.0), trainable=False
    )
    variable_info(x.operation).role = role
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
    variable_info(slot).owner = weight
    return slot


def is_vector(weight: mtf.Variable) -> bool:
    """A norm's scale or a bias is one, even if it is stored stacked or by heads."""
    return weight.shape.ndims < 2 or weight.name.endswith(("scale", "bias"))


def mark_matrix(weight: mtf.Tensor, rows: Dims, columns: Dims) -> mtf.Tensor:
    """Gives a weight to Muon, as one matrix for each entry of its other dimensions."""
    variable_info(weight.operation).matrix = list(rows), list(columns)
    return weight


def matrix_of(weight: mtf.Variable) -> tuple[list[mtf.Dimension], ...]:
    """The dimensions of its rows and of its columns, or nothing if it is not marked."""
    return variable_info(weight).matrix


@contextlib.contextmanager
def marking_matrices(graph: mtf.Graph) -> Iterator[None]:
    """Unless marked otherwise, the last two dimensions of a weight made inside are a matrix."""
    start = len(graph.trainable_variables)
    yield
    for weight in graph.trainable_variables[start:]:
        if not (is_vector(weight) or matrix_of(weight)):
            mark_matrix(weight.value, weight.shape.dims[-2:-1], weight.shape.dims[-1:])


def is_trained(variable: mtf.Variable) -> bool:
    """Whether the optimizer updates a variable.

    A weight that the hparams freeze, or one of the reference model, stays `trainable`, so that it
    is stored as weights are.
    """
    if not variable.trainable or variable_info(variable).role == Role.REFERENCE:
        return False
    return not graph_state(variable.graph).is_frozen(variable.name)


def _assigned(graph: mtf.Graph) -> set[str]:
    return {v.name for op in graph.operations if isinstance(op, mtf.Assign) for v in op.variables}


def drop_assignments(operations: Sequence[mtf.Operation]) -> None:
    """Makes the assignments among `operations` change nothing."""
    for op in operations:
        if isinstance(op, mtf.Assign):
            # Without values it assigns nothing. It stays because `mtf.depend` may refer to it.
            rewire(op, [])


def roles(graph: mtf.Graph) -> dict[mtf.Variable, Role]:
    """The role of each variable. A user's that is not trainable is state if it is assigned to."""
    assigned = _assigned(graph)

    def role(variable: mtf.Variable) -> Role:
        if declared := variable_info(variable).role:
            return declared
        if variable.trainable:
            return Role.WEIGHT if is_trained(variable) else Role.FROZEN_WEIGHT
        return Role.MODEL_STATE if variable.name in assigned else Role.FROZEN_WEIGHT

    # An array that the reference model shares has an operation in each pass, and counts once.
    known = graph.name_to_variable
    return {v: role(v) for v in graph.all_variables if known.get(v.name, v) is v}


@contextlib.contextmanager
def reference_weights(graph: mtf.Graph) -> Iterator[None]:
    """Makes the model that is built inside a frozen reference for the one that is built outside.

    Each weight that would train becomes a second variable with the role `Role.REFERENCE`, which
    starts as its twin of the same name does and is stored like it. Frozen weights and state are not
    copied: the reference reads the model's own arrays, and its assignments have no effect. No
    gradient passes through the operations that are built inside.

    Enter it in the variable scope in which the model itself is built, before or after that.
    """
    earlier, count = set(graph.operations), len(graph.all_variables)
    with _fresh_names(graph):
        yield
    made = graph.all_variables[count:]
    for variable in filter(is_trained, made):
        info = variable_info(variable)
        info.role, info.twin, info.matrix = Role.REFERENCE, variable.name, ()
        # Only now, since initial values and `frozen_weights` depend on the twin's name.
        rename(variable, REFERENCE_PREFIX + variable.name)
    _detach(graph, earlier)


@contextlib.contextmanager
def teacher_weights(graph: mtf.Graph, dtype: tf.DType) -> Iterator[None]:
    """Makes the model that is built inside a frozen one of its own, with its matrices in `dtype`.

    Its variables have the role `Role.REFERENCE`, since they too serve a loss alone.
    """
    earlier, count, state = set(graph.operations), len(graph.all_variables), graph_state(graph)
    students = state.held_dtype, state.quantizes
    state.held_dtype, state.quantizes = lambda name: dtype, False
    with _fresh_names(graph), tf1.variable_scope(TEACHER_SCOPE):
        yield
    state.held_dtype, state.quantizes = students
    for info in map(variable_info, graph.all_variables[count:]):
        info.role, info.matrix = Role.REFERENCE, ()
    _detach(graph, earlier)


def _detach(graph: mtf.Graph, earlier: set[mtf.Operation]) -> None:
    """Keeps all but the `earlier` operations from training, and from changing any state."""
    graph.trainable_variables[:] = [v for v in graph.trainable_variables if v in earlier]

    operations = [op for op in graph.operations if op not in earlier]
    drop_assignments(operations)
    for op in operations:
        if isinstance(op, mtf.RandomOperation):
            # The mesh counts the draws of each stream apart, so the model's own do not move.
            add_keywords(op, stream="reference")
    _stop_gradients_into(graph, operations)


@contextlib.contextmanager
def _fresh_names(graph: mtf.Graph) -> Iterator[None]:
    """Inside, variables and default scopes such as `dense_1` are named as if they came first.

    Each variable is thus read by an operation of its own. A loop that took a weight from another
    loop's operation would need a stacked copy of it.
    """
    scopes = variable_scope_store()
    variables, scope_counts = graph.name_to_variable, scopes.variable_scopes_count
    # State that has been assigned to keeps its operation, which holds the value from before that.
    assigned = _assigned(graph)
    graph.name_to_variable = {
        name: v for name, v in variables.items() if name in assigned and not v.trainable
    }
    scopes.variable_scopes_count = {}
    try:
        yield
    finally:
        graph.name_to_variable, scopes.variable_scopes_count = variables, scope_counts


def _stop_gradients_into(graph: mtf.Graph, operations: Sequence[mtf.Operation]) -> None:
    """Puts `mtf.stop_gradient` on each tensor that `operations` read from the rest of the graph."""
    inside, stopped = set(operations), dict[mtf.Tensor, mtf.Tensor]()
    for op in operations:
        for x in op.inputs:
            is_state = isinstance(x.operation, mtf.Variable) and not x.operation.trainable
            if x.dtype.is_floating and not (is_state or x.operation in inside or x in stopped):
                stopped[x] = mtf.stop_gradient(x)
                graph.operations.insert(graph.operations.index(op), graph.operations.pop())
        rewire(op, [stopped.get(x, x) for x in op.inputs])
