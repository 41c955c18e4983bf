"""The model that a run starts from."""

import enum
from dataclasses import dataclass

from meshformer.checkpoint.settings import RunSettings


class Start(enum.Enum):
    """What a run has to do with the model that it starts from."""

    # It is that run, and goes on from one of its checkpoints.
    RESUME = "resume"
    # It goes on from Tensor2Tensor's checkpoint, in that program's folder.
    TAKE_OVER = "take over"
    # It is a new run, with the weights of another run of ours.
    FROM_RUN = "from a run"
    # It is a new run, with the weights of another program's model, which no set of ours describes.
    FROM_PRETRAINED = "from a pretrained model"


@dataclass(frozen=True)
class Earlier:
    """The model that a run starts from. `step` is that of the checkpoint which a resume takes."""

    start: Start
    settings: RunSettings
    has_vocabulary: bool
    step: int = 0
    # Tells the weights that a new run begins with from any others.
    fingerprint: str | None = None
