"""Checks how a transformer's layers mix positions, which comparing two meshes cannot show.

A layer that reads later tokens, that leaks between the examples of a packed row, or that forgets
the earlier tokens when decoding, is wrong in the same way on every mesh.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from meshformer.api.trainer import Trainer
from meshformer.config.groups import BatchConfig
from meshformer.config.options import Origin
from meshformer.decoding.feeds import Prompt
from meshformer.models.base import MtfModel
from meshformer.program import Batch, CacheShape
from meshformer.program.token_format import TokenFormat
from meshformer.verify.divergence import Difference, difference

# These settings turn off two intended dependencies between tokens: dropping at the experts'
# capacity, and the state that is carried between batches.
_INDEPENDENT_TOKENS = {
    "moe_capacity_factor_eval": 1e6,
    "moe_capacity_factor_second_level": 1e6,
    "stateful": False,
}
_DECODED_TOKENS = 4
# Noise of this deviation is added to the weights, since a weight that starts at zero would hide
# what its layer does.
_NOISE = 0.05


class Check(NamedTuple):
    """The result of one check. `fault` is the message for a difference that exceeds rounding."""

    kind: str
    difference: Difference
    fault: str


def _causality(trainer: Trainer, batch: Batch, other: Batch, logits: np.ndarray) -> Check:
    """Checks that the logits at a position depend only on the targets before it."""
    rows, length = batch["targets"].shape
    is_later = np.arange(length) >= np.linspace(length // 2, 0, rows, endpoint=False)[:, None]
    changed = np.where(is_later, other["targets"], batch["targets"])
    found = trainer.predict(batch | {"targets": changed}, verbose=0)
    must_stay = np.cumsum(is_later, 1) <= 1
    return Check(
        "causality",
        difference("logits", found[must_stay], logits[must_stay]),
        "A layer of the decoder reads later tokens: changing those changed earlier logits. Use "
        "context.shift or context.carry, which only look back.",
    )


def _packing(trainer: Trainer, batch: Batch) -> Check:
    """Checks that the second example of a packed row gets the same logits as it does alone."""
    rows, length = next(iter(batch.values())).shape
    # The position is odd so that the second example begins inside a device's part of the length.
    start = (length // 3) | 1
    segments = np.tile(np.where(np.arange(length) < start, 1, 2), (rows, 1))
    packed = trainer.predict(
        batch | {f"{side}_segmentation": segments for side in batch}, verbose=0
    )
    alone = trainer.predict({side: ids[:, start:] for side, ids in batch.items()}, verbose=0)
    return Check(
        "packing",
        difference("logits", packed[:, start:], alone),
        "A layer leaks between the examples of a packed row: an example's logits changed when "
        "another example came before it. Use context.shift or context.carry, which restart with "
        "each example.",
    )


def _decoding(trainer: Trainer, model: TokenFormat, batch: Batch, logits: np.ndarray) -> Check:
    """Checks that decoding from the cache gives the `logits` of a pass over the whole text.

    Half of the rows decode from their start, and the others across the middle of the length.
    """
    rows, length = batch["targets"].shape
    texts = [[model.problem.start_id, *row] for row in batch["targets"].tolist()]
    inputs = batch["inputs"].tolist() if model.has_encoder else [None] * rows
    read = [max(1, length // 2 - 1) if row % 2 else 1 for row in range(rows)]
    input_length = length if model.has_encoder else 0
    cache = trainer.generator.session.cache(CacheShape(rows, input_length, length))
    prompts = {row: Prompt(texts[row][: read[row]], inputs[row]) for row in range(rows)}
    cache.read(prompts)
    found, wanted = [], []
    steps = range(min(_DECODED_TOKENS, length + 1 - max(read)))
    for step in steps:
        known = {row: texts[row][: read[row] + step] for row in range(rows)}
        found.append(cache.logits(known)[:, 0])
        wanted.append(logits[range(rows), np.add(read, step - 1)])
    if trainer.model.programs.reads_in_parts(cache.shape):
        # Decode the same tokens again in one step. The prompts are read again first, since a
        # recurrent state cannot go back.
        cache.read(prompts)
        found += list(cache.logits(known, len(steps)).swapaxes(0, 1))
        wanted *= 2
    return Check(
        "decoding",
        difference("logits", np.stack(found), np.stack(wanted)),
        "Decoding from the cache gives other logits than a pass over the whole text. A layer that "
        "mixes positions must use context.shift or context.carry, or keep what it needs in "
        "context.cache.",
    )


def check_positions(trained: Trainer, random: np.random.Generator) -> Iterator[Check]:
    """Yields the checks of causality, decoding and packing, run on the trainer's own mesh.

    A model that does not predict tokens has nothing to check.
    """
    model, length = trained.model.transformer, trained.hparams[BatchConfig].max_length
    if not model or model.has_task_head or length < 4:
        return
    hparams = trained.hparams.copy().assign(Origin.DERIVED, **_INDEPENDENT_TOKENS)
    trainer = Trainer(hparams, seed=trained.seed, model=cast(type[MtfModel], type(model)))
    weights = trained.get_weights().items()
    trainer.set_weights({name: x + random.normal(0, _NOISE, x.shape) for name, x in weights})
    shape, sizes = (2 * trainer.model.shapes.row_multiple, length), model.problem.vocab_size
    ids = {
        side: [n for n in range(sizes[side]) if n != model.problem.pad_id] for side in model.sides
    }
    batch, other = ({side: random.choice(x, shape) for side, x in ids.items()} for _ in range(2))
    if model.task.generates:
        logits = trainer.predict(batch, verbose=0)
        yield _causality(trainer, batch, other, logits)
        yield _decoding(trainer, model, batch, logits)
    yield _packing(trainer, batch)
