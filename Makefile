PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full lint driver

demo: .venv/demo.installed driver
	$(BIN)/python examples/classify.py

test: .venv/dev.installed driver
	$(BIN)/pytest -n auto $(ARGS)

test-full: .venv/dev.installed driver
	$(BIN)/pytest -n auto --full $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

driver:
	@$(BIN)/vulkite devices >/dev/null 2>&1 || scripts/apt-install.sh \
		"No Vulkan device was found, so the software driver is being installed." \
		libvulkan1 mesa-vulkan-drivers

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c "import ensurepip" 2>/dev/null || scripts/apt-install.sh \
		"Python cannot make virtual environments yet, so that part is being installed." python3-venv
	$(PYTHON) -m venv .venv
