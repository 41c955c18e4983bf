"""Tensors of theirs that hold several weights of ours, and the forms in which files come."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import meshformer as mf
from meshformer.config.mesh import whole_region
from meshformer.interop.huggingface import files
from meshformer.interop.huggingface.mappings import (
    HEADS_BY_MODEL,
    TRANSPOSED,
    WeightMapping,
    cuts,
    joined,
)
from meshformer.interop.loading import open_source
from tests.interop.family_checks import contents
from tests.interop.pretrained import GROUPED, write_model
from tests.interop.test_quantised_files import regions

# Their tensor's shape, its cuts, the axes, and how plain NumPy makes each of our weights from it.
FUSED = {
    "concatenated": ((9, 4), cuts(0, 5, 2, 2), TRANSPOSED, lambda x: np.split(x.T, [5, 7], 1)),
    "experts": (
        (3, 8, 5),
        cuts(1, 4, 4),
        ((0,), (2,), (1,)),
        lambda x: np.split(x.swapaxes(1, 2), 2, 2),
    ),
    "interleaved": (
        (3, 5, 8),
        cuts(2, 1, 1),
        ((0,), (1,), (2,)),
        lambda x: [x[..., ::2], x[..., 1::2]],
    ),
    "within heads": (
        (20, 6),
        cuts(0, 3, 2),
        HEADS_BY_MODEL,
        lambda x: np.split(x.reshape(4, 5, 6).swapaxes(1, 2), [3], 2),
    ),
    "an axis of one": (
        (12, 1, 4),
        cuts(0, 4, 8),
        ((0, 1), (), (2,)),
        lambda x: [x[:4].reshape(2, 2, 4), x[4:].reshape(4, 2, 4)],
    ),
}


@pytest.mark.parametrize(("shape", "parts", "axes", "split"), FUSED.values(), ids=FUSED)
def test_any_region_of_a_share_is_read_and_the_shares_join_again(shape, parts, axes, split):
    tensor, shares = np.random.default_rng(0).random(shape, np.float32), []
    for cut, weight in zip(parts, split(tensor), strict=True):
        mapping = WeightMapping("theirs", "ours", axes, cut=cut)
        assert mapping.their_shape(weight.shape) == shape
        for region in [whole_region(weight.shape), *regions(weight.shape)]:
            values = np.zeros_like(weight[region])
            mapping.put(values, region, weight.shape, tensor.__getitem__)
            assert np.array_equal(values, weight[region])
        shares.append((cut, mapping.take(weight.shape, weight.__getitem__)))
    assert np.array_equal(joined(shape, shares), tensor)


def test_a_device_reads_only_its_heads_of_a_fused_tensor():
    boxes, keys = [], WeightMapping("qkv", "k", HEADS_BY_MODEL, cut=cuts(0, 24, 12, 12)[1])

    def read(box):
        boxes.append(box)
        return np.zeros((48, 5))[box]

    keys.put(np.zeros((2, 5, 3)), np.s_[2:4, 0:5, 0:3], (4, 5, 3), read)
    assert boxes == [np.s_[30:36, 0:5]]


def test_stacked_experts_are_exported_as_single_ones_of_the_same_type(tmp_path):
    config = GROUPED | {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": 10}
    write_model(tmp_path / "single", config, "bfloat16")
    write_model(tmp_path / "stacked", config, "bfloat16", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in files.Tensors(tmp_path / "stacked").shapes
    mf.export(tmp_path / "stacked", tmp_path / "out", format="huggingface")
    assert contents(tmp_path / "out") == contents(tmp_path / "single")


def test_the_shards_that_the_index_names_are_downloaded(pretrained, tmp_path, monkeypatch):
    """Qwen3.5 names its shards as below. Other files of a repository may be as large."""
    hub, shard = tmp_path / "hub", "model.safetensors-00001-of-00001.safetensors"
    shutil.copytree(pretrained("gpt2"), hub)
    names = safetensors.numpy.load_file((hub / files.WEIGHTS_FILE).rename(hub / shard))
    (hub / files.INDEX_FILE).write_text(json.dumps({"weight_map": dict.fromkeys(names, shard)}))
    (hub / "consolidated.safetensors").write_text("")
    (cache := tmp_path / "cache").mkdir()

    def download(name, allow_patterns, **_):
        for path in (path for pattern in allow_patterns for path in hub.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert open_source("owner/model").fingerprint() == open_source(pretrained("gpt2")).fingerprint()
    assert not (cache / "consolidated.safetensors").exists()
