PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint docs

demo: .venv/.demo
	$(BIN)/vlm demo

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -q -m "not slow and not hub"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m docs.generated_pages
	$(BIN)/python -m docs.scaling_table

# One stamp for each extra, so that a changed dependency is installed.
.venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
