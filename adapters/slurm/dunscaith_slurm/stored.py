"""A job's Slurm options as its record stores them, without the job file's validation."""

from pydantic import ValidationError

from dunscaith.adapter import Options
from dunscaith.errors import NewerFormatError
from dunscaith.policy.fact import Stored
from dunscaith.spec.size import Mebibytes


class StoredOptions(Stored):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    exclude: tuple[str, ...] = ()
    cpus_per_node: int | None = None
    memory: Mebibytes | None = None
    exclusive: bool = False
    nice: int | None = None
    sbatch_args: tuple[str, ...] = ()
    srun_args: tuple[str, ...] = ()
    directives: tuple[str, ...] = ()
    gpu_request: str = "gres"
    follow_up_partition: str | None = None
    priority_qos: dict[str, str] = {}  # noqa: RUF012  # pydantic copies it
    schedules_memory: bool = True
    keep_env: tuple[str, ...] = ()


def read_options(options: Options) -> StoredOptions:
    try:
        return StoredOptions.model_validate(options)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise NewerFormatError(f'its Slurm option "{key}" needs a newer dunscaith') from None
