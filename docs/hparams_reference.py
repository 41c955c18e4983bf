"""Writes hparams.md, flags.md and api.md from the code. Run: python docs/hparams_reference.py"""

import enum
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

import meshformer
from meshformer.cli.main import COMMANDS, program
from meshformer.config import groups
from meshformer.config.hparams import HParams
from meshformer.config.options import Option, Options
from meshformer.config.overrides import value_text
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.decoding.options import DecodeOptions

MADE_BY = "<!-- Made by docs/hparams_reference.py. Edit the code, and run that script again. -->"
HPARAMS = f"""# Hparams

{MADE_BY}

This page lists every hparam. Hparams describe the model, how it is trained and how it is split over
devices. `--hparams_set` chooses a [named set](layers.md#sets) of values, and `--hparams` overrides
some of them, as in `--hparams='d_model=256,decoder_layers=[att,drd],mesh_shape=batch:2;model:2'`.

- Commas separate hparams, semicolons separate the parts of a mesh or a layout, and brackets enclose
  a list. If you repeat the flag, its values are merged and the later one wins.
- An unknown name is an error, and so is a value of the wrong type or range.
- Setting an hparam that the run would not read is an error too, unless you set it to 0, false or
  empty. The message names the hparam that the run does read.

The defaults below are those of the set `mtf_transformer_base`. Other sets and pretrained models
bring their own. "On a resume" says what happens if you
[resume a run with another value](checkpoints.md#what-a-resume-may-change)."""
COMMAND_LINE = f"""# Commands and flags

{MADE_BY}

This page lists every command of `meshformer` with its flags, as `meshformer COMMAND --help` does.
Results go to standard output, and progress and warnings to standard error. A command exits with
status 2 for a mistake in its flags or files, and with status 1 if a run fails."""
TRAIN = """
Each of these flags is also a keyword of `mf.train` and a key of a
[config file](checkpoints.md#config-files). "On a resume" says what happens if you
[resume a run with another value](checkpoints.md#what-a-resume-may-change)."""
API = f"""# Python API reference

{MADE_BY}

This page lists the public functions and classes, with their signatures and docstrings. It assumes
`import meshformer as mf`. For an introduction with examples, read
[the guide to the Python API](python-api.md)."""
FIRST = [groups.MeshConfig, groups.BatchConfig, groups.TransformerConfig, groups.AttentionConfig]


class Entry(NamedTuple):
    """A function or a class on the API's page, by its path within the package."""

    path: str
    # The methods and properties to show, separated by spaces. Many classes have others, which only
    # meshformer itself calls. "*" shows all that have a docstring.
    members: str = ""
    # False for a class whose instances users are given, and never construct.
    is_constructed: bool = True


def _entries(paths: str) -> list[Entry]:
    return [Entry(path) for path in paths.split()]


# Each section's title, its introduction and its entries.
SECTIONS: list[tuple[str, str, list[Entry]]] = [
    (
        "The commands as functions",
        "Each function does the job of one command, and takes [that command's flags](flags.md) as "
        "keywords.\n`hparams` and `decode_hparams` may be strings or dicts.",
        _entries("train evaluate decode score compile export average"),
    ),
    (
        "The trainer",
        "`mf.load` and `mf.train` both return a `Trainer`. The options of `generate` and `chat` "
        "are listed under\n[`--decode_hparams`](hparams.md#--decode_hparams).",
        [Entry("load"), Entry("Trainer", "*"), Entry("api.generation.Completion", "", False)],
    ),
    (
        "Callbacks",
        "Pass these as `callbacks` to `mf.train`, `fit`, `evaluate` or `predict`.",
        [
            Entry("callbacks.Callback", "*", False),
            Entry("callbacks.History", "", False),
            *_entries("callbacks.EarlyStopping callbacks.ModelCheckpoint callbacks.MetricsLog"),
            *_entries("callbacks.TensorBoard callbacks.ReportTo callbacks.Profiler"),
        ],
    ),
    (
        "Hparams",
        "[The list of hparams](hparams.md) has every name. Each built-in set is also a function in "
        "`mf.hparams`.",
        [
            Entry("get_hparams"),
            Entry("HParams", "update parse add_hparam values"),
            Entry("ProblemHParams"),
        ],
    ),
    (
        "Models",
        "A model is written in Mesh TensorFlow, which you import as `from meshformer import mtf`.",
        [
            Entry("MtfModel", "mtf_model_fn import_feature mean add_metric dtype"),
            Entry("MtfTransformer", "hidden_states pool"),
            Entry("ModeKeys", "", False),
        ],
    ),
    (
        "Layers",
        "A layer is a function `(x, context)`. In decoding, `context.cache` is a `Cache`.",
        [
            Entry(
                "layers.Context",
                "weight dense dropout add_loss add_metric shift carry step_position",
                False,
            ),
            Entry("layers.cache.Cache", "remember extend earlier previous keep recall once", False),
            *_entries("layers.dense layers.linear layers.normal_weight layers.mark_matrix"),
            *_entries("layers.repeatable layers.lstm.run_lstm"),
            *_entries("ops.lookup ops.token_log_probs"),
        ],
    ),
    (
        "Tasks",
        "[The guide to tasks](tasks.md) lists the built-in subclasses of `Task`, and shows how to "
        "write your own.",
        [
            Entry("tasks.Task", "loss rollout", False),
            Entry("tasks.RecordTask", "encode", False),
            Entry("tasks.PromptTask", "", False),
            Entry("models.outputs.Outputs", "*", False),
            Entry("tasks.policy.Policy", "*", False),
            Entry("tasks.OptionalColumn", "", False),
            *_entries("tasks.Feature tasks.Example tasks.example_features"),
        ],
    ),
    (
        "Data",
        "Use these to define a [problem](data.md#problems), which is a data set with a name. "
        "Import the last two from\n`meshformer.data`.",
        [Entry("Problem", "*", False), Entry("data.Download", "fetch"), Entry("data.read_lines")],
    ),
    (
        "Planning",
        "These are the functions behind [`meshformer plan`](planning.md). Import them with "
        "`from meshformer import planning`.",
        [
            *_entries("planning.make_plan planning.profile"),
            Entry("planning.Duration", "of", False),
        ],
    ),
    (
        "Errors",
        "This is a subclass of `ValueError`.",
        [Entry("MeshformerError", "", False)],
    ),
]
REGISTERING = """
## Registering your own code

These decorators register a function or a class under its own name, in snake case. To choose another
name, pass it as in `@mf.register_layer("name")`."""


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}"
    for cells in rows:
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _default(value: object) -> str:
    return "" if value in (None, "", (), {}) else f"`{value_text(value)}`"


def _meaning(text: str, choices: Iterable[str]) -> str:
    listed = ", ".join(f"`{choice}`" for choice in choices)
    return f"{text} One of: {listed}." if listed else text


def _options(
    options: type[Options], names: Iterable[str] = (), prefix: str = "", has_rules: bool = True
) -> Iterator[str]:
    def row(name: str, option: Option) -> list[str]:
        rule = [str(option.on_resume)] if has_rules else []
        meaning = _meaning(option.doc, option.choices)
        return [f"`{prefix}{name}`", _default(option.default), *rule, meaning]

    columns = ["Name", "Default", *(["On a resume"] if has_rules else []), "Meaning"]
    return _table(columns, (row(x, options.declared[x]) for x in names or options.declared))


def _hparams() -> Iterator[str]:
    yield HPARAMS
    by_name = (groups.Group.by_hparam[name] for name in HParams().names())
    for group in dict.fromkeys([*FIRST, *sorted(by_name, key=lambda x: x.__name__)]):
        title, _, rest = inspect.cleandoc(str(group.__doc__)).partition(".")
        yield f"\n## {title}{rest}"
        yield from _options(group)
    yield "\n## --decode_hparams\n\nThese are also the options of `Trainer.generate`."
    yield from _options(DecodeOptions, has_rules=False)


def _flag_table(flags: Iterable[click.Option]) -> Iterator[str]:
    def row(flag: click.Option) -> list[str]:
        facts = flag.to_info_dict()
        default = "required" if flag.required else _default(facts["default"] or None)
        meaning = _meaning(flag.help or "", facts["type"].get("choices", ()))
        return [", ".join(f"`{name}`" for name in flag.opts), default, meaning]

    return _table(["Name", "Default", "Meaning"], map(row, flags))


def _command(name: str, command: click.Command, train: click.Command) -> Iterator[str]:
    yield f"\n## {name}\n\n{inspect.cleandoc(command.help or '')}"
    flags = [x for x in command.params if isinstance(x, click.Option)]
    if arguments := [x.human_readable_name for x in command.params if x not in flags]:
        yield f"\nRun it as `meshformer {name} {' '.join(arguments)}`."
    if command is train:
        yield TRAIN
        yield from _options(RunConfig, FLAGS["train"], "--")
        yield "\n`mf.train` does not take these:"
        yield from _flag_table(x for x in flags if x.name not in FLAGS["train"])
        return
    # Another command may have a flag of the same name with another meaning.
    of_train = [(x.opts, x.help) for x in train.params if isinstance(x, click.Option)]
    shared = [x for x in flags if (x.opts, x.help) in of_train]
    if own := [x for x in flags if x not in shared]:
        yield from _flag_table(own)
    if shared:
        names = ", ".join(f"`{x.opts[0]}`" for x in shared)
        yield f"\nFlags that it shares with [`train`](#train): {names}."


def _flags() -> Iterator[str]:
    yield COMMAND_LINE
    context = click.Context(program)
    commands = {name: program.get_command(context, name) for name in COMMANDS}
    summaries = ([f"[`{n}`](#{n})", x.get_short_help_str(200)] for n, x in commands.items())
    yield from _table(["Command", "What it does"], summaries)
    first_names: dict[click.Command, str] = {}
    for name, command in commands.items():
        if (first := first_names.setdefault(command, name)) == name:
            yield from _command(name, command, commands["train"])
        else:
            yield f"\n## {name}\n\nThis is another name for [`{first}`](#{first})."


def _spelt(default: object) -> str:
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    if isinstance(default, type):
        return default.__name__
    # A dataclass shows a default that it makes anew for each instance as <factory>.
    return repr(default).replace("<factory>", "...")


def _signature(name: str, function: Any) -> str:
    """Returns a call with its defaults, but not its annotations, which use private aliases."""
    parts, has_star = [], False
    for x in inspect.signature(function).parameters.values():
        if x.kind == x.KEYWORD_ONLY and not has_star:
            parts.append("*")
        has_star |= x.kind in (x.KEYWORD_ONLY, x.VAR_POSITIONAL)
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "")
        if x.name != "self":
            parts.append(stars + x.name + ("" if x.default is x.empty else f"={_spelt(x.default)}"))
    lines = [f"{name}("]
    for number, part in enumerate(parts):
        if len(lines[-1]) + len(part) > 88:
            lines[-1:] = [lines[-1].rstrip(), "    "]
        lines[-1] += part if number == len(parts) - 1 else f"{part}, "
    return "\n```text\n" + "\n".join(lines) + ")\n```"


def _commented(owner: Any, prefix: str = "") -> list[list[str]]:
    """Returns the names in a class or a module that have a `#:` comment, with those comments."""
    found = re.findall(r"((?:^ *#: .*\n)+) *(\w+)", inspect.getsource(owner), re.MULTILINE)
    return [[f"`{prefix}{name}`", " ".join(x.replace("#:", "").split())] for x, name in found]


def _described(level: int, name: str, value: Any, has_signature: bool) -> Iterator[str]:
    if not value.__doc__:
        raise ValueError(f"{name} is on the page api.md, so it needs a docstring.")
    yield f"\n{'#' * level} `{name}`"
    if has_signature:
        yield _signature(name, value)
    yield f"\n{inspect.cleandoc(value.__doc__)}"


def _public_members(cls: type) -> list[str]:
    """Returns the methods and properties with a docstring, in the order of their source."""
    ours = (base for base in cls.__mro__ if base.__module__.startswith("meshformer."))
    names = dict.fromkeys(name for base in ours for name in vars(base) if name[0] != "_")
    kinds = {name: inspect.getattr_static(cls, name) for name in names}
    return [name for name, x in kinds.items() if hasattr(x, "__get__") and x.__doc__]


def _entry(entry: Entry) -> Iterator[str]:
    module, _, attribute = f"meshformer.{entry.path}".rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    package, *rest = entry.path.split(".")
    # What users cannot reach through `mf`, or never name, goes by its bare name.
    is_public = package in meshformer.__all__ and (entry.is_constructed or len(rest) < 2)
    name = f"mf.{entry.path}" if is_public else value.__name__
    yield from _described(3, name, value, entry.is_constructed)
    if not isinstance(value, type):
        return
    if issubclass(value, enum.Enum):
        yield f"\nIts members are {', '.join(f'`{x.name}`' for x in value)}."
    if attributes := _commented(value):
        yield from _table(["Attribute", "Meaning"], attributes)
    for member in _public_members(value) if entry.members == "*" else entry.members.split():
        found = getattr(value, member)
        yield from _described(4, f"{value.__name__}.{member}", found, callable(found))


def _api() -> Iterator[str]:
    yield API
    for title, introduction, entries in SECTIONS:
        yield f"\n## {title}\n\n{introduction}"
        for entry in entries:
            yield from _entry(entry)
    yield REGISTERING
    yield from _table(["Decorator", "What it does"], _commented(meshformer, "@mf."))


def pages() -> dict[Path, str]:
    """Returns the text that each generated page should have."""
    parts = {"hparams.md": _hparams(), "flags.md": _flags(), "api.md": _api()}
    return {
        Path(__file__).with_name(name): "\n".join([*lines, ""]) for name, lines in parts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
