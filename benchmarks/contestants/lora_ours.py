"""The same LoRA step in meshformer, from peft's adapter."""

import jax  # noqa: F401  As with the others, what its libraries take is not counted.

from benchmarks import lora
from meshformer import MtfTransformer, load  # noqa: F401


def make(adapter: str, hparams: str):
    sizes = f"batch_size={lora.ROWS},max_length={lora.LENGTH},learning_rate_constant={lora.RATE}"
    trainer, batch = load(adapter, f"{sizes},{hparams}"), {"targets": lora.ids()[:, 1:]}
    return lambda: trainer.train_on_batch(batch)["loss"]
