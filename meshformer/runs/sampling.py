"""How a task's completions are sampled, as far as that is known without a model."""

from collections.abc import Sequence

import numpy as np

from meshformer.config.groups import BatchConfig
from meshformer.config.options import Origin
from meshformer.config.run_config import RunConfig
from meshformer.data.cutting import cut_prompt
from meshformer.decoding.generation import DEFAULT_BATCH_SIZE
from meshformer.decoding.options import DecodeOptions
from meshformer.errors import MeshformerError
from meshformer.tasks import Task
from meshformer.tasks.policy import Completion, Prompt

_NOT_FOR_SAMPLES = ("beam_size", "return_beams", "num_return_sequences", "max_length")


def sampling_options(config: RunConfig, task: Task) -> DecodeOptions:
    """The options for sampling a task's completions.

    They use the model's whole distribution, whatever its generation_config.json says, unless
    --decode_hparams narrows it.
    """
    (temperature, length), rows = task.sampling, task.hparams[BatchConfig].batch_size
    options = DecodeOptions().assign(
        Origin.DERIVED,
        sampling_temp=temperature,
        max_new_tokens=length,
        batch_size=rows if rows > DEFAULT_BATCH_SIZE else 0,
    )
    given = options.parse(config.decode_hparams).given()
    for name in _NOT_FOR_SAMPLES:
        if given.get(name, usual := DecodeOptions.declared[name].default) != usual:
            raise MeshformerError(
                f"a task draws its own samples, so leave {name} out of --decode_hparams."
            )
    if options.sampling_temp <= 0 or not options.max_new_tokens:
        raise MeshformerError(
            "a task that learns from its samples needs a sampling_temp and a max_new_tokens above "
            "0. Change them in --decode_hparams."
        )
    return options


def sampling_settings(config: RunConfig, task: Task) -> list[object]:
    """The settings that samples and rewards depend on, without the folders of reward files."""
    names = [name.rpartition("/")[2] for name in config.reward]
    options = sampling_options(config, task).values() | {"batch_size": 0}
    return [names, list(map(float, config.reward_weights)), options]


class StandInPolicy:
    """A `Policy` without a model, whose samples of full length show the shape of a batch."""

    training = True

    def __init__(self, config: RunConfig, task: Task, longest: int) -> None:
        self.random = np.random.default_rng(0)
        self._options, self._longest = sampling_options(config, task), longest

    def sample(self, prompts: Sequence[list[int]], count: int = 1) -> list[Completion]:
        cut = (cut_prompt(x, self._options.max_new_tokens, self._longest, x[:1]) for x in prompts)
        return [Completion(x, [0] * n, [0.0] * n, "", True) for x, n in cut for _ in range(count)]

    def rewards(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> np.ndarray:
        return np.zeros(len(completions))

    def report(self, name: str, values: Sequence[float] | np.ndarray) -> None:
        pass
