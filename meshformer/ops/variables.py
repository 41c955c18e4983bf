"""The roles of variables: weights, optimizer slots, state, and reference or teacher weights."""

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

# The prefix of each weight of the reference model. The rest of the name is that of its twin, the
# trained weight that it starts as a copy of.
REFERENCE_PREFIX = "reference/"


@dataclass
class VariableInfo:
    """What we record about a variable, in addition to what Mesh TensorFlow records."""

    # None if the role follows from `trainable` and from what the graph assigns to.
    role: Role | None = None
    # For an optimizer slot, the weight that it belongs to and is sharded like.
    owner: mtf.Variable | None = None
    # For a weight of the reference model, the name of the trained weight that it starts as.
    twin: str | None = None
    # For a weight that Muon updates, the dimensions of its rows and those of its columns.
    matrix: tuple[list[mtf.Dimension], ...] = ()
    # For a variable that was made in a loop, the blocks that each have one such variable.
    blocks: Blocks | None = None


def variable_info(variable: mtf.Variable) -> VariableInfo:
    return vars(variable).setdefault("meshformer_info", VariableInfo())


def zeros_variable(
    mesh: mtf.Mesh, name: str, dims: Dims, role: Role, dtype: tf.DType = tf.float32
) -> mtf.Tensor:
    """Creates a variable with the given `role` that starts as zeros and is not trainable."""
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
    """Creates an optimizer slot of zeros, which has some of a weight's dimensions.

    The slot is sharded in the same way as the weight.
    """
    slot = zeros_variable(weight.mesh, f"{weight.name}_slot_{name}", dims, role, dtype).operation
    variable_info(slot).owner = weight
    return slot


def is_vector(weight: mtf.Variable) -> bool:
    """Returns whether a weight counts as a vector and not as a matrix.

    A norm's scale or a bias always does, even if it is stored stacked or by heads.
    """
    return weight.shape.ndims < 2 or weight.name.endswith(("scale", "bias"))


def mark_matrix(weight: mtf.Tensor, rows: Dims, columns: Dims) -> mtf.Tensor:
    """Marks a weight as a matrix, so that the Muon optimizer updates it, and returns the weight.

    `rows` are the dimensions of the matrix's inputs, and `columns` those of its outputs. The weight
    holds one matrix for each entry of its other dimensions.
    """
    variable_info(weight.operation).matrix = list(rows), list(columns)
    return weight


def matrix_of(weight: mtf.Variable) -> tuple[list[mtf.Dimension], ...]:
    """Returns the (rows, columns) that `mark_matrix` gave a weight, or () if it is not marked."""
    return variable_info(weight).matrix


@contextlib.contextmanager
def marking_matrices(graph: mtf.Graph) -> Iterator[None]:
    """Marks the last two dimensions of each weight created in this context as a matrix.

    Vectors, and weights that are already marked, are left alone.
    """
    start = len(graph.trainable_variables)
    yield
    for weight in graph.trainable_variables[start:]:
        if not (is_vector(weight) or matrix_of(weight)):
            mark_matrix(weight.value, weight.shape.dims[-2:-1], weight.shape.dims[-1:])


def is_trained(variable: mtf.Variable) -> bool:
    """Returns whether the optimizer updates a variable.

    `trainable` alone does not tell. Weights that the hparams freeze, and those of the reference
    model, stay `trainable` so that they are sharded like other weights.
    """
    if not variable.trainable or variable_info(variable).role == Role.REFERENCE:
        return False
    return not graph_state(variable.graph).is_frozen(variable.name)


def _assigned(graph: mtf.Graph) -> set[str]:
    return {v.name for op in graph.operations if isinstance(op, mtf.Assign) for v in op.variables}


def drop_assignments(operations: Sequence[mtf.Operation]) -> None:
    """Disables the assignments among `operations`."""
    for op in operations:
        if isinstance(op, mtf.Assign):
            # Without values it assigns nothing. It stays because `mtf.depend` may refer to it.
            rewire(op, [])


def roles(graph: mtf.Graph) -> dict[mtf.Variable, Role]:
    """Returns the role of each variable of the graph.

    A user's variable that is not trainable is model state if the graph assigns to it, and otherwise
    a frozen weight.
    """
    assigned = _assigned(graph)

    def role(variable: mtf.Variable) -> Role:
        if declared := variable_info(variable).role:
            return declared
        if variable.trainable:
            return Role.WEIGHT if is_trained(variable) else Role.FROZEN_WEIGHT
        return Role.MODEL_STATE if variable.name in assigned else Role.FROZEN_WEIGHT

    # A variable that the reference model shares has an operation in each of the two models, and is
    # listed only once.
    known = graph.name_to_variable
    return {v: role(v) for v in graph.all_variables if known.get(v.name, v) is v}


@contextlib.contextmanager
def reference_weights(graph: mtf.Graph) -> Iterator[None]:
    """Makes the model that is built in this context a frozen reference copy of the trained model.

    Each weight that would train becomes a second variable with the role `Role.REFERENCE`. It has
    the same initial value and sharding as its twin, the trained weight of the same name. Frozen
    weights and state are not copied: the reference reads the trained model's own arrays, and its
    assignments have no effect. No gradient passes through the operations that are built in this
    context.

    Enter the context in the same variable scope as the trained model, before or after building
    that.
    """
    earlier, count = set(graph.operations), len(graph.all_variables)
    with _fresh_names(graph):
        yield
    made = graph.all_variables[count:]
    for variable in filter(is_trained, made):
        info = variable_info(variable)
        info.role, info.twin, info.matrix = Role.REFERENCE, variable.name, ()
        # The renaming comes last, since initial values and `frozen_weights` depend on the twin's
        # name.
        rename(variable, REFERENCE_PREFIX + variable.name)
    _detach(graph, earlier)


@contextlib.contextmanager
def teacher_weights(graph: mtf.Graph, dtype: tf.DType) -> Iterator[None]:
    """Makes the model that is built in this context a frozen teacher, with matrices in `dtype`.

    Its variables have the role `Role.REFERENCE`, since they too are used only to compute a loss.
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
    """Keeps the operations that are not in `earlier` from training and from changing any state."""
    graph.trainable_variables[:] = [v for v in graph.trainable_variables if v in earlier]

    operations = [op for op in graph.operations if op not in earlier]
    drop_assignments(operations)
    for op in operations:
        if isinstance(op, mtf.RandomOperation):
            # Each stream counts its draws separately, so the trained model's random numbers do not
            # change.
            add_keywords(op, stream="reference")
    _stop_gradients_into(graph, operations)


@contextlib.contextmanager
def _fresh_names(graph: mtf.Graph) -> Iterator[None]:
    """Names variables and default scopes, such as `dense_1`, as if no model had been built yet.

    Each variable in this context is thus read by an operation of its own. A loop that took a weight
    from another loop's operation would need a stacked copy of it.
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
