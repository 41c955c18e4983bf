import functools

import pytest

from tests.interop.pretrained import CONFIGS, write_model


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The folder of a tiny model, by its name."""
    root = tmp_path_factory.mktemp("models")

    @functools.cache
    def folder(name):
        dtype = "bfloat16" if name in ("llama_tied", "gemma3") else "float32"
        size = "20KB" if name == "llama" else "1GB"
        write_model(root / name, CONFIGS[name], dtype, max_shard_size=size)
        return root / name

    return folder
