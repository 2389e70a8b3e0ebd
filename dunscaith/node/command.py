"""A task's argv and environment: its ranks, its setup and its image."""

from __future__ import annotations

import fcntl
import json
import os
import socket
from contextlib import suppress

from dunscaith.node import launchers, resources, torchrun
from dunscaith.node.failure import NotStartedError
from dunscaith.node.protocol import THIS_NODE, Place
from dunscaith.node.shell import set_up, watch_shells
from dunscaith.node.warm_start import WarmStart, own_libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json

SIOCGIFADDR = 0x8915


class Command:
    def __init__(self, config: Config, place: Place, warm: WarmStart | None = None) -> None:
        self.config, self.place, self._warm = config, place, warm
        self._secrets: dict[str, str] = {}
        # Where the setup's EXIT trap learns that the command has ended.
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
        """The job file's variables outrank the node's, and those the submitter's."""
        inherited, own = self.config["inherited"], dict(os.environ)
        own.pop("LC_CTYPE", None)  # Python may have set it
        # A task inherits the HOSTNAME of the job's first node, and bash would keep that.
        own |= {"PWD": self.config["workDir"], "HOSTNAME": socket.gethostname()}
        locale = {name: inherited[name] for name in inherited.keys() & {"LC_CTYPE"}}
        return {**own, **locale, **self._given()}

    def build(
        self, masters: list[tuple[str, int]], server_port: int, pipe: str
    ) -> tuple[list[str], dict[str, str]]:
        """`masters` says where each part's workers meet."""
        wiring = {name: str(value) for name, value in self._wiring(masters, server_port).items()}
        if not torchrun.wraps_workers(self.config):
            master = masters[self.config["part"]]
            argv = launchers.wire(self.config, self.place, master, self.environment(), pipe)
            if not self.config["launcher"]:
                argv = watch_shells(self.config, argv, pipe)
            return self.dress(argv, wiring, pipe)
        argv, wrapping = torchrun.wrap(self.config, self.place, self._given(), pipe)
        if at := (self.config["torchrun"] or {})["programAt"]:  # there worker.sh now stands
            argv[at + 1 :] = watch_shells(self.config, argv[at + 1 :], pipe)
        return self.dress(argv, wiring, pipe, **wrapping)

    def dress(
        self, argv: list[str], wiring: dict[str, str], pipe: str, **wrapping: str
    ) -> tuple[list[str], dict[str, str]]:
        """Put the setup and the image before a command. Each says on `pipe` that it is through."""
        meant = wiring | self._given() | wrapping
        environment = self.environment() | meant
        if entrance := self.config["entrance"]:
            argv = [word.replace(THIS_NODE, self.place.node) for word in entrance] + argv
            for at, (name, value) in enumerate(meant.items()):
                environment[f"DISPATCH_ENTER_{at}"] = f"{name}={value}"
            environment |= {"DISPATCH_ENTER_PIPE": pipe, "DISPATCH_ENTER_SHIM": str(os.getpid())}
            environment["PATH"] = self.config["inherited"].get("PATH", os.defpath)
        if self._warm:
            argv = self._warm.stand_in(environment, pipe) + argv
        if setup := self.config["setup"]:
            argv = set_up(setup, pipe, self.end_pipe, argv, own_libraries() if self._warm else "")
        return argv, environment

    def _given(self) -> dict[str, str]:
        pod = {"DISPATCH_ROLE": self.config["role"], "DISPATCH_REPLICA": str(self.place.node_rank)}
        return {**self._secrets, **self.config["given"], **(pod if self.place.pod else {})}

    def _wiring(self, masters: list[tuple[str, int]], server_port: int) -> Json:
        """These ranks count through the whole job."""
        config, place, (address, port) = self.config, self.place, masters[0]
        wiring: Json = {"MASTER_ADDR": address, "MASTER_PORT": port}
        wiring["NODE_RANK"] = config["firstNode"] + place.node_rank
        if not config["torchrun"]:
            wiring |= {"RANK": place.number, "WORLD_SIZE": config["tasks"]}
            wiring["LOCAL_WORLD_SIZE"] = config["tasksPerNode"]
            # With it, Trainer uses one GPU. With none, it would train apart in each of many tasks.
            if config["nodes"] * config["tasksPerNode"] > 1 or config["workersPerNode"] == 1:
                wiring["LOCAL_RANK"] = place.local
        if config["serves"]:
            wiring |= {"PORT": server_port, "LWS_LEADER_ADDRESS": address}
            wiring |= {"LWS_WORKER_INDEX": place.node_rank, "LWS_GROUP_SIZE": config["nodes"]}
            if config["nodes"] > 1 and (interface := _interface_to(address)):
                names = {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"} - self.environment().keys()
                wiring |= dict.fromkeys(names, interface)
        if config["tasksPerNode"] == 1:
            wiring |= torchrun.rendezvous(config, place, *masters[config["part"]])
        return wiring | resources.variables(config, place, self.environment())


def interfaces() -> dict[str, str]:
    """This node's IPv4 address on each."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def _interface_to(address: str) -> str | None:
    """The one by which this node reaches an IPv4 host."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0]
        return next((name for name, each in interfaces().items() if each == own), None)
    return None
