"""Tells torchrun, and the launchers that stand on it, this node's rank and where to meet."""

from __future__ import annotations

import os

from dunscaith.node.protocol import Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# Adds --multi_gpu and --num_processes unless accelerate's config file covers them. A flag overrides
# that file, whose FSDP or DeepSpeed would be lost. Which file applies is known only after the setup
# and inside the image, so this script runs there.
UNLESS_CONFIGURED = r"""
__pipe=$1 __at=$2 __nodes=$3 __mode=$4 __count=$5
__file=${6:-${HF_HOME:-${XDG_CACHE_HOME:-~/.cache}/huggingface}/accelerate/default_config.yaml}
shift 6
__says() { grep -qsiE -- "(^|^[^#]*[{,]) *\"?$1\"? *: *[\"']?($2)\b" "$__file"; }
__fits() { __says num_machines "$__nodes" || { ((__nodes == 1)) && ! __says num_machines '\w+'; }; }
__counts() { __says num_processes '[0-9]+' || __says distributed_type NO; }
type -P -- "$1" >/dev/null || { echo "absent 0 0" >"$__pipe"; exit 127; }
if __says distributed_type '\w+' && ! __says distributed_type 'NO|MULTI_CPU'; then __mode=; fi
if [[ $__count ]] && __fits && __counts; then
  __count=
  # The file asks for one plain child, which gets the ranks of any lone task.
  if [[ $__mode ]] && ((__nodes == 1)); then
    __mode=
    export RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1
  fi
fi
if [[ $__mode ]] && __says use_cpu true; then export ACCELERATE_USE_CPU=true; fi
exec -- "${@:1:__at}" $__mode $__count "${@:__at+1}"
"""
# The launcher that is told by variables, and not by flags.
LLAMA_FACTORY = "llamafactory"


def wraps_workers(config: Config) -> bool:
    """Return whether the command is torchrun, and runs worker.sh in place of each worker."""
    return bool((config["torchrun"] or {}).get("wrapsWorkers"))


def torchrun_variables(config: Config, place: Place, address: str, port: int) -> Json:
    """Return the PET_* variables that stand for torchrun's flags. Ranks count within one role."""
    flags = config["torchrun"] or {}
    variables: Json = {"PET_NNODES": config["nodes"], "PET_NODE_RANK": place.node_rank}
    variables |= {"PET_MASTER_ADDR": address, "PET_MASTER_PORT": port}
    variables["PET_NPROC_PER_NODE"] = config["workersPerNode"]
    if wraps_workers(config) and not flags["restarts"]:
        # Where the scheduler signals torchrun itself, it must not cut a save short.
        variables["PET_SHUTDOWN_TIMEOUT"] = 86400
    if (config["launcher"] or {}).get("name") == LLAMA_FACTORY:
        variables |= {"FORCE_TORCHRUN": 1, "NNODES": config["nodes"]}
        variables |= {"NPROC_PER_NODE": config["workersPerNode"], "NODE_RANK": place.node_rank}
        variables |= {"MASTER_ADDR": address, "MASTER_PORT": port}
    if ":" in address or flags.get("c10d"):
        host = f"[{address}]" if ":" in address else address
        variables["PET_RDZV_ENDPOINT"] = f"{host}:{port}"
    if flags.get("c10d"):
        variables["PET_RDZV_ID"] = os.path.basename(os.path.dirname(config["logs"]))
        variables["PET_RDZV_CONF"] = f"is_host={int(place.leads)}"
        if place.leads:
            variables["PET_LOCAL_ADDR"] = address
    return variables


def wrap_workers(
    config: Config, place: Place, given: dict[str, str], pipe: str
) -> tuple[list[str], dict[str, str]]:
    """Return the argv and the variables that make torchrun start each worker through worker.sh."""
    argv, flags = list(config["command"]), config["torchrun"] or {}
    python, variables = given.get("PYTHON_EXEC", "parent"), {}
    if flags["programAt"] is None:
        variables["PYTHON_EXEC"] = config["worker"]
    else:
        argv.insert(flags["programAt"], config["worker"])
        python = ""
    variables["DISPATCH_WORKER_PYTHON"] = python
    variables["DISPATCH_WORKER_PIPE"] = pipe
    variables["DISPATCH_WORKER_LOGS"] = os.path.join(config["logs"], place.stem)
    variables["DISPATCH_WORKER_RESTARTS"] = "yes" if flags["restarts"] else ""
    variables["DISPATCH_WORKER_REDIRECTED"] = "yes" if flags.get("redirects") else ""
    return argv, variables


def add_flags(
    config: Config, place: Place, master: tuple[str, int], environment: dict[str, str], pipe: str
) -> list[str]:
    """Return the command, with the flags that accelerate or deepspeed needs on this node.

    They go before the user's flags, so that a port that the user gives overrides ours.
    """
    argv, launcher = list(config["command"]), config["launcher"]
    if not launcher:
        return argv
    at = launcher["flagsAt"]
    if launcher["name"] == LLAMA_FACTORY:
        return argv
    if launcher["name"] == "deepspeed":
        argv[at:at] = _deepspeed_flags(config, launcher, place, master, environment)
        return argv
    argv[at:at] = _accelerate_flags(config, place, master)
    mode = "--multi_gpu" if launcher["suppliesMode"] else ""
    total = config["nodes"] * config["workersPerNode"]
    count = f"--num_processes={total}" if launcher["suppliesCount"] else ""
    if not (mode or count):
        return argv
    arguments = (pipe, str(at), str(config["nodes"]), mode, count, launcher["configFile"] or "")
    return ["/bin/bash", "-pc", UNLESS_CONFIGURED, "accelerate", *arguments, *argv]


def _accelerate_flags(config: Config, place: Place, master: tuple[str, int]) -> list[str]:
    address, port = master
    flags = [f"--machine_rank={place.node_rank}", f"--main_process_port={port}"]
    flags.append(f"--main_process_ip={f'[{address}]' if ':' in address else address}")
    if (config["torchrun"] or {}).get("c10d"):
        flags.append(f"--rdzv_conf=is_host={int(place.leads)}")
    return flags


def _deepspeed_flags(
    config: Config,
    launcher: Json,
    place: Place,
    master: tuple[str, int],
    environment: dict[str, str],
) -> list[str]:
    """Write a hostfile, and return the flags that make deepspeed start only this node's workers."""
    address, port = master
    if not launcher["suppliesCount"]:
        return [f"--master_port={port}"]
    # deepspeed writes these over CUDA_VISIBLE_DEVICES. Of the other nodes it takes only the count.
    workers, slots = config["workersPerNode"], visible_devices(environment)
    if len(slots) < workers or not all(map(str.isdecimal, slots)):
        slots = [str(slot) for slot in range(workers)]
    hosts = [f"node{rank}" for rank in range(config["nodes"])]
    hostfile = os.path.join(config["ends"], f".hostfile-{place.number}")
    with open(hostfile, "w") as file:
        file.writelines(f"{host} slots={max(map(int, slots)) + 1}\n" for host in hosts)
    include = "@".join(f"{host}:{','.join(slots[:workers])}" for host in hosts)
    no_ssh = (
        ["--no_ssh", f"--node_rank={place.node_rank}"] if len(hosts) > 1 else ["--no_ssh_check"]
    )
    rendezvous = [f"--master_addr={address}", f"--master_port={port}"]
    return [f"--hostfile={hostfile}", f"--include={include}", *no_ssh, *rendezvous]


def visible_devices(environment: dict[str, str]) -> list[str]:
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else []
