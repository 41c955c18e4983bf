"""What a family of Hugging Face models is to us: hparams, and a table of weights."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from meshformer.config.errors import MeshformerError, either
from meshformer.config.hparams import MAX_LAYERS, HParams
from meshformer.interop.huggingface.mappings import MATRIX, WeightMapping

Config = dict[str, Any]

OUTPUT_TABLE = "lm_head.weight"
# Options of ours that no family has.
_PLAIN = {
    "extra_logit": False,
    "decoder_type": "autoregressive",
    **dict.fromkeys(["shared_kv", "encoder_shared_kv", "decoder_shared_kv"], False),
    **{f"{s}_num_{n}": 0 for s in ("encoder", "decoder") for n in ("heads", "memory_heads")},
}


class Family:
    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # What transformers assumes where config.json is silent.
    defaults: ClassVar[Config]
    # Options of theirs that we have only one way.
    fixed: ClassVar[Config] = {}
    # Their keys that are simply hparams of ours, and the hparams that all of the family share.
    renamed: ClassVar[dict[str, str]]
    shared: ClassVar[dict[str, Any]]
    # The key that names the activation, and ours for each of its values.
    activation_key: ClassVar[str]
    activations: ClassVar[dict[str, str]]
    # The embedding's name, and others under which a file may repeat it.
    embedding: ClassVar[str]
    copies: ClassVar[tuple[str, ...]] = ()
    # Tensors that hold no weight which transformers uses.
    unused: ClassVar[str]
    # Files of the bare model lack this before each name.
    prefix: ClassVar[str] = ""

    def derived_hparams(self, config: Config) -> dict[str, Any]:
        raise NotImplementedError

    def derived_config(self, hparams: HParams) -> Config:
        raise NotImplementedError

    def mappings(self, hparams: HParams) -> Iterator[WeightMapping]:
        """All but those of the vocabulary's tables."""
        raise NotImplementedError

    def all_mappings(
        self, hparams: HParams, vocab_size: int, tied: bool
    ) -> Iterator[WeightMapping]:
        """`tied` says that their files hold no output table."""
        yield WeightMapping(self.embedding, "targets_embedding", MATRIX, rows=vocab_size)
        if not tied:
            table = (
                "targets_embedding" if hparams.shared_embedding_and_softmax_weights else "softmax"
            )
            yield WeightMapping(OUTPUT_TABLE, table, MATRIX, rows=vocab_size)
        yield from self.mappings(hparams)

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The hparams that a config.json settles."""
        config = {**self.defaults, **self.fixed, **given}
        supported = {name: [value] for name, value in self.fixed.items()}
        supported |= {self.activation_key: list(self.activations), "quantization_config": [None]}
        for name, choices in supported.items():
            if config.get(name) not in choices:
                raise self.refusal(name, config[name], f"only {either(choices)} is")
        try:
            values = {
                **_PLAIN,
                "activation": self.activations[config[self.activation_key]],
                "shared_embedding_and_softmax_weights": bool(config["tie_word_embeddings"]),
                **self.shared,
                **{ours: config[theirs] for theirs, ours in self.renamed.items()},
                **self.derived_hparams(config),
            }
        except (TypeError, AttributeError, ZeroDivisionError) as error:
            raise MeshformerError(f"config.json has a value of the wrong kind: {error}.") from error
        HParams().update(**values)
        return values

    def write(self, hparams: HParams) -> Config:
        """The nearest config.json. It is right only if `read` gives the hparams back."""
        names = (name for name, ours in self.activations.items() if ours == hparams.activation)
        return {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            self.activation_key: next(names, self.defaults[self.activation_key]),
            "tie_word_embeddings": hparams.shared_embedding_and_softmax_weights,
            **{theirs: getattr(hparams, ours) for theirs, ours in self.renamed.items()},
            **self.derived_config(hparams),
        }

    def refusal(self, name: str, value: Any, rest: str) -> MeshformerError:
        return MeshformerError(f"{self.model_type} with {name}={value} is not supported: {rest}.")

    def blocks(self, layers: list[str], count: int) -> list[str]:
        if not 0 <= count * len(layers) <= MAX_LAYERS:
            raise self.refusal("blocks", count, f"the limit is {MAX_LAYERS:,} layers")
        return layers * count
