PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DATA ?= ../shared/data
TRL := .venv/peers/trl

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

test: install $(TRL)
	$(BIN)/pytest $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The last TRL with a PRM trainer is installed apart, and runs on the same torch and transformers.
$(TRL): | $(INSTALLED)
	$(BIN)/pip install --no-deps --target $@ trl==1.13.0

bench: install $(TRL)
	$(BIN)/python benchmarks/speed.py --data $(DATA) --trl $(TRL) $(ARGS)
