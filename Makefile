PYTHON ?= python3
READY := .venv/.ready

export AWS_EC2_METADATA_DISABLED = true
export HF_HUB_DISABLE_TELEMETRY = 1
# The tests start hundreds of commands, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run test docs

setup: $(READY)

run: $(READY)
	.venv/bin/llmconform check --provider local --quick $(ARGS)

test: $(READY)
	.venv/bin/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

docs: $(READY)
	.venv/bin/python -m tests.manual.generate

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable ".[local,puppet,ray,dev]"
	touch $@
