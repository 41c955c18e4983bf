"""A new run from the mean of another's last checkpoints."""

from pathlib import Path

from meshformer.checkpoint.averaging import write_average
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config.errors import MeshformerError, check_count
from meshformer.data import load_vocabulary


def average(model_dir: str | Path, output_dir: str | Path, n: int = 8) -> list[int]:
    """`meshformer average`, of the newest `n`. Gives their steps."""
    check_count("n", n)
    source, result = RunFolder(model_dir), RunFolder(output_dir)
    settings, steps = source.read_settings(), source.checkpoints.steps()[-n:]
    if not steps:
        raise MeshformerError(f"there is no checkpoint in {source.path} yet.")
    if result.exists():
        raise MeshformerError(f"{result.path} holds a run already. Name a new --output_dir.")
    checkpoints = [source.checkpoints.open(step) for step in steps]
    with result.locked():
        write_average(checkpoints, result.checkpoints)
        if vocabulary := load_vocabulary(source.path):
            vocabulary.save(result.path)
        result.write_settings(settings)
    return steps
