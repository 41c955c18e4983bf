"""The flags that say where the data is."""

import click

from meshformer.cli.flags import combined

_FLAGS = {
    "problem": ("NAME", "A registered data set; `meshformer list` shows them."),
    "train_data": ("PATH", "Your own data: a file, a glob or a folder. May repeat."),
    "train_targets": ("PATH", "The targets, line by line, of the inputs in --train_data."),
    "eval_data": ("PATH", "Evaluation data; several are reported by name. Default: 5% held out."),
    "eval_targets": ("PATH", "The targets, line by line, of the inputs in --eval_data."),
    "input_column": ("COLUMN", "The inputs in a table: a name, or a number counted from 1."),
    "target_column": ("COLUMN", "The targets in a table, or a language model's text."),
    "label_column": ("COLUMN", "The classes in a table, for training a classifier."),
    "input_template": ("TEXT", "The inputs from several columns, as '{question}\\n{context}'."),
    "target_template": ("TEXT", "The same for the targets."),
    "data_weights": ("LIST", "Each --train_data's share of the rows, as 0.7,0.3."),
    "train_on": ("answers|all", "Which tokens of prompts and conversations count in the loss."),
    "special_tokens": (
        "text|parse",
        "Whether text that spells a special token becomes that token.",
    ),
    "encoding": ("NAME", "The encoding of files that are not UTF-8, such as cp1252."),
    "vocab": ("VOCAB", "bytes, chars, bpe:N, words[:N], a tokenizer.json, .subwords or hub name."),
    "data_dir": ("FOLDER", "Where tokenised data is kept. Default: the user's cache."),
    "tmp_dir": ("FOLDER", "Where downloads are kept and looked for. Default: the user's cache."),
}
_OPTIONS = {
    name: click.option(f"--{name}", metavar=metavar, help=text, multiple=metavar == "PATH")
    for name, (metavar, text) in _FLAGS.items()
}

data_flags = combined(*_OPTIONS.values())
special_tokens_flag = _OPTIONS["special_tokens"]
# Only those that can name the vocabulary of a model that holds none.
vocabulary_flags = combined(*(_OPTIONS[name] for name in ("problem", "data_dir", "vocab")))
# Only those that say how a table is read.
table_flags = combined(
    *(x for name, x in _OPTIONS.items() if name.startswith(("input_", "target_", "encoding")))
)
