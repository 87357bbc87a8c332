# Each target makes the virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

# Nothing is compiled to bytecode at install, because most of the installed modules are never imported. So Python
# must be free to cache the rest, or every new process would compile torch and Ray again.
unexport PYTHONDONTWRITEBYTECODE

# Keeps Ray on the loopback address. Unless it finds that file in the home folder, it asks cloud metadata
# services where it runs. tests/conftest.py does the same for the tests.
RAY_HOME := $(abspath $(VENV))/ray-home
LOCAL_RAY := HOME=$(RAY_HOME) RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
	RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0

.PHONY: demo test pytest quick lint docs examples pictures bench study limit-study tox

demo: $(VENV)/examples.installed
	$(LOCAL_RAY) $(BIN)/python examples/job_shop/train.py $(ARGS)

# Lint and then the manual run beside the tests, since neither can use a second core.
test: $(VENV)/dev.installed
	$(MAKE) --no-print-directory --jobs 2 pytest lint docs

pytest: $(VENV)/dev.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(ARGS)

# The core, the laws and the Gymnasium adapter, which need no Ray.
quick: $(VENV)/dev.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow" tests/core tests/laws tests/gym $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build --strict --quiet

# The examples that are too slow for the tests, or need other people's environments or models.
examples: $(VENV)/environments.installed
	for name in pendulum_bins jssenv_ppo grid2op_ppo grpo_distilgpt2; do \
		$(LOCAL_RAY) $(BIN)/python examples/$$name.py || exit; done

pictures: $(VENV)/examples.installed
	$(BIN)/python examples/pairs_picture.py docs/images/pairs.png
	$(BIN)/python examples/recipe_pictures.py docs/images

bench: $(VENV)/dev.installed
	for name in $(or $(ARGS),peers sparse last_layer paths extras scaling large_actions matchings training chess_update) report; do \
		$(LOCAL_RAY) $(BIN)/python -m benchmarks.speed.$$name || exit; done

study: $(VENV)/study.installed
	$(BIN)/python -m benchmarks.ordinal_study.run $(ARGS)
	$(BIN)/python -m benchmarks.ordinal_study.report

limit-study: $(VENV)/dev.installed
	$(BIN)/python -m benchmarks.limit_study.run

tox: $(VENV)/dev.installed
	$(BIN)/tox $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# uv is many times faster than pip, but does not read pip's configuration. So pip installs torch, in case that
# points to a CPU build, and pip takes over if uv fails, as it does where only a private index can be reached.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --cache-dir $(VENV)/uv-cache "$(TORCH)" --editable ".[$*]" \
		|| $(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[$*]"
	mkdir -p $(RAY_HOME)
	echo "provider: {type: local}" > $(RAY_HOME)/ray_bootstrap_config.yaml
	touch $@
