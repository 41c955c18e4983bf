"""A run's settings in a form that may leave the machine, for a model card or a tracker.

That form has no folder, user name or credential. A file keeps only its base name, while a model or
data set on the hub keeps its full name.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from meshformer.checkpoint.settings import RunSettings
from meshformer.config.data_config import COLUMN_FLAGS, FILE_FLAGS
from meshformer.data.readers.hub import HUB_NAME
from meshformer.data.readers.hub_repository import PREFIX
from meshformer.io.credentials import without_credentials

# The flags whose values may be paths.
_PATHS = (*FILE_FLAGS, "warm_start_from", "teacher", "reward", "vocab", "chat_template")
# The settings that are text, even where that looks like a path, as the label /Arts/Music does.
_TEXTS = (*COLUMN_FLAGS, "class_labels", "decode_hparams")
# The flags that say nothing about the model, and those that are given under another name.
_LEFT_OUT = ("data_dir", "tmp_dir", "t2t_usr_dir", "report_to", "hparams", "train_steps")
_SNAPSHOT = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})$")


def public_name(source: str) -> str:
    """A stored name of a model or of data, whose local paths are absolute, without its folders."""
    if source.startswith(PREFIX) or HUB_NAME.fullmatch(source):
        return source
    if snapshot := _SNAPSHOT.search(source):
        return "{}/{}@{}".format(*snapshot.groups())
    folder, name = os.path.split(without_credentials(source).rstrip("/"))
    homes = re.findall(r"/(?:home|Users)/([^/]+)", f"{folder}/{name}")
    for user in {*homes, os.path.basename(os.path.expanduser("~"))} - {"", "root"}:
        name = re.sub(rf"(?i)(?<![^\W_]){re.escape(user)}(?![^\W_])", "USER", name)
    return name


def public_settings(settings: RunSettings, step: int | None = None) -> dict[str, Any]:
    """A run's hparams and flags by name. With `step`, they are those that led to that step.

    A user's own hparams count only if they are numbers, since text there may be a key.
    """
    hparams = settings.hparams
    own = {name: x for name, x in hparams.own_values().items() if isinstance(x, int | float)}
    flags = {name: x for name, x in settings.config.stored().items() if name not in _LEFT_OUT}
    values = own | hparams.built_in_values()
    for change in reversed(settings.changes):
        if step is not None and change.step >= step:
            name = change.name.removeprefix("--")
            if name == change.name and name in values:
                values[name] = change.old
            elif name != change.name and name not in _LEFT_OUT:
                flags[name] = change.old
    flags = {name: x for name, x in flags.items() if x not in (None, (), [])}
    values |= flags | {"model": settings.model, "random_seed": settings.seed}
    return {
        name: x if name in _TEXTS else _public(x, name in _PATHS and name in flags)
        for name, x in values.items()
    }


def public_metrics(metrics: Mapping[str, Any], settings: RunSettings) -> dict[str, Any]:
    """The metrics without the folders that name the parts of a mixture, as in en/a.txt/loss.

    Where files have the same name, each gets its place among its flag's values: a.txt 2/loss.
    """
    flags = [settings.config.train_data, settings.config.eval_data]
    flags += [x.old or () for x in settings.changes if x.name in ("--train_data", "--eval_data")]
    files = [(n, x) for paths in flags for n, x in enumerate(paths, 1) if not x.startswith(PREFIX)]
    # A part's name is the end of its path. Of two paths with that end, it is the shorter one's.
    files.sort(key=lambda x: len(x[1]))

    def renamed(name: str) -> str:
        for cut in reversed(list(re.finditer(r"( \(validation\))?/", name))):
            part, rest = name[: cut.start()], name[cut.start() :]
            for number, path in files:
                if os.path.normpath(f"/{path}").endswith(os.path.normpath(f"/{part}")):
                    return public_name(path) + (f" {number}" if "/" in part else "") + rest
        return without_credentials(name)

    return {renamed(name): x for name, x in metrics.items()}


def _public(value: Any, is_path: bool) -> Any:
    if isinstance(value, Mapping):
        return {name: _public(x, is_path) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_public(x, is_path) for x in value]
    if isinstance(value, str) and (is_path or re.match(r"~?/[^/]+/|\w+://", value)):
        return public_name(value)
    return value
