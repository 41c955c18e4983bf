"""The types that the compiler and the back ends share. Nothing here loads TensorFlow or JAX."""

from meshformer.checkpoint.roles import Role
from meshformer.program.backend import Backend, Executable, Variable
from meshformer.program.batch_format import Batch, BatchFormat
from meshformer.program.cluster import Cluster
from meshformer.program.program import (
    CacheShape,
    LossForm,
    ModelSpec,
    Program,
    ProgramSource,
    Signature,
    Stack,
    Step,
    Transfer,
    VariableSpec,
    signature_of,
)
from meshformer.program.target import Target

__all__ = [
    "Backend",
    "Batch",
    "BatchFormat",
    "CacheShape",
    "Cluster",
    "Executable",
    "LossForm",
    "ModelSpec",
    "Program",
    "ProgramSource",
    "Role",
    "Signature",
    "Stack",
    "Step",
    "Target",
    "Transfer",
    "Variable",
    "VariableSpec",
    "signature_of",
]
