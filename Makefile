# make demo   train a tiny model and sample from it
# make test   run the tests; MARKS= adds the slow ones
# make lint   check style, types and the direction of imports
# Each builds the environment first, as `make install` does alone.

VENV ?= .venv
# The Python of a new environment: a path, or versions.
BASE_PYTHON ?= >=3.12
MARKS ?= not slow
# Further arguments to `uv pip install`, such as `jax==0.11.2`.
WITH ?=
# cuda13 needs driver 580 and a Turing card or later. Without an NVIDIA GPU this is empty, and JAX runs on the CPU.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 >= 525 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda13" : "cuda12") }')

BIN := $(VENV)/bin
OWN_UV := .venv-uv/bin/uv
UV := $(shell uv --version >/dev/null 2>&1 && command -v uv || echo $(OWN_UV))
PIP_ZIPAPP := https://bootstrap.pypa.io/pip/pip.pyz
INSTALL = $(UV) pip install --python $(BIN)/python
# pyenv hides all but its active Python behind shims that fail, so uv is shown their folders.
PYENV_PATH = $(shell printf '%s:' "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.1[2-9]*/bin)

.PHONY: demo test lint install

demo: install
	$(BIN)/python train.py tiny
	$(BIN)/python infer.py runs/tiny --prompt "The for statement" --max-tokens 100 --top-k 20

# Two workers cannot each take most of a GPU.
test: install
	$(INSTALL) --group test --group oracles
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -n 2 --dist loadfile -m "$(MARKS)"

lint: install
	$(INSTALL) --group lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: | $(UV) $(BIN)/python
	$(INSTALL) --editable ".$(if $(CUDA),[$(CUDA)])" $(WITH)

# uv downloads a Python if it finds none that is new enough.
$(BIN)/python: | $(UV)
	@PATH="$(PYENV_PATH)$$PATH" $(UV) venv --python "$(BASE_PYTHON)" $(VENV)

# Debian's and Ubuntu's Python comes without pip, which then runs from its zip file.
$(OWN_UV):
	mkdir -p .venv-uv
	@if python3 -m pip --version >/dev/null 2>&1; then pip="-m pip"; else pip=.venv-uv/pip.pyz; \
		python3 -c "from urllib.request import urlretrieve; urlretrieve('$(PIP_ZIPAPP)', '$$pip')" || exit; fi; \
	python3 $$pip install --quiet --upgrade --target .venv-uv uv
