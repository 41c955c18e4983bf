"""Builds a step's Mesh TensorFlow graph to check it and find its variables, allocating nothing."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from meshformer.compat import mtf, tf, tf1
from meshformer.compiler.checks import check_layout
from meshformer.config.mesh import MeshSpec, Partition, Region
from meshformer.ops.loop import blocks_of
from meshformer.ops.quantized import QuantizedWeight, delay_reads
from meshformer.ops.variables import roles, variable_info
from meshformer.program import Role, Signature, Stack, VariableSpec, joint_feed
from meshformer.program.hashing import salt, seed_key
from meshformer.program.initializers import Initializer, Normal

# A function from the features to the tensors that a step returns. It may also add operations
# without outputs, which run for their side effects.
Build = Callable[[dict[str, tf.Tensor], mtf.Mesh], dict[str, mtf.Tensor]]


def tensor_specs(signature: Signature) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(shape, tf.as_dtype(np.dtype(dtype))) for _, shape, dtype in signature]


@dataclass(frozen=True)
class _ForeignInitializer(Initializer):
    """Wraps a TensorFlow initializer, which must draw the whole tensor to give one slice."""

    name: str
    shape: tuple[int, ...]
    make: Any

    def slice(self, region: Region, seed: int) -> np.ndarray:
        with tf.Graph().as_default(), tf1.Session() as session:
            tf1.set_random_seed(seed_key(seed, salt(self.name)))
            value = self.make(self.shape, dtype=tf.float32) if callable(self.make) else self.make
            return np.asarray(session.run(tf.convert_to_tensor(value)))[region]


def _no_master(name: str, initializer: Any = None, **_: Any) -> SimpleNamespace:
    """A variable getter that keeps `mtf.get_variable` from allocating an unsplit master copy."""
    return SimpleNamespace(name=f"{name}:0", device="", initializer=initializer)


def build_graph(build: Build, features: dict[str, tf.Tensor]) -> tuple[mtf.Mesh, dict[str, Any]]:
    with tf1.variable_scope(tf1.VariableScope(reuse=False, custom_getter=_no_master)):
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        outputs = build(features, mesh)
    delay_reads(mesh.graph)
    return mesh, outputs


def partition_of(variable: mtf.Variable, mesh: MeshSpec) -> Partition:
    """How a variable is split in storage. In a pipeline, this describes its first block."""
    if owner := variable_info(variable).owner:
        return partition_of(owner, mesh).restricted(variable.shape.dims)
    is_staged = (blocks := blocks_of(variable)) and blocks.stages > 1
    return mesh.partition(variable.shape.dims, variable.trainable, 0 if is_staged else None)


def _initializer(variable: mtf.Variable) -> Initializer:
    """Returns a variable's initializer.

    A weight of the reference model uses that of the weight which it copies, because a user's model
    may make a different initializer each time that it is built.
    """
    name = variable_info(variable).twin or variable.name
    given = variable.graph.name_to_variable.get(name, variable).get_master().initializer
    if isinstance(given, Initializer):
        return given
    make = tf1.glorot_uniform_initializer() if given is None else given
    return _ForeignInitializer(name, tuple(variable.shape.to_integer_list), make)


def _specs(variable: mtf.Variable, role: Role, mesh: MeshSpec) -> Iterator[VariableSpec]:
    """Yields a variable's spec or, for a variable in a loop, one spec for each block."""
    partition, initializer = partition_of(variable, mesh), _initializer(variable)
    info = variable_info(variable)
    owner = info.owner.name if info.owner else info.twin
    dtype = np.dtype(variable.slice_dtype.as_numpy_dtype)
    quantized = variable.matrices(partition) if isinstance(variable, QuantizedWeight) else None
    if not (blocks := blocks_of(variable)):
        yield VariableSpec(
            variable.name, role, partition, dtype, initializer, owner, None, quantized
        )
        return
    for index, name in enumerate(blocks.names(variable.name)):
        own = initializer
        if isinstance(own, Normal | _ForeignInitializer):
            own = dataclasses.replace(own, name=blocks.names(own.name)[index])
        stage, position = blocks.place(index)
        if blocks.stages > 1:
            partition = dataclasses.replace(partition, stage=stage)
        stack = Stack(variable.name, position, blocks.held)
        own_owner = owner and blocks.names(owner)[index]
        yield VariableSpec(name, role, partition, dtype, own, own_owner, stack, quantized)


def _variables(graph: mtf.Graph, mesh: MeshSpec) -> dict[str, VariableSpec]:
    """The specs of a graph's variables, ordered block by block as they are without a loop."""
    specs: list[VariableSpec] = []
    for _, run in itertools.groupby(roles(graph).items(), lambda pair: blocks_of(pair[0])):
        by_block = zip(*(_specs(variable, role, mesh) for variable, role in run), strict=True)
        specs += itertools.chain.from_iterable(by_block)
    return {spec.name: spec for spec in specs}


@dataclass(frozen=True)
class StepGraph:
    """A step's graph that has been checked against its mesh, with the function that builds it."""

    build: Build
    signature: Signature
    mesh: MeshSpec
    graph: mtf.Graph
    variables: dict[str, VariableSpec]
    outputs: frozenset[mtf.Tensor]


def step_graph(build: Build, signature: Signature, mesh: MeshSpec) -> StepGraph:
    with tf.Graph().as_default():
        features = {
            name: tf1.placeholder(spec.dtype, spec.shape)
            for (name, _, _), spec in zip(signature, tensor_specs(signature), strict=True)
        }
        built, outputs = build_graph(build, joint_feed.split(features)[0])
    check_layout(graph := built.graph, mesh)
    variables = _variables(graph, mesh)
    return StepGraph(build, signature, mesh, graph, variables, frozenset(outputs.values()))
