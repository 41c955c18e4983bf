import json

import numpy as np
import pytest

import meshformer as mf
from meshformer.backends import peaks
from tests.helpers import IMPLS, LM, assert_close, make_batch, tiny_trainer


@pytest.mark.parametrize(
    "kind, dtype, teraflops",
    [
        ("NVIDIA H200 device", "bfloat16", 989),
        ("NVIDIA H100 PCIe device", "bfloat16", 756),
        ("NVIDIA H100 80GB HBM3 device", "float32", 67),
        ("NVIDIA L4 device", "float16", 121),
        ("NVIDIA RTX A1000 device", "bfloat16", None),
    ],
)
def test_an_accelerators_peak_is_its_makers_figure(kind, dtype, teraflops):
    assert peaks.accelerator_peak(kind, dtype) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize("mesh_impl", IMPLS)
def test_a_cpus_peak_is_the_rate_of_the_back_ends_own_product(mesh_impl, monkeypatch, tmp_path):
    products = []

    def repeat(run, **_):
        products.extend(run())
        return [4.0, 2.0]

    monkeypatch.setattr(peaks, "_cpu_peaks", {})
    monkeypatch.setattr(peaks.timeit, "repeat", repeat)
    trainer = tiny_trainer("all:2", "batch:all", mesh_impl, **LM)
    batch = {"targets": make_batch()["targets"]}
    trainer.fit([batch], verbose=0, callbacks=[mf.callbacks.MetricsLog(tmp_path)])
    assert_close(np.asarray(products[0]), np.full((1024, 1024), 1024))
    logged = json.loads((tmp_path / "metrics.jsonl").read_text())
    flops, share = (logged[name] for name in ("flops_per_second", "share_of_peak"))
    assert share == pytest.approx(flops / (len(products) * 2 * 1024**3 / 2.0))
    assert peaks.mesh_peak(trainer.backend, "bfloat16") is None
