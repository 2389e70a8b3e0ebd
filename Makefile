# make demo    run a training job on a throwaway Slurm, preempt it, and see it finish
# make test    run every test; WORKERS=1 and PYTEST_ARGS='-k name' change how
# make simulate  live 100,000 simulated histories
# make bench   measure recovery against other launchers, and cost; about an hour
# make lint    ruff, mypy and import-linter
# make clean   delete all that the others downloaded
#
# The cluster needs root. SUDO= does without, and then the cluster tests are skipped.

WORKERS ?= 4
PYTEST_ARGS ?=
HISTORIES ?= 100000
BENCH_ARGS ?=
ROOT := $(filter 0,$(shell id -u))
SUDO ?= $(if $(ROOT),,$(shell command -v sudo))

# The cluster's users must be able to read the venv, wherever the checkout is.
CACHE := $(if $(ROOT)$(SUDO),/var/cache,$(HOME)/.cache)/dunscaith
VENV := $(CACHE)/venv-$(firstword $(shell pwd -P | cksum))
BIN := $(VENV)/bin

.PHONY: demo test simulate bench lint clean

demo:
	@$(SUDO) containers/native/cluster check
	@$(SUDO) containers/setup '$(VENV)' --training
	@$(SUDO) examples/demo '$(BIN)'

# Under sudo, nothing may leave root's files in the checkout.
test:
	@$(SUDO) containers/setup '$(VENV)' --training
	$(SUDO) env CI='$(CI)' PYTHONDONTWRITEBYTECODE=1 \
	  HYPOTHESIS_STORAGE_DIRECTORY='$(VENV)/hypothesis' \
	  '$(BIN)/pytest' -o cache_dir='$(VENV)/pytest' -n $(WORKERS) --maxschedchunk 1 $(PYTEST_ARGS)

simulate:
	@$(SUDO) containers/setup '$(VENV)'
	'$(BIN)/python' -m tests.simulation $(HISTORIES)

bench:
	@$(SUDO) containers/native/cluster check
	@$(SUDO) containers/setup '$(VENV)' --training --peers
	$(SUDO) '$(BIN)/python' -B -m benchmarks.cost
	$(SUDO) '$(BIN)/python' -B -m benchmarks.recovery $(BENCH_ARGS)

lint:
	@$(SUDO) containers/setup '$(VENV)'
	'$(BIN)/ruff' check .
	'$(BIN)/ruff' format --check .
	'$(BIN)/mypy'
	'$(BIN)/lint-imports'

clean:
	$(if $(ROOT)$(SUDO),$(SUDO) containers/native/cluster sweep)
	@if ls '$(CACHE)'/clusters/* >/dev/null 2>&1; then \
	  echo 'Stop these clusters first:' $$(ls '$(CACHE)/clusters') >&2; exit 1; fi
	$(SUDO) rm -rf '$(CACHE)' .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
