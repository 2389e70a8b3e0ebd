"""Builds a task's argv and environment, with its ranks, its setup and its image."""

from __future__ import annotations

import fcntl
import json
import os
import socket
from contextlib import suppress

from dunscaith.node import hooks, launchers
from dunscaith.node.failure import NotStartedError
from dunscaith.node.protocol import THIS_NODE, Place
from dunscaith.node.shell import watch_shells, with_setup
from dunscaith.node.warm_start import WarmStart, library_path_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

SIOCGIFADDR = 0x8915


class Command:
    def __init__(self, config: Config, place: Place, warm: WarmStart | None = None) -> None:
        self.config, self.place, self._warm = config, place, warm
        self._secrets: dict[str, str] = {}
        # The pipe from which the setup's EXIT trap learns that the command has ended.
        self.end_pipe = ""

    def read_secrets(self) -> None:
        if self.config["secrets"]:
            with open(self.config["secrets"]) as file:
                self._secrets = json.load(file)

    def enter_work_dir(self) -> None:
        try:
            os.chdir(self.config["workDir"])
        except OSError as error:
            raise NotStartedError(f"workDir {self.config['workDir']}: {error.strerror}") from None

    def environment(self) -> dict[str, str]:
        """Return the task's variables, in which the job file's override those that srun gave."""
        inherited = self.config["inherited"]
        own = dict(inherited if "script" in self.config else os.environ)
        from_step = self.config["script"].get("fromStep", {}) if "script" in self.config else {}
        own |= {name: os.environ[of] for name, of in from_step.items() if of in os.environ}
        own.pop("LC_CTYPE", None)  # Python may have set it
        # A task inherits the HOSTNAME of the job's first node, and bash would keep that.
        own |= {"PWD": self.config["workDir"], "HOSTNAME": socket.gethostname()}
        locale = {name: inherited[name] for name in inherited.keys() & {"LC_CTYPE"}}
        return {**own, **locale, **self._job_variables()}

    def build(
        self, masters: list[tuple[str, int]], server_port: int, pipe: str
    ) -> tuple[list[str], dict[str, str]]:
        """Return the argv and the environment that start the task's command.

        `masters` has the rendezvous address of each part. The scripts around the command report to
        the shim on `pipe`.
        """
        variables = {
            name: str(value)
            for name, value in self._distributed_variables(masters, server_port).items()
        } | hooks.hook_variables(self.config)
        if not launchers.wraps_workers(self.config):
            master = masters[self.config["part"]]
            argv = launchers.add_flags(self.config, self.place, master, self.environment(), pipe)
            if not self.config["launcher"]:
                argv = watch_shells(self.config, argv, pipe)
            return self.wrap(argv, variables, pipe)
        argv, worker_variables = launchers.wrap_workers(
            self.config, self.place, self._job_variables(), pipe
        )
        if at := (self.config["torchrun"] or {})["programAt"]:  # the position of worker.sh
            argv[at + 1 :] = watch_shells(self.config, argv[at + 1 :], pipe)
        return self.wrap(argv, variables, pipe, **worker_variables)

    def build_script(
        self, variables: dict[str, str], pipe: str
    ) -> tuple[list[str], dict[str, str]]:
        """Do as `build` does for a batch job's script, which gets no ranks."""
        argv = watch_shells(self.config, self.config["command"], pipe)
        return self.wrap(argv, variables | hooks.hook_variables(self.config), pipe)

    def wrap(
        self, argv: list[str], variables: dict[str, str], pipe: str, **worker_variables: str
    ) -> tuple[list[str], dict[str, str]]:
        """Return an argv with what must run before it, and the environment to start it with.

        Where the job has them, these are the setup, a warm start's `runtime/stand_in.py` and the
        arguments that enter the image. The setup and the image each write a line to `pipe` when
        they hand over to what follows.
        """
        wanted = variables | self._job_variables() | worker_variables
        environment = self.environment() | wanted
        if entrance := self.config["entrance"]:
            argv = [argument.replace(THIS_NODE, self.place.node) for argument in entrance] + argv
            for at, (name, value) in enumerate(wanted.items()):
                environment[f"DISPATCH_ENTER_{at}"] = f"{name}={value}"
            environment |= {"DISPATCH_ENTER_PIPE": pipe, "DISPATCH_ENTER_SHIM": str(os.getpid())}
            environment["PATH"] = self.config["inherited"].get("PATH", os.defpath)
        if self._warm:
            argv = self._warm.stand_in_argv(environment, pipe) + argv
        # The hooks go on PYTHONPATH last, after the setup and inside the image.
        adds_hooks = hooks.ARCHIVE in variables and not entrance
        if setup := self.config["setup"]:
            last = [hooks.PATH_LINE] if adds_hooks else []
            last += [library_path_line()] if self._warm else []
            argv = with_setup(setup, pipe, self.end_pipe, argv, "\n".join(last))
        return argv, hooks.on_python_path(environment) if adds_hooks and not setup else environment

    def _job_variables(self) -> dict[str, str]:
        pod = {"DISPATCH_ROLE": self.config["role"], "DISPATCH_REPLICA": str(self.place.node_rank)}
        return {**self._secrets, **self.config["given"], **(pod if self.place.pod else {})}

    def _distributed_variables(self, masters: list[tuple[str, int]], server_port: int) -> Json:
        """Return MASTER_ADDR, RANK and their like. Ranks are counted across all roles."""
        config, place, (address, port) = self.config, self.place, masters[0]
        variables: Json = {"MASTER_ADDR": address, "MASTER_PORT": port}
        variables["NODE_RANK"] = config["firstNode"] + place.node_rank
        if not config["torchrun"]:
            variables |= {"RANK": place.number, "WORLD_SIZE": config["tasks"]}
            variables["LOCAL_WORLD_SIZE"] = config["tasksPerNode"]
            variables |= {} if place.leads else config["stepGuard"]
            # With LOCAL_RANK, Hugging Face's Trainer uses only one GPU. Without it, each of
            # several tasks would train on its own.
            if config["nodes"] * config["tasksPerNode"] > 1 or config["workersPerNode"] == 1:
                variables["LOCAL_RANK"] = place.local
        if config["serves"]:
            variables |= {"PORT": server_port, "LWS_LEADER_ADDRESS": address}
            variables |= {"LWS_WORKER_INDEX": place.node_rank, "LWS_GROUP_SIZE": config["nodes"]}
            if config["nodes"] > 1 and (interface := _interface_to(address)):
                names = {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"} - self.environment().keys()
                variables |= dict.fromkeys(names, interface)
        if config["tasksPerNode"] == 1:
            variables |= launchers.torchrun_variables(config, place, *masters[config["part"]])
        return variables | _resource_variables(config, place, self.environment())


def _resource_variables(config: Config, place: Place, environment: dict[str, str]) -> Json:
    """Return the variables that tell scripts and frameworks which CPUs and GPUs the task has."""
    copies, shares = config["copies"], config["shares"]
    found: Json = {name: environment[of] for name, of in copies.items() if of in environment}
    for name, of in shares.items():
        if environment.get(of, "").isdecimal():
            found[name] = (
                environment.get(name) or int(environment[of]) // config["tasksPerNode"] or 1
            )
    if "JAX_LOCAL_DEVICE_IDS" not in environment and (own := _own_gpus(config, place, environment)):
        found["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, own))
    return found


def _own_gpus(config: Config, place: Place, environment: dict[str, str]) -> range | None:
    """Return the positions of a task's GPUs among the visible ones, for JAX.

    Return None where JAX's default is right, which is the one GPU at the task's local rank.
    """
    if config["torchrun"]:
        return None
    gpus = config["workersPerNode"]  # what a torchrun inside the command would be told
    share, seen = (
        gpus // config["tasksPerNode"],
        len(launchers.visible_devices(environment)) or gpus,
    )
    own = range(seen) if seen <= share else range(place.local * share, (place.local + 1) * share)
    return None if list(own) == [place.local] else own


def interfaces() -> dict[str, str]:
    """Return this node's IPv4 address on each network interface."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def _interface_to(address: str) -> str | None:
    """Return the network interface through which this node reaches an IPv4 host."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0]
        return next((name for name, each in interfaces().items() if each == own), None)
    return None
