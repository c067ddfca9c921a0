VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
EXTRAS := data,e2b,litellm,aisuite,local,mcp,web,otel,db,dask,kubernetes

.PHONY: demo test interop platforms check format docs bench soak images bubblewrap constraints always

demo: $(VENV)/.demo bubblewrap
	$(BIN)/roundpen demo $(ARGS)

test: $(VENV)/.dev bubblewrap
	$(BIN)/pytest --numprocesses 3 --dist loadscope $(ARGS)

# Inspect needs older versions than constraints.txt has, so these tests get an environment of their own.
interop: bubblewrap
	$(MAKE) VENV=$(VENV)-interop $(VENV)-interop/.dev
	$(VENV)-interop/bin/python -m pip install --quiet inspect-ai==0.3.298
	$(VENV)-interop/bin/pytest -m interop $(ARGS)

# Needs root and micromamba. ARGS names engines, as in ARGS=kubernetes.
platforms: $(VENV)/.dev bubblewrap
	PYTHON=$(BIN)/python scripts/platforms/run test $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format --quiet .

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(VENV)/.dev bubblewrap
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.dev bubblewrap
	$(BIN)/python -m benchmarks.soak $(ARGS)

images: $(VENV)/.demo
	PYTHON=$(BIN)/python PIP="$(BIN)/python -m pip" images/build.sh $(ARGS)

bubblewrap:
	@scripts/install-bubblewrap

# Needs uv.
constraints:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

# This file changes only when the environment is made anew. PYTHON chooses its Python.
$(VENV)/pyvenv.cfg: always
	@scripts/make-venv $(VENV)

# The whole of the data extra would take much longer to install than the demo takes to run.
$(VENV)/.demo: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --editable . matplotlib pandas
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --editable '.[$(EXTRAS)]' --group dev
	@touch $@ $(VENV)/.demo
