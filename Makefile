PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WORKERS ?= 3
DATA ?= ../shared/data
PEERS := $(patsubst tests/peers/%.txt,.venv/peers/%,$(wildcard tests/peers/*.txt))

.PHONY: install quickstart test check bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[all,dev]'
	touch $@

quickstart: install
	$(BIN)/prm quickstart $(ARGS)

# The tests start hundreds of processes, and each would compile our code again if bytecode is not kept.
test: install $(PEERS)
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Other projects that we test against. Each is installed apart, and runs on our torch and transformers.
.venv/peers/%: tests/peers/%.txt | $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --no-deps --target $@ -r $<

bench: install .venv/peers/trl
	$(BIN)/python benchmarks/speed.py --data $(DATA) --trl .venv/peers/trl $(ARGS)
