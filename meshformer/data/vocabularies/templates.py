"""The chat template that --chat_template names, in the place of a vocabulary's own."""

from pathlib import Path

from meshformer.data.readers.hub import (
    HUB_NAME,
    download_files,
)
from meshformer.data.readers.lines import read_text
from meshformer.data.vocabularies.base import TEMPLATES, Vocabulary
from meshformer.data.vocabularies.chat import Chat
from meshformer.data.vocabularies.kinds import load_vocabulary
from meshformer.data.vocabularies.special_ids import TEMPLATE_FILES, templates_in
from meshformer.errors import MeshformerError
from meshformer.io.files import as_path


def read_templates(name: str) -> dict[str, str | None]:
    """The templates of a Jinja file, a model's folder, a run's folder or a model on the hub."""
    path = as_path(name)
    if path.is_dir() and (vocabulary := load_vocabulary(path)):
        found = {key: getattr(vocabulary, key) for key in TEMPLATES}
    elif path.is_dir():
        found = templates_in(path)
    elif path.is_file():
        found = {"chat_template": "".join(read_text(path)), "tool_template": None}
    elif HUB_NAME.fullmatch(name) and not name.endswith(".jinja"):
        found = templates_in(_downloaded(name))
    else:
        raise MeshformerError(
            f"--chat_template={name} does not exist. Name a Jinja file, the folder of a model or a "
            "run, or a model on the hub."
        )
    if path.suffix == ".json" or "messages" not in (found["chat_template"] or ""):
        raise MeshformerError(
            f"--chat_template={name} holds no chat template. Name a Jinja file that writes the "
            "`messages`, or a chat model."
        )
    return found


def _downloaded(name: str) -> Path:
    files = ["tokenizer_config.json", *TEMPLATE_FILES.values()]
    return download_files(name, files, f"--chat_template={name} is not a local file, and")


def with_chat_template(vocabulary: Vocabulary, name: str | None) -> Vocabulary:
    """The vocabulary with the templates that `name` holds, or as it is without a name."""
    if not name:
        return vocabulary
    vocabulary = vocabulary.with_templates(**read_templates(name))
    if not Chat(vocabulary).end_of_answer():
        raise MeshformerError(
            f"--chat_template={name} ends an answer with no special token of this vocabulary, so "
            "the model would not learn to stop. Write {{ eos_token }} after each answer."
        )
    return vocabulary
