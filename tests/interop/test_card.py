"""The model card of an export."""

import json
import re
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import meshformer as mf
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.errors import MeshformerError
from meshformer.interop.huggingface.export import Exporter
from tests.helpers import assert_close, metrics
from tests.hub_server import Hub
from tests.interop.pretrained import batch_for, their_logits, theirs

COMMIT = "c0ffee" + "0" * 34
QUICK = {"train_steps": 2, "eval_steps": 1, "log_step_count_steps": 1}
TEXTS = "".join(json.dumps({"text": f"one two three {n}"}) + "\n" for n in range(12))


def exported(run, folder, format, **flags):
    mf.export(run, folder, format=format, **flags)
    return (folder / "README.md").read_text()


def blocks(card, language):
    return [x.content for x in MarkdownIt().parse(card) if x.type == "fence" and x.info == language]


def loaded(card, base=None):
    """The model that the card's own code gives, in the folder above the export."""
    (code,), names = blocks(card, "python"), {}
    code = re.sub(r"'(BASE_MODEL|ada/base)'", repr(str(base)), code)
    exec(code, names)
    return names["model"].eval()


@pytest.fixture(scope="module")
def run(pretrained, tmp_path_factory):
    """LoRA on a model from the hub's cache and a data set of the hub, with a change at step 2."""
    home, hub = tmp_path_factory.mktemp("private"), Hub()
    base = shutil.copytree(pretrained("gpt2"), home / f"models--ada--base/snapshots/{COMMIT}")
    hub.push("ada/notes", {"train.jsonl": TEXTS, "test.jsonl": TEXTS.replace("one", "two")})
    with pytest.MonkeyPatch.context() as patch:
        hub.connect(patch)
        flags = {"train_data": "hf://datasets/ada/notes", "tmp_dir": home / "downloads", **QUICK}
        hparams = "lora_rank=2,batch_size=2,learning_rate=0.01"
        mf.train(home / "run", warm_start_from=base, hparams=hparams, **flags)
        mf.train(home / "run", train_steps=3, hparams="learning_rate=0.02")
    hub.stop()
    return home / "run"


def test_it_tells_what_was_trained_and_how_to_load_it(run, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole, adapter = (exported(run, tmp_path / x, x) for x in ("huggingface", "peft"))
    for text, library, relation in (
        (whole, "transformers", "finetune"),
        (adapter, "peft", "adapter"),
    ):
        data = ModelCard(text).data
        assert (data.library_name, data.base_model_relation) == (library, relation)
        assert (data.base_model, data.datasets) == ("ada/base", ["ada/notes"])
        assert data.pipeline_tag == "text-generation" and "language_model" in data.tags
        loss = next(x for x in data.eval_results if x.metric_type == "loss")
        assert loss.metric_value == round(metrics(run, "eval")[3], 4)
        assert loss.dataset_name == "ada/notes:test" and COMMIT in text
        settings = yaml.safe_load(blocks(text, "yaml")[0])
        assert (settings["lora_rank"], settings["learning_rate"]) == (2, 0.02)
        assert "Up to step 2, `learning_rate` was 0.01." in text
        assert "private" not in text and str(tmp_path) not in text
    batch = batch_for(merged := loaded(whole))
    assert_close(
        their_logits(loaded(adapter, pretrained("gpt2")), batch), their_logits(merged, batch)
    )


def test_an_earlier_step_has_its_own_settings_and_results(run, tmp_path):
    card = exported(run, tmp_path / "out", "peft", checkpoint_step=2)
    assert yaml.safe_load(blocks(card, "yaml")[0])["learning_rate"] == 0.01
    assert f"| `loss` | {round(metrics(run, 'eval')[2], 4):g} |" in card and "step 3" not in card


def test_an_evaluators_results_on_other_data_are_not_the_runs(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    RunFolder(copy).append_metrics(3, "eval", {"loss": 0.125, "evaluation": "of other data"})
    card = exported(copy, tmp_path / "out", "peft")
    assert f"| `loss` | {round(metrics(run, 'eval')[3], 4):g} |" in card


def test_a_split_that_was_trained_on_is_not_called_the_evaluation_data(run, tmp_path):
    copy, data = shutil.copytree(run, tmp_path / "run"), "hf://datasets/ada/notes"
    settings = json.loads((copy / "hparams.json").read_text())
    settings["run"]["flags"] |= {"train_data": [data, f"{data}:test"], "data_weights": "1,1"}
    (copy / "hparams.json").write_text(json.dumps(settings))
    card = exported(copy, tmp_path / "out", "peft")
    assert "Evaluation data: held out" in card and "model-index" not in card


def test_a_users_readme_is_never_replaced(pretrained, tmp_path, monkeypatch):
    own, write = tmp_path / "README.md", Exporter.write_model
    own.write_text("Mine.")
    with pytest.raises(MeshformerError, match="is not empty"):
        mf.export(pretrained("gpt2"), tmp_path, format="huggingface")
    assert own.read_text() == "Mine."
    own.unlink()
    monkeypatch.setattr(Exporter, "write_model", lambda *x: own.write_text("Mine.") and write(*x))
    assert exported(pretrained("gpt2"), tmp_path, "huggingface") == "Mine."


def test_a_users_text_stays_text_and_local_paths_stay_here(pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = ["<script>alert(1)</script>", "a\n```\n---\n# b | 'c' ![x](y)"]
    rows = (json.dumps({"text": f"one {n}", "<b>": labels[n % 2]}) + "\n" for n in range(8))
    (data := tmp_path / "`<img src=x>` ![a](b)\n# c.jsonl").write_text("".join(rows))
    flags = {"warm_start_from": pretrained("gpt2"), "train_data": data, "label_column": "<b>"}
    trainer = mf.train("run", hparams="lora_rank=2,batch_size=2", **flags, **QUICK)
    card = exported("run", tmp_path / "<i>'out`", "peft")

    assert ModelCard(card).data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    tags = set(re.findall(r"<(\w+)", MarkdownIt().render(ModelCard(card).text)))
    assert tags == {"h1", "h2", "p", "pre", "code", "ul", "li"} and card.count("\n# ") == 1
    assert yaml.safe_load(blocks(card, "yaml")[0])["class_labels"] == trainer.hparams.class_labels
    assert str(tmp_path.parent) not in card and "the local model `gpt2`" in card
    assert set(loaded(card, pretrained("gpt2")).config.id2label.values()) == set(labels)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "bert", "bert_bare", "roberta_classifier", "llama"])
def test_a_converted_model_loads_as_its_card_says(pretrained, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    card = exported(pretrained(name), tmp_path / "out", "huggingface")
    assert f"converted from the local model `{name}`" in card and "## Training" not in card
    expected = type(theirs(pretrained(name))).__name__.replace("PreTraining", "MaskedLM")
    assert type(loaded(card)).__name__ == expected
