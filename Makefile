# make demo          run a training job on a throwaway Slurm, preempt it, and see it finish
# make test          run every test; WORKERS=1 and PYTEST_ARGS='-k name' change how
# make test-quick    run all that needs no cluster, in about a minute and with no root
# make test-extras   run the tests of DeepSpeed, JAX, Optuna and Python 3.9; needs micromamba
# make test-docker   run the cluster tests in Docker; RELEASE=bookworm, trixie or forky
# make test-nfs      run jobs and the callbacks on real NFS, in a guest kernel; needs root
# make cluster       leave a cluster running in Docker, until `make cluster-down`
# make simulate      live 100,000 simulated histories
# make bench         measure recovery against other launchers, cost and speed; several hours
# make lint          ruff, mypy and import-linter
# make clean         delete all that the others downloaded
#
# The cluster needs root or Docker. With neither (SUDO=), the cluster tests are skipped.

# Most cluster tests wait for Slurm's timers, so it takes this many to keep two cores busy.
WORKERS ?= 10
PYTEST_ARGS ?=
RELEASE ?= bookworm
DOCKER_TESTS ?= tests/cluster
# With INSTALL=no, a target uses the venv as an earlier one left it.
INSTALL ?= yes
# With TORCH=no, Docker's image has no PyTorch.
TORCH ?= yes
HISTORIES ?= 100000
BENCH_ARGS ?=
ROOT := $(filter 0,$(shell id -u))
DOCKER := $(if $(ROOT),,$(shell containers/docker/cluster check 2>/dev/null && echo yes))
DRIVER ?= $(if $(DOCKER),docker,native)
SUDO ?= $(if $(ROOT)$(DOCKER),,$(shell command -v sudo))

# The native cluster's users must be able to read the venv, wherever the checkout is.
CACHE := $(if $(ROOT)$(SUDO),/var/cache,$(HOME)/.cache)/dunscaith
VENV := $(CACHE)/venv-$(firstword $(shell pwd -P | cksum))
BIN = $(VENV)/bin
# test-quick never uses sudo, so it has a venv of its own.
OWN_CACHE := $(if $(ROOT),/var/cache,$(HOME)/.cache)/dunscaith
QUICK := $(OWN_CACHE)/quick-$(notdir $(VENV))

# Under sudo, nothing may leave root's files in the checkout.
RUN = $(SUDO) env CI='$(CI)' DRIVER=$(DRIVER) RELEASE=$(RELEASE) TOOLS=$(TOOLS) INSTALL=$(INSTALL) \
  TORCH=$(TORCH) PYTHONDONTWRITEBYTECODE=1 HYPOTHESIS_STORAGE_DIRECTORY='$(VENV)/hypothesis'
WITH_CLUSTER = $(RUN) containers/with-cluster '$(VENV)'
PYTEST = '$(BIN)/pytest' -o cache_dir='$(VENV)/pytest' -n $(WORKERS) --dist loadgroup

.PHONY: demo test test-quick test-extras test-docker test-nfs image cluster cluster-down
.PHONY: simulate bench lint clean

demo:
	@$(if $(filter native,$(DRIVER)),$(SUDO) containers/native/cluster check)
	@$(WITH_CLUSTER) examples/demo '$(BIN)'

test: TOOLS = yes
test:
	@$(WITH_CLUSTER) $(PYTEST) $(PYTEST_ARGS)

# Many of these tests wait for a process, so there is one worker more than there are cores.
test-quick: WORKERS = $(shell cores=$$(nproc); echo $$((cores < 6 ? cores + 1 : 6)))
test-quick:
	@containers/setup '$(QUICK)' --quick
	@env -u PYTHONDONTWRITEBYTECODE HYPOTHESIS_STORAGE_DIRECTORY='$(QUICK)/hypothesis' \
	  '$(QUICK)/bin/pytest' -o cache_dir='$(QUICK)/pytest' -n $(WORKERS) --dist worksteal \
	  tests --ignore tests/cluster --histories 150 $(PYTEST_ARGS)

# A venv of its own, since the other frameworks behave differently where DeepSpeed is installed.
# With CI=true, a cluster that cannot start is a failure.
test-extras: VENV := $(VENV)-extras
test-extras: DRIVER = native
test-extras: CI = true
test-extras: WORKERS = 4
test-extras:
	@$(SUDO) containers/setup '$(VENV)' --training --extras
	@$(RUN) CALLBACKS_PYTHON='$(VENV)/python-3.9/bin/python' $(PYTEST) \
	  -m 'extras or callbacks' $(PYTEST_ARGS)

test-docker image cluster cluster-down: DRIVER = docker

test-docker: WORKERS = 6
test-docker:
	@$(WITH_CLUSTER) $(PYTEST) $(DOCKER_TESTS) $(PYTEST_ARGS)

# The guest has one processor, and starts programs several times more slowly.
test-nfs: DRIVER = native
test-nfs: TOOLS = yes
test-nfs:
	@$(SUDO) containers/native/cluster check
	@$(WITH_CLUSTER) env CLUSTER_TIMEOUT=400 containers/nfs/guest \
	  '$(BIN)/pytest' -p no:cacheprovider tests/nfs $(PYTEST_ARGS)

# Builds Docker's image, and leaves its engine running until `make cluster-down`.
image:
	@$(RUN) containers/docker/engine up
	@$(WITH_CLUSTER) true

cluster: image
	@$(RUN) containers/docker/cluster up play >/dev/null
	@echo 'For a shell on the login host: $(strip $(SUDO) containers/docker/cluster) exec play login hpc'
	@echo 'To remove the cluster: make cluster-down'

cluster-down:
	@$(RUN) containers/docker/cluster down play
	@$(RUN) containers/docker/engine down

simulate:
	@$(SUDO) containers/setup '$(VENV)'
	'$(BIN)/python' -m tests.simulation $(HISTORIES)

bench:
	@$(SUDO) containers/native/cluster check
	@$(SUDO) containers/setup '$(VENV)' --training --peers
	$(RUN) '$(BIN)/python' -m benchmarks.cost
	$(RUN) '$(BIN)/python' -m benchmarks.speed
	$(RUN) '$(BIN)/python' -m benchmarks.scripts
	$(RUN) '$(BIN)/python' -m benchmarks.sweeps
	$(RUN) '$(BIN)/python' -m benchmarks.hooks
	$(RUN) '$(BIN)/python' -m benchmarks.hangs
	$(RUN) '$(BIN)/python' -m benchmarks.long_run --save-steps 10 500
	$(RUN) '$(BIN)/python' -m benchmarks.recovery $(BENCH_ARGS)

lint:
	@$(SUDO) containers/setup '$(VENV)'
	'$(BIN)/ruff' check .
	'$(BIN)/ruff' format --check .
	'$(BIN)/mypy'
	'$(BIN)/lint-imports'

clean:
	$(if $(ROOT)$(SUDO),$(SUDO) containers/native/cluster sweep)
	$(SUDO) containers/docker/engine down
	@if ls -d '$(CACHE)'/*/*/shared 2>/dev/null; then \
	  echo 'Stop the clusters above first.' >&2; exit 1; fi
	rm -rf '$(OWN_CACHE)'/quick-*
	$(SUDO) rm -rf '$(CACHE)' .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
