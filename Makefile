PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-local test-package lint bench

# The embedded model's libraries are installed only if no other model is named.
MODEL := $(APPKIT_MODEL)$(DATABRICKS_SERVING_ENDPOINT_NAME)
serve: .venv/.base $(if $(filter-out local%,$(MODEL)),,.venv/.local)
	$(BIN)/python -m appkit serve $(ARGS)

test: .venv/.dev tests/hook/node_modules
	$(BIN)/pytest -n 2 $(ARGS)

test-local: .venv/.dev
	$(BIN)/pytest -m local_model $(ARGS)

test-package: .venv/.dev
	$(BIN)/pytest -m package $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.local .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# Without npm, the one test that needs this is skipped.
tests/hook/node_modules: tests/hook/package.json
	if command -v npm >/dev/null; then cd tests/hook && npm install --no-audit --no-fund && touch node_modules; fi
