PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs wheel

demo: $(VENV)/demo.stamp
	$(BIN)/python -m examples.demo

test: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 --dist loadgroup

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev.stamp
	$(BIN)/mkdocs build --strict

# Builds the wheel, and runs the README's quickstart from it, outside the checkout.
wheel: $(VENV)/dev.stamp
	rm -rf build dist
	$(BIN)/python -m build --wheel
	set -e; bin=$$(cd $(BIN) && pwd); away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$$bin/pip install --quiet --no-deps --target "$$away" dist/*.whl; \
	awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' README.md > "$$away/quickstart.py"; \
	echo "import lightning_marglik as m; assert m.__file__.startswith('$$away')" >> "$$away/quickstart.py"; \
	cd "$$away"; test -f lightning_marglik/py.typed; $$bin/python "$$away/quickstart.py"

$(VENV)/%.stamp: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[$*]"
	touch $@
