"""The scheduler in memory keeps the contract that the real ones do."""

from types import SimpleNamespace

from tests.adapters.contract import keep_contract
from tests.simulation.disk import SharedDisk
from tests.simulation.slurm import Client, Slurm
from tests.simulation.world import World


def test_the_contract(tmp_path):
    world = World(0)
    slurm = Slurm(
        world, SharedDisk(world), lambda run: world.spawn("job", lambda: world.sleep(600))
    )
    unwatched = SimpleNamespace(on_submit=lambda request: None, on_order=lambda verb, job: None)
    keep_contract(Client(slurm, unwatched), tmp_path, world.run)
