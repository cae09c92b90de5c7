PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint generate bench gpu

serve: .venv/.installed
	$(BIN)/gradwire serve $(ARGS)

test: .venv/.installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The OpenAPI spec and the reference pages.
generate: .venv/.installed
	$(BIN)/python -m tools.generate

bench: .venv/.installed-bench+test
	benchmarks/peers/setup.sh mosec triton hand_torch tesseract
	$(BIN)/python -m benchmarks

# On a machine with an NVIDIA card.
gpu: .venv/.installed-test+gpu+gpu-bench
	GPU_TESTS=card $(BIN)/pytest -q -m gpu -n 4 $(ARGS)
	$(BIN)/python -m benchmarks.gpu

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# One extra, or several with + between.
.venv/.installed-%: .venv/.installed
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[$$(echo $* | tr + ,)]"
	touch $@ $(addprefix .venv/.installed-,$(subst +, ,$*))
