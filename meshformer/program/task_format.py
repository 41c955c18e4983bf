"""What a transformer needs to know of its task, and how that task is chosen."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from meshformer.config.data_config import DataConfig
from meshformer.config.groups import TaskConfig
from meshformer.config.hparams import HParams
from meshformer.config.registry import TASKS
from meshformer.errors import MeshformerError

if TYPE_CHECKING:
    from meshformer.compat import mtf

# If the hparam `task` is not set, the first of these that suits the model and the data is used.
_DEFAULT_TASKS = ("classification", "denoising", "sequence_to_sequence", "language_model")


class Feature(NamedTuple):
    """A feature that a task adds to its batches: one number for each row, or for each token."""

    dtype: type = np.float32
    per_token: bool = False

    @property
    def stored_type(self) -> type:
        """The 32-bit type in which the feature is stored and fed to the model."""
        return np.float32 if np.dtype(self.dtype).kind == "f" else np.int32


class TaskFormat(Protocol):
    """The part of `tasks.Task` that a transformer needs. That class explains each member.

    The graph's types are `Any` here, since this package may not import them.
    """

    metrics: ClassVar[Mapping[str, str]]
    predicts_tokens: ClassVar[bool]
    token_features: ClassVar[Sequence[str]]
    features: ClassVar[Mapping[str, Feature]]

    @property
    def generates(self) -> bool: ...
    def example_targets(self) -> np.ndarray: ...
    def checked_targets(self, targets: np.ndarray) -> np.ndarray: ...
    def decoder_tokens(self, targets: Any, noise: Any) -> Any: ...
    def build(self, model: Any, features: Any, mesh: Any) -> "tuple[mtf.Tensor, mtf.Tensor]": ...
    def summarize(self, sums: Mapping[str, Sequence[float]]) -> dict[str, float]: ...


def choose_task(hparams: HParams, has_encoder: bool, data: DataConfig | None = None) -> Any:
    """Creates the task that the hparams name, or else the one that suits the model and `data`."""
    defaults = {name: TASKS.get(name) for name in _DEFAULT_TASKS}
    suited = next(name for name, x in defaults.items() if x.suits(hparams, has_encoder, data))
    name = hparams[TaskConfig].task or suited
    task_class = TASKS.get(name)
    if not (isinstance(task_class, type) and issubclass(task_class, defaults[suited])):
        raise MeshformerError(
            f"the task {name} does not suit this model and its data, which call for {suited} or a "
            f"subclass of mf.tasks.{defaults[suited].__name__}. Leave out --task, or choose "
            "another model."
        )
    return task_class(hparams, has_encoder)
