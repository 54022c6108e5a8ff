PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo
# pip compiles bytecode for an ordinary install, but not for an editable one. Where
# PYTHONDONTWRITEBYTECODE is set, or the tests' user cannot write in the checkout, every `sweep`
# process would compile the package again.
COMPILE := $(BIN)/python -m compileall -q orchestrator

.PHONY: packages demo test test-fast test-slow test-site lint docs bench chaos

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,megatron,google,kubernetes,dev]'
	$(COMPILE)
	touch $@

packages:
	@tests/testbed/install-packages

# The demo runs on a copy of the sheet, so that the checkout stays clean.
demo: .venv/installed
	@if [ -d $(DEMO)/.sweep ]; then cd $(DEMO) && $(CURDIR)/$(BIN)/sweep cancel all --yes >/dev/null || true; fi
	@rm -rf $(DEMO) && mkdir -p $(DEMO)/sweeps && cp -r sweeps/scripts $(DEMO)/sweeps
	@cp sweeps/cooldowns.csv sweeps/cooldowns.toml $(DEMO)
	@cd $(DEMO) && export PATH="$(CURDIR)/$(BIN):$$PATH" && sweep submit cooldowns.csv --wait && \
		echo && sweep results --where parent --columns name,params,tokens,val_loss,eval_acc && \
		echo && sweep fit && sweep report >/dev/null && \
		echo && python sweeps/scripts/check_prediction.py cooldowns.csv
	@echo && echo "Open $(DEMO)/cooldowns-report.html. The filled sheet lies beside it."

# Most tests wait for Slurm, so there are more workers than cores.
test: .venv/installed packages
	$(COMPILE)
	$(BIN)/pytest --numprocesses 4 --dist worksteal

# The folder tests/trainers is not even collected, since that alone imports torch.
test-fast: .venv/installed
	$(COMPILE)
	$(BIN)/pytest --numprocesses auto --dist worksteal --ignore tests/trainers \
		-m 'not (slow or site or slurm or kubernetes or torch or browser or processes or thorough)'

# Debian has no Apptainer. Without micromamba, the tests that need it skip.
.venv/apptainer: | .venv/installed
	-micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge apptainer

test-slow: .venv/installed .venv/apptainer packages
	$(BIN)/python -m pip install --quiet --constraint constraints.txt deepspeed lm-eval
	$(COMPILE)
	PATH="$$PATH:$(CURDIR)/.venv/apptainer/bin" $(BIN)/pytest --numprocesses 3 --dist worksteal -m slow

test-site: .venv/installed packages
	$(COMPILE)
	tests/site/run

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

bench: .venv/installed packages
	$(COMPILE)
	$(BIN)/python -m benchmarks.commands all
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.history
	$(BIN)/python -m benchmarks.runner
	$(BIN)/python -m benchmarks.shared_disk
	$(BIN)/python -m benchmarks.packing
	$(BIN)/python -m benchmarks.fit
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.live

chaos: .venv/installed packages
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.chaos_kubernetes
