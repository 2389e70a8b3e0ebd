"""What a task may use: its limits, and the variables that tell scripts and frameworks."""

from __future__ import annotations

import os
import resource

from dunscaith.node.protocol import Place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dunscaith.node.protocol import Config, Json


def take_on_limits(config: Config) -> None:
    """The scheduler gives those of whoever queued the attempt, which may have been cron."""
    for name, text in config["limits"].items():
        if name == "umask":
            os.umask(int(text, 8))
            continue
        kind, soft = getattr(resource, name), int(text)
        _, hard = resource.getrlimit(kind)
        if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
            soft = hard
        resource.setrlimit(kind, (soft, hard))


def variables(config: Config, place: Place, environment: dict[str, str]) -> Json:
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


def visible_devices(environment: dict[str, str]) -> list[str]:
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else []


def _own_gpus(config: Config, place: Place, environment: dict[str, str]) -> range | None:
    """Their positions among those that it sees. JAX would take only the one at its local rank."""
    if config["torchrun"]:
        return None
    gpus = config["workersPerNode"]  # what a torchrun inside the command would be told
    share, seen = gpus // config["tasksPerNode"], len(visible_devices(environment)) or gpus
    own = range(seen) if seen <= share else range(place.local * share, (place.local + 1) * share)
    return None if list(own) == [place.local] else own
