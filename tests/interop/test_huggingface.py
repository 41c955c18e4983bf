"""Imports from and exports to Hugging Face, with transformers as the judge."""

import collections
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import meshformer as mf
from meshformer.data import ByteVocabulary, TokenizerVocabulary
from meshformer.interop.huggingface import files
from meshformer.interop.loading import open_source
from tests.helpers import assert_close, assert_identical, metrics, overrides, tiny_trainer

SIZE = 300
SPLIT = "mesh_shape=all:2,layout=heads:all;d_ff:all;vocab:all"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 24,
    "bos_token_id": 5,
    "eos_token_id": 1,
}
T5 = {
    "model_type": "t5",
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_decoder_layers": 1,
    "num_heads": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 10,
    "decoder_start_token_id": 0,
}
CONFIGS = {
    "gpt2": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 24}
    | {"bos_token_id": 1, "eos_token_id": 1},
    "llama": LLAMA | {"num_key_value_heads": 2, "head_dim": 6, "rope_theta": 500.0},
    "llama_tied": LLAMA | {"tie_word_embeddings": True},
    "t5": T5,
    "t5_gated": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


def model_class(config):
    import transformers

    seq2seq = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def theirs(source):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(source)
    return model_class(config).from_pretrained(source, dtype=torch.float32).eval()


def their_logits(model, batch):
    import torch

    config, targets = model.config, batch["targets"]
    start = config.decoder_start_token_id if config.is_encoder_decoder else config.bos_token_id
    shifted = torch.tensor(np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=start))
    with torch.no_grad():
        if not config.is_encoder_decoder:
            return model(shifted).logits.numpy()
        inputs = torch.tensor(batch["inputs"])
        return model(inputs, inputs != 0, decoder_input_ids=shifted).logits.numpy()


def their_greedy(model, ids, count):
    import torch

    prompt = torch.tensor([ids])
    mask = torch.ones_like(prompt)
    output = model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()


def batch_for(model):
    inputs, targets = np.random.default_rng(0).integers(2, 258, (2, 3, 14))
    inputs[1, 9:], targets[0, 3] = 0, 0
    return {"targets": targets} | ({"inputs": inputs} if model.config.is_encoder_decoder else {})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Random models as transformers saves them, with norms and biases that are random too."""
    import torch
    import transformers

    root = tmp_path_factory.mktemp("models")
    vocabulary = TokenizerVocabulary.learn_bpe(["one two three"] * 3, 262)
    for name, values in CONFIGS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(vocab_size=SIZE, **values)
        model = model_class(config).from_config(config)
        for weight in model.parameters():
            weight.data += 0.3 * torch.randn_like(weight)
        model = model.to(torch.bfloat16) if name == "llama_tied" else model
        model.save_pretrained(root / name, max_shard_size="20KB" if name == "llama" else "1GB")
        (root / name / "tokenizer.json").write_text(vocabulary.definition)
    assert (root / "llama" / files.INDEX_FILE).exists()
    return root


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("gpt2", SPLIT),
        ("llama", f"{SPLIT},mesh_impl=placement"),
        ("llama_tied", ""),
        ("t5", f"{SPLIT},max_length=32"),
        ("t5_gated", "max_length=32"),
    ],
)
def test_logits_greedy_ids_and_the_way_back(folders, cli, tmp_path, name, mesh):
    model, trainer = theirs(folders / name), mf.load(folders / name, mesh)
    batch = batch_for(model)
    expected = their_logits(model, batch)
    assert_close(trainer.predict(batch, verbose=0), expected, 1e-4)
    ids = trainer.generate([[7, 20, 9, 30]], max_new_tokens=6)
    assert ids[0].tolist() == their_greedy(model, [7, 20, 9, 30], 6)

    cli(
        "export",
        f"--output_dir={folders / name}",
        "--format=huggingface",
        f"--export_dir={tmp_path}",
    )
    assert_identical(their_logits(theirs(tmp_path), batch), expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_device_reads_only_its_slices(folders, name, monkeypatch):
    whole = mf.load(folders / name).get_weights()
    read, sizes = files.Tensors.read, collections.defaultdict(list)

    def recorded(tensors, key, region):
        sizes[tensors.shapes[key]].append((part := read(tensors, key, region)).size)
        return part

    source = open_source(folders / name)
    trainer = source.trainer("mesh_shape=a:2;b:2,layout=heads:a;d_ff:a;vocab:a;d_model:b")
    monkeypatch.setattr(files.Tensors, "read", recorded)
    source.restore(trainer)
    assert_identical(trainer.get_weights(), whole)
    tables = [shape for shape in sizes if shape[0] == SIZE]
    assert tables and all(max(sizes[shape]) <= np.prod(shape) / 2 for shape in tables)


def test_id_zero_is_a_token_unless_the_segmentation_says_otherwise(folders):
    trainer, targets = mf.load(folders / "gpt2", "max_length=8"), np.array([[4, 0, 9, 0, 0]])
    assert trainer.evaluate({"targets": targets}, verbose=0)["tokens"] == 5
    batch = {"targets": targets, "targets_segmentation": np.array([[1, 1, 1, 0, 0]])}
    assert trainer.evaluate(batch, verbose=0)["tokens"] == 3
    with pytest.raises(mf.MeshformerError, match="has learned only 24 positions"):
        mf.load(folders / "gpt2", "max_length=25")


def test_one_command_fine_tunes_and_the_result_exports(folders, cli, tmp_path):
    (tmp_path / "pairs.tsv").write_text("one two\tthree\nthree\ttwo one\n" * 20)
    flags = f"--train_data={tmp_path}/pairs.tsv", f"--output_dir={tmp_path}/run", "--train_steps=6"
    hparams = "--hparams=mesh_shape=all:2,layout=heads:all;d_ff:all,learning_rate_constant=0.01"
    cli("train", f"--warm_start_from={folders}/t5", *flags, hparams, "--local_eval_frequency=3")
    losses = metrics(tmp_path / "run", "eval")
    assert losses[6] < losses[3]

    cli("export", flags[1], "--format=huggingface", f"--export_dir={tmp_path}/out")
    model, trainer = theirs(tmp_path / "out"), mf.load(tmp_path / "run", "mesh_shape=")
    batch = batch_for(model)
    assert_close(their_logits(model, batch), trainer.predict(batch, verbose=0), 1e-4)


def test_a_model_trained_here_exports_as_llama(cli, tmp_path, monkeypatch):
    import transformers

    name = next(name for name in dir(mf.hparams) if name.startswith("meshformer_lm_"))
    tiny = overrides(decoder_layers=["att", "drd"], max_length=16, num_memory_heads=2)
    hparams = mf.get_hparams(name, tiny).update(mesh_shape="", activation_dtype="float32")
    trainer = mf.Trainer(hparams, vocabulary=ByteVocabulary())
    trainer.save(tmp_path / "run")
    flags = "export", f"--output_dir={tmp_path}/run", "--format=huggingface"
    monkeypatch.setattr(files, "SHARD_BYTES", 10_000)
    cli(*flags, f"--export_dir={tmp_path}/out")
    assert (tmp_path / "out" / files.INDEX_FILE).exists()
    model = theirs(tmp_path / "out")
    batch = batch_for(model)
    assert model.config.vocab_size == 258
    assert_close(their_logits(model, batch), trainer.predict(batch, verbose=0), 1e-4)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "Grüße, 日本\n"
    assert tokenizer.encode(text) == [0, *trainer.vocabulary.encode(text)]
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text

    assert "is not empty" in cli(*flags, f"--export_dir={tmp_path}/out", status=2).err
    cli(*flags, f"--export_dir={tmp_path}/half", "--hparams=master_dtype=bfloat16")
    tensors = files.Tensors(*files.weight_files(tmp_path / "half"))
    assert {tensors.read(name, np.s_[:1]).dtype.name for name in tensors.shapes} == {"bfloat16"}


def test_an_export_that_would_differ_is_refused(cli, tmp_path):
    tiny_trainer().save(tmp_path / "run")
    flags = f"--output_dir={tmp_path}/run", f"--export_dir={tmp_path}/out"
    error = cli("export", "--format=huggingface", *flags, status=2).err
    assert "position_encoding=learned (it has relative)" in error
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt2", {"model_type": "opt"}, "architecture opt is not supported"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "activation_function=mish"),
        ("gpt2", {"n_head": "four"}, "wrong kind"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling=.*llama3"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("t5", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_unsupported_options_are_refused_by_name(folders, tmp_path, name, change, message):
    config = json.loads((folders / name / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(mf.MeshformerError, match=message):
        mf.load(tmp_path)


def test_weights_that_do_not_fit_are_named(folders, tmp_path):
    path = shutil.copytree(folders / "gpt2", tmp_path / "model") / files.WEIGHTS_FILE
    tensors = safetensors.numpy.load_file(path)
    tensors["transformer.mine"] = tensors.pop("transformer.ln_f.bias")
    tensors["transformer.wpe.weight"] = np.zeros((3, 16), np.float32)
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(mf.MeshformerError) as error:
        mf.load(path.parent)
    assert "transformer.ln_f.bias is missing" in str(error.value)
    assert "transformer.mine is not in the model" in str(error.value)
    assert "wpe.weight is [3, 16] there and [24, 16] in the model" in str(error.value)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(mf.MeshformerError, match=r"cannot read .*model\.safetensors"):
        mf.load(path.parent)


def test_a_real_model_by_its_hub_name():
    import transformers
    from huggingface_hub import errors, hf_hub_download

    name, text = "google-t5/t5-small", "translate English to German: The house is small."
    try:
        hf_hub_download(name, files.CONFIG_FILE)
    except errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    trainer, model = mf.load(name, "max_length=32,batch_size=3"), theirs(name)
    batch, tokenizer = batch_for(model), transformers.AutoTokenizer.from_pretrained(name)
    assert_close(trainer.predict(batch, verbose=0), their_logits(model, batch), 1e-4)
    ids = their_greedy(model, tokenizer.encode(text), 20)
    assert trainer.generate(text) == tokenizer.decode(ids, skip_special_tokens=True)
