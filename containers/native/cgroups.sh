# shellcheck shell=bash
# A cluster's cgroups: one tree for the cluster, with a branch for each host.
# The file $dir/cgroups lists the tree's root in each hierarchy.

cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

cgroup_version() { if cgroup_v2; then echo v2; else echo v1; fi; }

# Prints the cgroups under which a cluster's tree can be made.
cgroup_parents() {
  local controller own
  if cgroup_v2; then
    # Not the caller's own cgroup: one that holds processes cannot pass on its controllers.
    grep -qw memory /sys/fs/cgroup/cgroup.subtree_control && echo /sys/fs/cgroup
  else
    for controller in memory freezer; do
      own=/sys/fs/cgroup/$controller$(sed -n "s/^[0-9]*:$controller://p" /proc/self/cgroup)
      [[ -e $own/tasks ]] || own=/sys/fs/cgroup/$controller  # a container sees only its own
      [[ -e $own/tasks ]] || return 1
      echo "${own%/}"
    done
  fi
}

cgroup_create() {  # DIR
  local root
  cgroup_parents | sed "s|\$|/dunscaith-${1##*/}|" >"$1/cgroups"
  while read -r root; do
    mkdir -p "$root"
    if cgroup_v2; then cgroup_delegate "$root"; fi
  done <"$1/cgroups"
}

cgroup_delegate() {  # CGROUP
  sed 's/[^ ]\+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

cgroup_join() {  # DIR HOST
  local root
  while read -r root; do
    mkdir -p "$root/$2"
    echo 0 >"$root/$2/cgroup.procs"
  done <"$1/cgroups"
}

# Inside a new cgroup namespace: shows the host's branch as the whole hierarchy.
cgroup_mount() {  # VERSION
  local controller
  if [[ $1 == v2 ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # The layout that systemd would have made, which Slurm expects.
    mkdir /sys/fs/cgroup/{init.scope,system.slice}
    echo 0 >/sys/fs/cgroup/init.scope/cgroup.procs
    cgroup_delegate /sys/fs/cgroup
    cgroup_delegate /sys/fs/cgroup/system.slice
  else
    mount -t tmpfs -o mode=755 cgroup /sys/fs/cgroup
    for controller in memory freezer; do
      mkdir "/sys/fs/cgroup/$controller"
      mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
    done
  fi
}

# Removes the tree, or one host's branch. Fails while a process is still in it.
cgroup_remove() {  # DIR [HOST]
  local root status=0
  [[ -e $1/cgroups ]] || return 0
  while read -r root; do
    root+=/${2:-}
    [[ -d $root ]] || continue
    # Under v1 a suspended job does not die until it is thawed.
    find "$root" -name freezer.state -exec sh -c 'echo THAWED >"$1"' - {} \;
    find "$root" -depth -type d -delete || status=1
  done <"$1/cgroups"
  return $status
}
