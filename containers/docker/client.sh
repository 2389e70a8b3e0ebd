# Finds the Docker engine: the one that ./engine started, or else the machine's.
# shellcheck shell=bash

if ((EUID == 0)); then cache=/var/cache/dunscaith; else cache=$HOME/.cache/dunscaith; fi
engine=$cache/engine
export RELEASE=${RELEASE:-bookworm}

fail() { echo "${0##*/}: $1" >&2; exit "${2:-1}"; }

use_own_engine() {
  export DOCKER_HOST=unix://$engine/docker.sock DOCKER_CONFIG=$engine/client
  export PATH=$engine/usr/bin:$engine/usr/sbin:$PATH
  unset DOCKER_CONTEXT
}

has_engine() { timeout 20 docker version &>/dev/null; }

# Where the machine's apt finds Debian.
debian_mirror() {
  # shellcheck disable=SC2016  # apt expands it
  apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$'
}

# Unpacks packages of one Debian release, without their dependencies, and installs nothing.
unpack() {  # DIRECTORY RELEASE PACKAGE...
  local target=$1 release=$2 deb apt
  shift 2
  mkdir -p "$target/apt/lists/partial"
  echo "deb $(debian_mirror) $release main" >"$target/apt/sources.list"
  apt=(apt-get -qq -o Dir::State::lists="$target/apt/lists" -o Dir::Cache="$target/apt"
    -o Dir::Etc::sourcelist="$target/apt/sources.list" -o Dir::Etc::sourceparts=-
    -o Dir::State::status=/dev/null -o APT::Sandbox::User=root)
  "${apt[@]}" update --error-on=any
  (cd "$target/apt" && "${apt[@]}" download "$@")
  for deb in "$target"/apt/*.deb; do dpkg-deb --extract "$deb" "$target"; done
  rm -r "$target/apt"
}

if [[ -S $engine/docker.sock ]]; then use_own_engine; fi
