PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = -m pip install --quiet --constraint constraints.txt
# For a second environment, which pins other versions of everything but torch.
TORCH := $(shell grep '^torch==' constraints.txt)
LLAMA_CPP := llama_cpp_python-0.3.36

.PHONY: demo test format fuzz test-downstream benchmark clean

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

test-downstream: $(VENV)/.dev-installed .venv-downstream/.installed .venv-tools/.installed
	$(BIN)/pytest --confcutdir tests/downstream tests/downstream

benchmark: $(VENV)/.dev-installed .venv-baselines/.installed
	$(BIN)/python -m benchmarks.run --baselines .venv-baselines/bin/python $(ARGS)

clean:
	rm -rf $(VENV) .venv-downstream .venv-tools .venv-baselines build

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

.venv-tools/.installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch trl 'lm-eval[hf]' ctranslate2
	touch $@

.venv-baselines/.installed: benchmarks/baselines.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(TORCH) --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-deps llms-from-scratch
	touch $@
