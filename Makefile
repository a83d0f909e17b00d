PYTHON ?= python3
EXTRAS ?= dev
# Tests spend much of their time waiting for a bot, so two for each core keep the machine busy.
WORKERS ?= $(shell echo $$((2 * $$(getconf _NPROCESSORS_ONLN))))
BIN := .venv/bin
# With bytecode caching off, every worker would compile pytest's plugins again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n $(WORKERS) --dist worksteal --durations 10
INSTALLED := .venv/installed
DEVELOPING := .venv/developing$(addprefix -,$(filter-out dev,$(EXTRAS)))
# A .venv that is missing, incomplete, moved, or without its Python is recreated.
NEW_VENV := $(shell $(BIN)/python -c 'import pip' 2>/dev/null \
	&& grep -qsF "$$(pwd -P)/.venv" $(BIN)/activate || echo new-venv)

.PHONY: install run demo test test-slow lint soak wheel-check test-agents test-mcp-client test-model
.PHONY: new-venv generate format pin bench bench-peers bench-publish

install: $(INSTALLED)

run: $(INSTALLED)
	exec $(BIN)/crewboard run

demo: $(INSTALLED)
	exec $(BIN)/crewboard demo

# The target is 4 minutes on two cores. To show a regression, this prints the slowest tests and its own duration.
test: $(DEVELOPING)
	@date +%s > .venv/test-started-at
	@$(MAKE) --no-print-directory lint
	$(PYTEST) -m 'not slow' $(OPTIONS)
	@echo "make test took $$(($$(date +%s) - $$(cat .venv/test-started-at))) s."

# The crash, state machine, browser, PostgreSQL, upgrade, large-input and end-to-end tests.
test-slow: $(DEVELOPING)
	$(PYTEST) -m slow $(OPTIONS)

lint: $(DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=.typing $(BIN)/lint-imports
	$(BIN)/mypy

# Kills the bot 200 times under load. Takes SEED=, KILLS= and DATABASE=postgres. See docs/reliability.md.
soak: $(DEVELOPING)
	@$(BIN)/python -m tests.soak $(SEED:%=--seed %) $(KILLS:%=--kills %) $(DATABASE:%=--database %)

# Builds the wheel, installs it in a new environment, and uses it outside the checkout.
wheel-check: $(DEVELOPING)
	$(BIN)/pytest -q --timeout 900 tests/distribution/check_wheel.py

# Installs the real agent programs outside the checkout, and tests the adapters on them. See docs/agents.md.
test-agents: $(DEVELOPING)
	$(BIN)/python -m tests.real_agents -q -n auto $(if $(ONLY),-k '$(ONLY)')

# Drives MCP with the official TypeScript clients, which it installs from npm into a temporary directory.
test-mcp-client: $(DEVELOPING)
	$(BIN)/pytest -q --timeout 600 tests/bot/mcp/check_typescript_client.py

# Runs the state machine test with a random seed. MINUTES=0 SEED=N replays one board.
test-model: $(DEVELOPING)
	MINUTES=$(MINUTES) SEED=$(SEED) $(BIN)/pytest -q --show-capture=no --tb=short tests/state_machine/check_long_run.py $(OPTIONS)

format: $(DEVELOPING)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

# Measures the wheel beside its peers. ROWS="cli rest" chooses rows. See docs/benchmarks.md.
bench: $(DEVELOPING)
	@$(BIN)/python -m tests.benchmarks $(ROWS)

bench-peers: $(DEVELOPING)
	@$(BIN)/python -m tests.benchmarks --install-peers $(ROWS)

bench-publish: $(DEVELOPING)
	@$(BIN)/python -m tests.benchmarks --publish

# Rewrites the files that are derived from the code.
generate: $(DEVELOPING)
	$(BIN)/python -m tests.support.generate

# Pins what pyproject.toml asks for, keeping the pins that still fit.
pin: $(DEVELOPING)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.15 --all-extras --no-header --no-annotate \
		pyproject.toml --output-file constraints.txt

# Debian packages ensurepip separately from Python. Without it, the system's own pip can install into the environment.
new-venv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
		echo "Crewboard needs Python 3.15 or later. Select it like this: make PYTHON=python3.15" >&2; exit 1; }
	@echo "Creating .venv. Installing into it takes a minute."
	@if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		$(PYTHON) -m venv --clear .venv; \
	elif $(PYTHON) -c 'import pip' 2>/dev/null; then \
		$(PYTHON) -m venv --clear --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; \
	else \
		echo "This Python has neither ensurepip nor pip. On Debian or Ubuntu: sudo apt install python3-venv" >&2; \
		exit 1; \
	fi

$(INSTALLED): pyproject.toml constraints.txt $(NEW_VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable .
	touch $@

$(DEVELOPING): pyproject.toml constraints.txt $(NEW_VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@ $(INSTALLED)
