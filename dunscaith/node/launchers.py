"""What `accelerate launch` and `deepspeed` are told of this node's place."""

from __future__ import annotations

import os

from dunscaith.node.protocol import Place
from dunscaith.node.resources import visible_devices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

# A flag of accelerate's outranks its config file, whose FSDP or DeepSpeed would be lost. Which file
# that is can be told only after the setup and inside the image, so this runs there.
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


def wire(
    config: Config, place: Place, master: tuple[str, int], environment: dict[str, str], pipe: str
) -> list[str]:
    """The command. Flags go first, so that a port of the user's own outranks this one."""
    argv, launcher = list(config["command"]), config["launcher"]
    if not launcher:
        return argv
    at = launcher["flagsAt"]
    if launcher["name"] == "deepspeed":
        argv[at:at] = _deepspeed(config, launcher, place, master, environment)
        return argv
    argv[at:at] = _accelerate(config, place, master)
    mode = "--multi_gpu" * launcher["suppliesMode"]
    total = config["nodes"] * config["workersPerNode"]
    count = f"--num_processes={total}" * launcher["suppliesCount"]
    if not (mode or count):
        return argv
    terms = (pipe, str(at), str(config["nodes"]), mode, count, launcher["configFile"] or "")
    return ["/bin/bash", "-pc", UNLESS_CONFIGURED, "accelerate", *terms, *argv]


def _accelerate(config: Config, place: Place, master: tuple[str, int]) -> list[str]:
    address, port = master
    flags = [f"--machine_rank={place.node_rank}", f"--main_process_port={port}"]
    flags.append(f"--main_process_ip={f'[{address}]' if ':' in address else address}")
    if (config["torchrun"] or {}).get("c10d"):
        flags.append(f"--rdzv_conf=is_host={int(place.leads)}")
    return flags


def _deepspeed(
    config: Config,
    launcher: Json,
    place: Place,
    master: tuple[str, int],
    environment: dict[str, str],
) -> list[str]:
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
    alone = ["--no_ssh", f"--node_rank={place.node_rank}"] if len(hosts) > 1 else ["--no_ssh_check"]
    meeting = [f"--master_addr={address}", f"--master_port={port}"]
    return [f"--hostfile={hostfile}", f"--include={include}", *alone, *meeting]
