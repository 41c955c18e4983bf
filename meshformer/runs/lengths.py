"""Fits the length and the number of a batch's rows to a run's data."""

import logging
from collections.abc import Collection

from meshformer.config.fine_tuning_defaults import row_length
from meshformer.config.groups import BatchConfig, MeshConfig
from meshformer.config.hparams import HParams
from meshformer.data import Mixture, PairSplit, Split, parts_of
from meshformer.io.units import counted
from meshformer.program.shapes import SHORTEST_LENGTH, BatchShapes

log = logging.getLogger(__name__)
# Running text has no examples to say how much context it needs.
_SHORTEST_ROW_OF_TEXT = 256


def longest_row(hparams: HParams, given: Collection[str]) -> int:
    """What `max_length` may grow to. `given` are the names of the hparams that the user has set."""
    return hparams[BatchConfig].max_length if "max_length" in given else hparams.context_length()


def shortened_rows(hparams: HParams, train: Split | Mixture, held_out: Split | Mixture) -> int:
    """The `max_length` for fine-tuning on this data. It cuts nothing that the model's would not."""
    longest = hparams[BatchConfig].max_length
    needed = (
        split.longest() if isinstance(split, PairSplit) else _SHORTEST_ROW_OF_TEXT
        for split in (*parts_of(train), *parts_of(held_out))
    )
    tokens = sum(
        sum(int(block.sum()) for block in split.row_lengths(longest))
        if isinstance(split, PairSplit)
        else len(split)
        for split in parts_of(train)
    )
    return row_length(hparams, tokens, max(SHORTEST_LENGTH, *needed))


def fitted_rows(
    hparams: HParams, shapes: BatchShapes, data: list[Split | Mixture], given: Collection[str]
) -> dict[str, int]:
    """A `max_length` that cuts no example, and a `batch_size` that keeps the tokens of a step.

    The mesh has no say in the `batch_size`, since the run's numbers would then depend on it.
    """
    batch = hparams[BatchConfig]
    if "max_length" in given or shapes.lengths[-1] == batch.max_length:
        return {}
    splits = (x for part in data for x in parts_of(part) if isinstance(x, PairSplit))
    longest = max((split.longest() for split in splits), default=0)
    if longest <= batch.max_length:
        return {}
    fitted = {"max_length": shapes.padded_length(min(longest, shapes.lengths[-1]))}
    if "batch_size" not in given:
        # Every microbatch needs a row.
        multiple = hparams[MeshConfig].num_microbatches
        rows = batch.batch_size * batch.max_length // fitted["max_length"]
        fitted["batch_size"] = multiple * max(1, rows // multiple)
    values = " and ".join(f"{name} is {value:,}" for name, value in fitted.items())
    log.info(f"The longest example has {counted(longest, 'token')}, so {values}.")
    return fitted


def pads_batches(given: Collection[str]) -> bool:
    """Whether a run fills a batch up for its mesh. A user's own `batch_size` must suit the mesh."""
    return "batch_size" not in given
