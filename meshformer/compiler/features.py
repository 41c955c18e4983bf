"""The mapping of features that a model receives."""

from collections.abc import Iterator

from meshformer.compat import tf
from meshformer.config.modes import ModeKeys
from meshformer.errors import MeshformerError
from meshformer.models.base import Features, FedFeatures
from meshformer.program import scalars
from meshformer.program.feed import ADDED_FEATURES


class MissingFeatureError(MeshformerError):
    """The model asked for a feature that the batch does not have."""


class ModelFeatures(FedFeatures):
    """A batch's features, with a record of which ones the model has read."""

    def __init__(self, features: Features, mode: ModeKeys) -> None:
        self._features = {n: x for n, x in features.items() if not n.startswith(scalars.PREFIX)}
        self._mode, self._unread = mode, set(self._features)

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def get(self, name: str, default: tf.Tensor = None) -> tf.Tensor:
        return self[name] if name in self else default  # noqa: SIM401

    def __getitem__(self, name: str) -> tf.Tensor:
        if name in self:
            self._unread.discard(name)
            return self._features[name]
        given = ", ".join(sorted(self.keys() - set(ADDED_FEATURES)))
        message = f'the model needs the feature "{name}", and the batch has {given}.'
        if self._mode == ModeKeys.PREDICT and name == "targets":
            message += (
                " To predict without targets, return (output, None) when self.mode is "
                "ModeKeys.PREDICT."
            )
        raise MissingFeatureError(message)

    def require_read(self, *names: str) -> None:
        """Raises an error if the batch has one of these features and the model has not read it."""
        for name in sorted(self._unread.intersection(names)):
            raise MeshformerError(
                f"the model's loss is a scalar that ignores {name}. Return the loss with its "
                "batch dimension, and the trainer applies masks and weights."
            )
