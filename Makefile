PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --quiet --numprocesses=2 --dist=worksteal
DEMO := runs/demo
# pip compiles nothing below, so Python must keep the bytecode of the few modules that it loads.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu test-tpu lint bench gpu-kit

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	@touch $@

# tensor2tensor's own requirements no longer resolve, and we need none of them.
.venv/installed-dev: setup.py | .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps tensor2tensor==1.15.7
	@touch $@

.venv/installed-bench: setup.py | .venv/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	@touch $@

demo: .venv/installed
	$(BIN)/meshformer train --problem=languagemodel_python_docs --hparams_set=meshformer_demo \
		--output_dir=$(DEMO) --local_eval_frequency=200
	@echo 'A sample, from the prompt "The ":'
	@printf 'The '; echo 'The ' | $(BIN)/meshformer decode --output_dir=$(DEMO) \
		--decode_hparams=extra_length=120 --line_ends=real 2>/dev/null

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m 'not slow'

# In several runs, because a process keeps some memory for every program that it has compiled.
test-all: test
	$(PYTEST) -m slow tests/exact
	$(PYTEST) -m slow tests/interop
	$(PYTEST) -m slow --ignore=tests/exact --ignore=tests/interop

# In an environment of its own, because XLA's compiler for GPUs is for Linux only, and takes several GB.
test-gpu: | $(BIN)/pip
	$(PYTHON) -m venv .venv/gpu
	.venv/gpu/bin/pip install --quiet --editable '.[gpu]' hypothesis pytest pytest-timeout
	.venv/gpu/bin/pytest --quiet tests/backends/test_gpu_compiler.py

# Apart from `test`, because libtpu is for x86-64 Linux only, and some mirrors do not serve it.
test-tpu: .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[tpu]'
	$(BIN)/pytest --quiet -k tpus_

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.run

gpu-kit: .venv/installed
	$(BIN)/python -m benchmarks.gpu_kit.build gpu-kit
