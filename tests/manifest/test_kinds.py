"""Each kind with all its keys, and what each refuses."""

import json
import re
from datetime import timedelta

import pytest
import yaml

from dunscaith.errors import BadInputError
from dunscaith.manifest.model import Manifest
from dunscaith.manifest.standing import complete
from dunscaith.spec.server import Serving, Weights
from dunscaith.spec.settings import Images, Settings
from tests.manifest.reading import SMALLEST, manifest, read, refusal

ALL = tuple(SMALLEST)
MOUNTING, COMMANDED = ("job", "dev", "box"), ("job", "serve")
BUCKET = {"url": "https://s3.invalid/runs/7", "access_key": "id", "secret_key": "hush"}
# Each key, with what it needs beside it and the kinds that take it.
KEYS = {
    "name": ({"name": "fit-7"}, ALL),
    "description": ({"description": "any text"}, ALL),
    "ttl": ({"ttl": "8h"}, ALL),
    "resources": ({"resources": {"gpu": "h100:8", "cpu": 96, "memory": 1024}}, ALL),
    "env": ({"env": {"A": "b"}}, ALL),
    "env_file": ({"env_file": "/dev/null"}, ALL),
    "secrets_file": ({"secrets_file": "/dev/null"}, ALL),
    "queue": ({"queue": False}, ALL),
    "image": ({"image": "pytorch"}, MOUNTING),
    "workdir": ({"workdir": "."}, MOUNTING),
    "outputs": ({"outputs": "/out"}, MOUNTING),
    "outputs_s3": ({"outputs": "/out", "outputs_s3": BUCKET | {"region": "eu-1"}}, MOUNTING),
    "share": ({"share": "/share"}, MOUNTING),
    "volumes": ({"volumes": ["rows:/data"]}, MOUNTING),
    "run": ({"image": "pytorch", "run": "true"}, COMMANDED),
    "nodes": ({"nodes": 2}, COMMANDED),
    "debug": ({"debug": True}, COMMANDED),
    "secrets": ({"secrets": {"A": "b"}}, COMMANDED),
    "priority": ({"priority": 6}, COMMANDED),
    "max_restarts": ({"max_restarts": 1}, ("job",)),
    "roles": ({"roles": [{"name": "a"}]}, ("job",)),
    "serve": ({"serve": {"model": "M0123", "replicas": {"min": 0, "max": 3}}}, ("serve",)),
    "dev": ({"dev": {"ide": "vscode"}}, ("dev",)),
}
SETTINGS = Settings(
    images=Images(default="pytorch", presets={"pytorch": "/images/pytorch.sif"}),
    serving=Serving(models={"tiny": Weights(weights="/models/tiny")}),
)


def completed(text):
    assembly = read(text, settings=SETTINGS)
    return complete(assembly.manifest, assembly.job, SETTINGS)


def test_the_table_has_every_key():
    assert {"kind", *KEYS} == set(Manifest.model_fields)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("key", KEYS)
def test_a_kind_takes_its_keys_and_no_other(kind, key):
    keys, kinds = KEYS[key]
    if kind in kinds:
        assert key in read(manifest(kind, **keys)).manifest.model_fields_set
    else:
        assert re.search(f"/{key} is|serve's {key} needs", refusal(manifest(kind, **keys)))


def test_a_job_with_every_key_becomes_a_job_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("PLAIN=1")
    (tmp_path / ".env.secrets").write_text("QUIET=2")
    keys = {k: v for each, kinds in KEYS.values() if "job" in kinds for k, v in each.items()}
    keys |= {"roles": None, "secrets": {"HUB": "hush"}}
    keys |= {"env_file": ".env", "secrets_file": ".env.secrets"}
    job = completed(text := manifest(**keys))
    file, launch, [rule] = job.file, job.launch, job.file.recovery.rules
    assert (job.name, file.nodes, file.gpus_per_node, file.work_dir) == ("fit-7", 2, 8, ".")
    assert dict(job.resources) == {"gpu_type": "h100", "cpus_per_node": 96, "memory": 1 << 20}
    assert (rule.action, rule.budget, "cancelled" in rule.on) == ("resubmit", 1, False)
    assert (file.env, launch.secrets) == ({"A": "b", "PLAIN": "1"}, {"HUB": "hush", "QUIET": "2"})
    assert (launch.snapshot, launch.ttl, launch.debug) == (True, *map(hours, (8, 1)))
    assert (launch.queue, launch.priority, launch.outputs_s3.region) == (False, 6, "eu-1")
    assert "hush" not in repr(job)
    for saved in (json.dumps(yaml.safe_load(text)), text.replace("\n", "\r\n").encode("utf-16")):
        assert completed(saved) == job


def hours(count):
    return timedelta(hours=count)


def test_defaults():
    job = completed(manifest(resources={"gpu": "h100"}))
    assert re.fullmatch("job-[0-9a-f]{6}", job.name)
    assert (job.file.gpus_per_node, job.file.recovery.rules) == (1, ())
    assert (job.launch.image, job.launch.queue, job.launch.snapshot) == ("pytorch", True, False)
    assert read(manifest()).job.plan.command == ("bash", "-c", "python fit.py")
    assert dict(read(manifest("serve")).manifest.serve.replicas) == {"min": 1, "max": 1}


def test_a_role_inherits_what_it_leaves_out():
    sampler = {"name": "sampler", "run": "sample", "replicas": 2, "env": {"PORT": "8000"}}
    roles = [
        {"name": "learner", "resources": {"cpu": 2}, "image": "other:1"},
        sampler | {"resources": {"gpu": "a100"}},
    ]
    top = {"image": "registry.invalid/rl:1", "resources": {"gpu": "h100:4", "cpu": 8, "memory": 2}}
    job = read(manifest(roles=roles, **top)).job
    shapes = [
        (r.image, r.command[-1], r.gpu_type, r.gpus_per_node, r.cpus_per_node, r.memory, r.replicas)
        for r, _ in job.roles
    ]
    assert shapes == [
        ("other:1", "python fit.py", "h100", 4, 2, 2048, 1),
        ("registry.invalid/rl:1", "sample", "a100", 1, 8, 2048, 2),
    ]
    assert (job.file.nodes, job.roles[1][0].env) == (3, {"PORT": "8000"})


def test_the_three_modes_of_a_serve():
    managed = completed(manifest("serve"))
    assert (managed.launch.image, managed.file.env["DISPATCH_MODEL_PATH"]) == (None, "/models/tiny")
    assert "vllm serve" in managed.plan.command[-1]
    run = 'role=leader; [ "$LWS_WORKER_INDEX" = 0 ] || role=worker\nmine --as $role\n'
    custom = completed(manifest("serve", image="mine:1", run=run, nodes=2))
    assert custom.launch.volumes == ("/models/tiny:/home/model:ro",)
    assert (custom.plan.command[-1], custom.file.nodes) == (run, 2)
    own = completed(manifest("serve", image="mine:1", run="mine", serve={"served_name": "m"}))
    assert (own.launch.volumes, own.file.env) == ((), {"DISPATCH_MODEL_NAME": "m"})


@pytest.mark.parametrize(("ide", "program"), [(None, "jupyter-lab"), ("vscode", "code-server")])
def test_a_dev_runs_its_ide(ide, program):
    assert f"exec {program}" in completed(manifest("dev", dev={"ide": ide})).plan.command[-1]


@pytest.mark.parametrize(("image", "runs"), [("pytorch", False), ("mine:1", True)])
def test_a_box_runs_the_entry_point_of_a_custom_image(image, runs):
    assert ("runscript" in completed(manifest("box", image=image)).plan.command[-1]) == runs


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "/kind is missing"),
        ("- kind: job", "write a mapping"),
        ("kind: Job\nrun: x", '"job"'),
        ("command: [x]\nnodes: 1", "run it with `dunscaith submit`"),
        ("kind: job", "/run is missing"),
        ("kind: job\nrun: x\nrun: y", "line 3"),
        ("kind: job\nrun: x\nworkdir: ~", "YAML reads that as no value"),
        (manifest(run=["a", "b"]), "one shell command"),
        (manifest(gpu="h100"), "move it under resources"),
        (manifest(maxRestarts=1), 'did you mean "max_restarts"'),
        (manifest(resources={"gpus": 1}), 'did you mean "gpu"'),
        *((manifest(name=name), "/name") for name in ("Fit", "a_b", "a" * 41, "", "a\n")),
        *((manifest(resources={"gpu": g}), "TYPE:COUNT") for g in (8, "8", "h100:0", "a,b:1")),
        *((manifest(resources={"memory": m}), "/memory") for m in ("4G", 0, True, float("inf"))),
        *((manifest(priority=priority), "/priority") for priority in (0, 7, "5", 1.5)),
        *((manifest(ttl=ttl), "/ttl") for ttl in ("0s", 8, "-1h")),
        *((manifest(outputs=path), "absolute path") for path in ("out", "/", "/a/../b")),
        *((manifest(volumes=[each]), "/volumes/0") for each in ("rows", "rows:data", "/a:/b")),
        (manifest(nodes=0), "/nodes"),
        (manifest(max_restarts=-1), "/max_restarts"),
        (manifest(queue="no"), "/queue"),
        (manifest(outputs="/a", share="/a/"), "something else is mounted there"),
        (manifest(outputs="/workspace", workdir="."), "something else is mounted there"),
        (manifest(outputs_s3=BUCKET), "set outputs too"),
        (manifest(outputs="/o", outputs_s3={"url": "s3://b"}), "access_key is missing"),
        (manifest(outputs="/o", outputs_s3=BUCKET | {"url": "https://a:hush@b/c"}), "credentials"),
        (manifest(env={"A": "1"}, secrets={"A": "hush"}), "it is a secret too"),
        (manifest(secrets={"A": ["hush"]}), "/secrets/A"),
        (manifest(roles=[{"name": "a"}], nodes=2), "with roles"),
        (manifest(roles=[]), "/roles"),
        (manifest(roles=[{"name": "a"}, {"name": "a"}]), "role 0 has this name too"),
        (manifest(roles=[{"name": "A"}]), "lowercase"),
        (manifest(roles=[{"name": "a", "replicas": 0}]), "/roles/0/replicas"),
        (manifest(roles=[{"name": "a", "run": "x"}, {"name": "b"}], run=None), "/roles/1/run"),
        (manifest("dev", dev={"ide": "vim"}), "jupyter"),
        (manifest("serve", resources=None), "needs a GPU"),
        (manifest("serve", serve=None), "/serve"),
        (manifest("serve", run="x"), "/image is missing"),
        (manifest("serve", run="x", image="y:1", serve={}), "served_name"),
        (manifest("serve", serve={"model": "m", "replicas": {"min": 2}}), "more than max"),
        (manifest("serve", serve={"model": "m", "replicas": {"max": 2}}, nodes=2), "cannot scale"),
    ],
)
def test_a_refusal_names_the_cause_and_no_secret(text, said):
    message = refusal(text)
    assert message.startswith("manifest m.yaml: ")
    assert said in message
    assert "hush" not in message


def test_a_box_takes_no_secrets_from_a_file_either(tmp_path):
    (tmp_path / "secrets").write_text("A=b")
    assert "takes no secrets" in refusal(manifest("box", secrets_file=str(tmp_path / "secrets")))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (manifest("serve", nodes=2), "needs a run of its own"),
        (manifest("serve", env={"PORT": "80"}), "dunscaith sets PORT"),
        (manifest("dev", env={"JUPYTER_TOKEN": ""}), "dunscaith sets JUPYTER_TOKEN"),
    ],
)
def test_what_cannot_be_served(text, said):
    with pytest.raises(BadInputError, match=said):
        completed(text)
