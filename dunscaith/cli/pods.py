"""dunscaith pods, and the options that choose among them"""

import click

from dunscaith.cli import options
from dunscaith.cli.text import show, show_json, table
from dunscaith.engine.host import Host
from dunscaith.query.pods import Pod, PodChoice, pods_of
from dunscaith.query.status import present
from dunscaith.records.lookup import find_job


def pod_options(command: options.F) -> options.F:
    """Add an option for each field of a PodChoice."""
    for option in (
        click.option("--pod", help="By its name, as `dunscaith pods` lists them."),
        click.option("--replica", type=click.IntRange(0), metavar="N", help="Counted from 0."),
        click.option("--role", help="Only this role's pods."),
    ):
        command = option(command)
    return command


def find_pods(host: Host, reference: str, choice: PodChoice) -> list[Pod]:
    if service := options.service(host, reference):
        from dunscaith.groups.service.status import service_pods

        return choice.among(service_pods(service))
    return choice.among(pods_of(find_job(host.root, reference)))


@click.command()
@options.job_argument
@pod_options
@options.json_option
@options.root_option
def pods(job: str, role: str | None, replica: int | None, pod: str | None, as_json: bool) -> None:
    """List a job's pods: what runs on each node, for each role.

    \b
    Example: dunscaith pods rl-disagg
    """
    host = options.host()
    found = find_pods(host, job, PodChoice(role, replica, pod))
    present(host, list({each.record.id: each.record for each in found}.values()))
    rows = [
        {
            "name": each.name,
            "role": each.role,
            "replica": each.replica,
            "job": each.record.id,
            "state": each.record.state.state,
            "node": each.node(each.record.state.attempt.number),
            "gpus": each.record.job.parts[each.part].gpus_per_node,
            "attempt": each.record.state.attempt.number,
        }
        for each in found
    ]
    if as_json:
        show_json(rows)
        return
    columns = {"name": "Pod", "state": "State", "node": "Node", "gpus": "GPUs", "attempt": "Try"}
    cells = [["-" if row[key] is None else str(row[key]) for key in columns] for row in rows]
    show(*table([list(columns.values()), *cells]))
