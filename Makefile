PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The Python that `appkit init` deploys on. `make test-recent` finds it, or installs it here.
RECENT := 3.14
RECENT_PYTHON := .python$(RECENT)/bin/python

.PHONY: serve test test-recent test-local test-package test-spark test-page test-firefox test-clients lint bench

# The embedded model's libraries are installed only if no other model is named.
MODEL := $(APPKIT_MODEL)$(DATABRICKS_SERVING_ENDPOINT_NAME)
serve: $(VENV)/.base $(if $(filter-out local%,$(MODEL)),,$(VENV)/.local)
	$(BIN)/python -m appkit serve $(ARGS)

# Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile appkit anew.
# They also wait a good deal, so three workers keep two cores busy.
test: $(VENV)/.dev tests/hook/node_modules
	$(BIN)/python -m compileall -q -x cli/template appkit
	$(BIN)/pytest -n 3 $(ARGS)

test-recent: $(RECENT_PYTHON)
	$(MAKE) test PYTHON=$(RECENT_PYTHON) VENV=.venv$(RECENT)

test-local: $(VENV)/.dev
	$(BIN)/pytest -m local_model $(ARGS)

test-package: $(VENV)/.dev $(RECENT_PYTHON)
	PATH="$$PATH:$(CURDIR)/$(dir $(RECENT_PYTHON))" $(BIN)/pytest -m package $(ARGS)

test-spark: $(VENV)/.dev $(VENV)/.test-spark
	$(BIN)/pytest -m spark $(ARGS)

test-page: $(VENV)/.dev tests/hook/node_modules
	$(BIN)/pytest -n 2 -m page $(ARGS)

test-firefox: $(VENV)/.dev tests/hook/node_modules
	$(BIN)/pytest -m firefox $(ARGS)

test-clients: $(VENV)/.dev tests/clients/node_modules tests/clients/.venv
	$(BIN)/pytest -m clients $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(RECENT_PYTHON): | $(VENV)/.test-conda
	if found=$$(python$(RECENT) -c 'import sys; print(sys.executable)' 2>/dev/null); \
	then mkdir -p $(@D) && ln -sf "$$found" $@; \
	else $(BIN)/python .ci/conda_forge.py "$(CURDIR)/.python$(RECENT)" python=$(RECENT); fi

# For `.ci/run`, on a machine whose own Node.js is too old for the clients that are tested.
.node/bin/node: | $(VENV)/.test-conda
	$(BIN)/python .ci/conda_forge.py "$(CURDIR)/.node" nodejs=22

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[charts]"
	touch $@

$(VENV)/.local $(VENV)/.dev $(VENV)/.test-conda $(VENV)/.test-spark: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# pip takes many minutes to resolve these.
tests/clients/.venv: tests/clients/requirements.txt | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@/bin/python -r $< || { rm -rf $@; exit 1; }
	touch $@

# Without npm, the tests that need these are skipped.
tests/%/node_modules: tests/%/package.json
	if command -v npm >/dev/null; then cd $(@D) && npm install --no-audit --no-fund && touch node_modules; fi
