"""The search for the fastest layout that fits."""

import json
import re
import shlex

import pytest

import meshformer as mf
from meshformer import planning
from meshformer.compat import mtf, tf
from tests.helpers import overrides, tiny_hparams
from tests.planning.models import A100, MIDDLING, TINY_SET, Product, lm_hparams, plan_of


def test_over_slow_links_the_search_chooses_a_pipeline():
    values = MIDDLING | {"decoder_layers": ["drd"] * 8, "batch_size": 64, "max_length": 63}
    values["d_ff"] = 32768
    apart = A100.overridden(devices_per_host=1, host_link=1e9)
    best = planning.rank_meshes(lm_hparams("", "", "xla", **values), mf.MtfTransformer, apart, 2)[0]
    assert best.choice.layout == "layers:stage" and best.choice.num_microbatches > 1


@pytest.mark.parametrize(("batch_size", "split"), [(2, "d_ff"), (2048, "batch")])
@pytest.mark.slow
def test_the_search_finds_what_tracing_every_layout_finds(batch_size, split):
    values = MIDDLING | {"batch_size": batch_size, "decoder_layers": ["drd"], "max_length": 63}
    hparams = lm_hparams("all:2", "", **values)
    best = planning.rank_layouts(hparams, mf.MtfTransformer, A100)[0]
    layouts = planning.legal_layouts(hparams, mf.MtfTransformer)
    assert {"", "batch:all", "d_ff:all", "d_model:all"} <= set(layouts)
    assert best.seconds == min(plan_of("all:2", layout, **values).seconds for layout in layouts)
    assert split in best.mesh.layout


def test_the_search_passes_over_a_split_that_an_operation_refuses():
    class Whole(Product):
        def mtf_model_fn(self, features, mesh):
            def fixed_rows(y):
                return tf.reshape(y, [4, -1]) + tf.zeros([4, y.shape[1]])

            y = super().mtf_model_fn(features, mesh)[0]
            return y, mtf.square(y) * mf.ops.local(fixed_rows, [y], y.shape.dims, y.dtype)

    hparams = tiny_hparams("all:2", "auto")
    assert "batch:all" in planning.legal_layouts(hparams, Whole)
    plans = planning.rank_layouts(hparams, Whole, A100)
    assert len(plans) > 1 and not any("batch" in plan.mesh.layout for plan in plans)


def test_the_search_saves_memory_where_it_must_and_its_string_can_be_pasted(cli):
    values = MIDDLING | {"decoder_layers": ["drd"], "max_length": 63}
    text = overrides(**values, batch_size=4096, mesh_shape="all:3")
    flags = "plan", TINY_SET, "--vocab_size=256", "--hardware=a100", "--memory_gb=0.5"
    out = cli(*flags, f"--hparams={text}", "--devices=4").out
    (pasted,) = shlex.split(out.splitlines()[-1])
    plan = json.loads(cli(*flags, pasted, "--json").out)
    assert (plan["devices"], plan["fits"]) == (4, True)
    assert plan["num_microbatches"] > 1
    assert f"{plan['parameters']:,}" in out


def test_when_nothing_fits_the_plan_says_what_is_missing_and_largest(cli):
    text = f"--hparams={overrides(**MIDDLING, mesh_shape='all:2', layout='auto')}"
    out = cli("plan", TINY_SET, text, "--vocab_size=40", "--memory_gb=0.01").out
    assert "Nothing fits" in out and "--hparams=" not in out
    largest = out.partition("MB is missing. The largest are: ")[2]
    assert re.match(r"MLP matrix \(.* of optimizer state\); ", largest) and "/" not in largest
