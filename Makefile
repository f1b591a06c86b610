# Every target sets up what it needs, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
SETUP_ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

SOURCES := pyproject.toml meson.build meson.options \
	$(shell find src -type f -not -path '*/__pycache__/*')
C_FILES := $(shell find src tests bench examples -name '*.[ch]')
CYTHON_FILES := $(shell find src examples -name '*.pyx' -o -name '*.px[di]')

.PHONY: demo test test-slow test-peers bench lint format reference dist check-all clean
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-demo
	$(BIN)/python examples/char_lstm.py $(ARGS)

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -m 'not (slow or peer or huge)' --ignore tests/torch_layer $(ARGS)

test-slow: $(VENV)/.with-test
	$(BIN)/python -m pytest -m 'slow and not peer' --ignore tests/torch_layer $(ARGS)

test-peers: $(VENV)/.with-test $(VENV)/.with-peers
	$(BIN)/python -m pytest -m peer $(ARGS)

bench: $(VENV)/.with-bench
	$(BIN)/python -m pytest bench -q --benchmark-columns=median,iqr
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/cython-lint $(CYTHON_FILES)
	$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

format: $(VENV)/.with-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

reference: $(VENV)/.with-peers $(VENV)/.with-test
	$(BIN)/python docs/reference/generate.py

# The sdist holds what is committed, and the wheel is built from the sdist.
dist: $(VENV)/.tools
	$(BIN)/pip install -q build 'auditwheel>=6.5'
	rm -rf dist build/unrepaired
	$(BIN)/python -m build --outdir build/unrepaired \
		$(addprefix -Csetup-args=,-Dopenmp=enabled $(SETUP_ARGS))
	$(BIN)/auditwheel repair --wheel-dir dist build/unrepaired/*.whl
	mv build/unrepaired/*.tar.gz dist/

check-all: $(VENV)/.with-test $(VENV)/.with-peers $(VENV)/.with-bench dist
	$(BIN)/python -m pytest bench -q --benchmark-disable
	TOWERCORE_TEST_FAULTS=100000 $(BIN)/python -m pytest -k "any_line or real_signals"
	$(BIN)/python tests/torch_layer/run_distributed_test.py
	.ci/portability
	.ci/openmpi $(BIN)/python
	.ci/mpi-tcp $(BIN)/python
	.ci/wheel $(BIN)/python --git

clean:
	rm -rf $(VENV) build dist

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q 'meson-python>=0.18' ninja 'Cython>=3.1' 'numpy>=2.0' \
		'patchelf; sys_platform == "linux"'
	touch $@

$(VENV)/.with-%: $(VENV)/.tools $(SOURCES)
	@echo "Building towercore, with the $* extra"
	@$(BIN)/pip install -q --no-build-isolation -Cbuild-dir=$(VENV)/build \
		$(addprefix -Csetup-args=,$(SETUP_ARGS)) '.[$*]'
	@touch $@
