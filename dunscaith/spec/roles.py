"""A job file's roles, each with what it inherits from the job."""

from dunscaith.spec.job import JobFile
from dunscaith.spec.launch import Launch, Role
from dunscaith.spec.launchers.parser import CommandError
from dunscaith.spec.launchers.plan import LaunchPlan
from dunscaith.spec.launchers.planner import plan_launch
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.mistakes import KeyPath


def plan_roles(
    document: Document, place: KeyPath, file: JobFile, launch: Launch
) -> tuple[tuple[Role, LaunchPlan], ...]:
    if not launch.roles:
        return ()
    total = sum(role.replicas for role in launch.roles)
    if file.nodes != total and document.is_sound("nodes"):
        document.complain(("nodes",), f"write {total}, the sum of the roles' replicas")
    if file.procs_per_node:
        document.complain(("procsPerNode",), "remove it, since each replica of a role is one task")
    planned = []
    for at, given in enumerate(launch.roles):
        inherited = {
            "command": given.command or file.command,
            "image": given.image or launch.image,
            "gpus_per_node": file.gpus_per_node,
        }
        if given.gpus_per_node is not None:
            del inherited["gpus_per_node"]
        role = given.model_copy(update=inherited)
        try:
            planned.append((role, _plan(role, launch)))
        except CommandError as error:
            command = (*place, at, "command") if given.command else ("command",)
            for word, remedy in error.remedies.items():
                document.complain((*command, word), f"for role {role.name}, {remedy}")
    return tuple(planned)


def _plan(role: Role, launch: Launch) -> LaunchPlan:
    gpus = role.gpus_per_node or 0
    return plan_launch(
        role.command, nodes=role.replicas, gpus_per_node=gpus, launcher=launch.launcher
    )
