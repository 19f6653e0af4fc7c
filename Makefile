PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WORKERS ?= 3
DATA ?= ../shared/data
PEERS := $(patsubst tests/peers/%.txt,.venv/peers/%,$(wildcard tests/peers/*.txt))
# On Linux, PyPI's torch brings gigabytes of CUDA. TORCH=pypi takes it even where there is no GPU.
TORCH ?= $(shell test "$$(uname)" = Linux && ! nvidia-smi -L >/dev/null 2>&1 && echo cpu || echo pypi)
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: install quickstart test check docs bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifeq ($(TORCH),cpu)
	@# A torch that is there already stays. Your own index or mirror is asked before PyTorch's.
	$(BIN)/pip show -q torch 2>/dev/null || $(BIN)/pip install $(CPU_TORCH) 2>/dev/null || \
		$(BIN)/pip install $(CPU_TORCH) --index-url $(CPU_INDEX)
endif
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

docs: install
	$(BIN)/python docs/reference/generate.py

# Other projects that we test against. Each is installed apart, and runs on our torch and transformers.
.venv/peers/%: tests/peers/%.txt | $(INSTALLED)
	rm -rf $@
	$(BIN)/pip install --no-deps --target $@ -r $<

bench: install .venv/peers/trl
	$(BIN)/python benchmarks/speed.py --data $(DATA) --trl .venv/peers/trl $(ARGS)
