PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test lint bench soak fuzz real-model agents

run: $(VENV)/.base
	$(BIN)/rawproxy demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/check_layers.py

bench: $(VENV)/.base
	$(BIN)/python -m bench $(ARGS)

soak: $(VENV)/.test
	SOAK_REQUESTS=30000 $(BIN)/pytest tests/soak
	$(BIN)/python -m bench soak $(ARGS)

fuzz: $(VENV)/.fuzz
	$(BIN)/python -m fuzz $(ARGS)

real-model: $(VENV)/.test .venv-model/.ready
	RAWPROXY_TRANSFORMERS=.venv-model/bin/transformers $(BIN)/pytest tests/real_model/check_real_model.py $(ARGS)

# In a network namespace that has only loopback, since agents call home.
agents: $(VENV)/.test $(VENV)/.agents tests/agents/node_modules/.ready
	unshare --map-root-user --net sh -c 'PATH=$$PATH:/usr/sbin ip link set lo up && exec "$$@"' sh \
		$(BIN)/pytest -n 2 tests/agents/check_*.py $(ARGS)

tests/agents/node_modules/.ready: tests/agents/package-lock.json
	cd tests/agents && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error && npm rebuild @anthropic-ai/claude-code
	@touch $@

$(VENV)/.base: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

# One of the extras in pyproject.toml.
$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

.venv-model/.ready:
	$(PYTHON) -m venv .venv-model
	.venv-model/bin/pip install --quiet torch==2.13.0 'transformers[serving]' requests
	@touch $@
