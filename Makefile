PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full lint driver constraints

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

# Record the versions in .venv, once they have passed the tests. Left out are the tools that come
# with a virtual environment, and the GPU libraries that torch chooses for each platform.
constraints:
	$(BIN)/pip list --format freeze --exclude-editable >constraints.new
	{ echo "# The versions that were tested. Written by: make constraints"; \
		sed -E '/^(pip|setuptools|triton|(cuda|nvidia)-.*)==/d; s/\+.*//' constraints.new; \
	} >constraints.txt
	@rm constraints.new

INSTALL = $(BIN)/pip install --quiet --editable ".[$*]"

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --only-binary :all: || { \
		echo "The tested versions could not be installed here, so the newest are being tried."; \
		$(INSTALL); }
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c "import ensurepip" 2>/dev/null || scripts/apt-install.sh \
		"Python cannot make virtual environments yet, so that part is being installed." python3-venv
	$(PYTHON) -m venv .venv
