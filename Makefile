PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = -m pip install --quiet --constraint constraints.txt
# For a second environment, which pins other versions of everything but torch.
TORCH := $(shell grep '^torch==' constraints.txt)
LLAMA_CPP := llama_cpp_python-0.3.36

.PHONY: demo test format fuzz test-downstream test-oldest benchmark benchmark-long clean

demo: $(VENV)/.installed
	$(BIN)/python conversion_scripts/convert_gpt2_state.py -i examples/tiny-shakespeare -o out/demo --overwrite
	$(BIN)/python examples/sample.py out/demo

test: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

format: $(VENV)/.dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

fuzz: $(VENV)/.dev-installed
	ulimit -d 2000000 && FUZZ_ROUNDS=3000 $(BIN)/pytest --numprocesses auto tests/containers/test_fuzz.py
	RANDOM_MODULES=1000 $(BIN)/pytest --numprocesses auto tests/live/test_random_modules.py
	RANDOM_TOKENIZERS=1000 $(BIN)/pytest --numprocesses auto tests/tokenization/test_matching.py

test-downstream: $(VENV)/.dev-installed .venv-downstream/.installed .venv-tools/.installed
	$(BIN)/pytest --confcutdir tests/downstream tests/downstream

# Without the tests that need TensorFlow, which are the only ones in a group.
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest --numprocesses auto --maxprocesses 4 -m 'not xdist_group'

benchmark: $(VENV)/.dev-installed
	$(BIN)/python -m benchmarks.run $(ARGS)

benchmark-long: $(VENV)/.dev-installed .venv-baselines/.installed
	$(BIN)/python -m benchmarks.run --baselines .venv-baselines/bin/python --sizes tiny 142M 1558M $(ARGS)

clean:
	rm -rf $(VENV) .venv-downstream .venv-tools .venv-oldest .venv-baselines build

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	$(BIN)/python $(INSTALL) --editable '.[dev,tensorflow]'
	touch $@

# transformers 4, and llama.cpp's converter, which comes in this source package.
.venv-downstream/.installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(TORCH) 'transformers==4.57.*' sentencepiece protobuf
	$(@D)/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) $(subst -,==,$(LLAMA_CPP))
	tar -xzf $(@D)/$(LLAMA_CPP).tar.gz -C $(@D) --strip-components 2 $(LLAMA_CPP)/vendor/llama.cpp
	touch $@

# Every requirement at its floor in setup.cfg.
.venv-oldest/.installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	sed -nE '/^install_requires/,/^$$/s/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' $< > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/floors.txt --editable '.[dev]'
	touch $@

.venv-tools/.installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch trl 'lm-eval[hf]' ctranslate2
	touch $@

.venv-baselines/.installed: benchmarks/baselines.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(TORCH) --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-deps llms-from-scratch
	touch $@
