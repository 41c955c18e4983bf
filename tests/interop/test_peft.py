"""LoRA, with peft as the judge."""

import json

import numpy as np
import pytest

import meshformer as mf
from tests.helpers import assert_close, assert_identical
from tests.interop.pretrained import SPLIT, batch_for, their_logits, their_outputs, theirs

NO_DROPOUT = "layer_prepostprocess_dropout=0,attention_dropout=0,relu_dropout=0"
# With Adam's usual epsilon, a gradient that is mere rounding would move its weight a full step.
RATE, EPSILON = 0.01, 1e-4


def adapter(base, folder, **config):
    """One whose B is not zero, so that every matrix has a gradient from the first step."""
    import peft
    import torch

    torch.manual_seed(1)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **config)
    model = peft.get_peft_model(theirs(base), config).eval()
    model.save_pretrained(folder)
    return model


def their_losses(model, batch, labels):
    import torch

    weights, losses = [x for x in model.parameters() if x.requires_grad], []
    optimizer = torch.optim.AdamW(weights, RATE, eps=EPSILON, weight_decay=0)
    for _ in range(5):
        logits = their_outputs(model, batch).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2), torch.tensor(labels).flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


@pytest.mark.parametrize(
    ("name", "mesh", "config"),
    [
        ("qwen3", f"{SPLIT},mesh_impl=xla", {"target_modules": "all-linear", "use_rslora": True}),
        ("gpt2", SPLIT, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("t5", f"{SPLIT},mesh_impl=placement,max_length=16", {}),
        ("bert_classifier", "", {"task_type": "SEQ_CLS"}),
    ],
)
def test_five_steps_give_pefts_losses_and_the_result_goes_back(
    pretrained, cli, tmp_path, name, mesh, config
):
    import peft

    model = adapter(pretrained(name), tmp_path / "start", **config)
    batch, extra = batch_for(model), {}
    hparams = f"{mesh},{NO_DROPOUT},learning_rate_constant={RATE},batch_size=3"
    hparams += f",optimizer_adam_epsilon={EPSILON}"
    if "task_type" in config:
        hparams, extra = f"{hparams},classifier_dropout=0", {"targets": np.array([2, 0, 1])}
    trainer = mf.load(tmp_path / "start", hparams.lstrip(","))
    ours = np.array([trainer.train_on_batch(batch | extra)["loss"] for _ in range(5)])
    assert_close(ours, their_losses(model, batch, (batch | extra)["targets"]))
    assert ours[-1] < ours[0]

    trainer.save(tmp_path / "run")
    expected = trainer.predict(batch, verbose=0)
    for form in ("peft", "huggingface"):
        cli(
            "export",
            f"--output_dir={tmp_path}/run",
            f"--format={form}",
            f"--export_dir={tmp_path / form}",
        )
    assert_close(their_logits(theirs(tmp_path / "huggingface"), batch), expected)
    again = peft.PeftModel.from_pretrained(theirs(pretrained(name)), tmp_path / "peft").eval()
    assert_close(their_logits(again, batch), expected)
    assert_identical(mf.load(tmp_path / "peft").get_weights(), trainer.get_weights())


@pytest.mark.parametrize(("name", "targets"), [("gpt2", "k_proj"), ("llama_tied", "c_attn")])
def test_adapters_that_peft_has_no_place_for_still_merge(pretrained, tmp_path, name, targets):
    trainer = mf.load(pretrained(name), f"lora_rank=2,lora_targets=[{targets}]")
    weights = trainer.get_weights()
    trainer.set_weights(
        {n: x + 0.1 * n.endswith("lora_b") * np.indices(x.shape).sum(0) for n, x in weights.items()}
    )
    trainer.save(tmp_path / "run")
    with pytest.raises(mf.MeshformerError, match="peft has no place for"):
        mf.export(tmp_path / "run", tmp_path / "out", format="peft")
    mf.export(tmp_path / "run", tmp_path / "out", format="huggingface")
    batch = batch_for(model := theirs(tmp_path / "out"))
    assert_close(their_logits(model, batch), trainer.predict(batch, verbose=0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"base_model_name_or_path": "gone"}, "adapter for 'gone'"),
        ({"r": 4}, r"lora_A.weight is \[3, 16\] there and \[4, 16\]"),
    ],
)
def test_other_kinds_of_adapter_are_refused(pretrained, tmp_path, change, message):
    adapter(pretrained("llama_tied"), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(mf.MeshformerError, match=message):
        mf.load(tmp_path)


def test_a_run_without_an_adapter_has_none_to_export(pretrained, tmp_path):
    with pytest.raises(mf.MeshformerError, match="trained without lora_rank"):
        mf.export(pretrained("gpt2"), tmp_path / "out", format="peft")
    assert not list(tmp_path.iterdir())
