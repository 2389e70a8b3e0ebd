"""Outputs go to a real S3 server, which is SeaweedFS on the login host."""

import json
import subprocess
from uuid import uuid4

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import story
from tests.cluster.test_secrets import holders, outputs, traces

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("images")]

KEYS = {"access_key": f"a{uuid4().hex}", "secret_key": f"s{uuid4().hex}"}
ENDPOINT = "http://login:8333"
CLIENT = """
import boto3, json, sys
s3 = boto3.client("s3", "us-east-1", **json.load(sys.stdin))
if sys.argv[1] == "make":
    if not s3.list_buckets()["Buckets"]:  # SeaweedFS makes one for an upload that came first
        s3.create_bucket(Bucket="results")
    s3.put_object(Bucket="results", Key="ready", Body=b"yes")
    s3.delete_object(Bucket="results", Key="ready")
keys = [each["Key"] for each in s3.list_objects_v2(Bucket="results").get("Contents", [])]
read = lambda key: s3.get_object(Bucket="results", Key=key)["Body"].read().decode()
print(json.dumps({key: read(key) for key in keys}))
"""


def start_server(cluster, home, tools):
    """Returns a function that reads the bucket."""
    credentials = [{"accessKey": KEYS["access_key"], "secretKey": KEYS["secret_key"]}]
    identity = {"name": "hpc", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ("-ip=login", "-dir=s3", "-master.volumeSizeLimitMB=8", "-volume.max=32")
    flags += ("-master.telemetry=false", "-s3", "-s3.config=s3.json")
    cluster.run("mkdir", "s3")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    cluster.start(tools / "programs/bin/weed", "server", *flags, **quiet)
    terms = {"endpoint_url": ENDPOINT, "aws_access_key_id": KEYS["access_key"]}
    terms = json.dumps(terms | {"aws_secret_access_key": KEYS["secret_key"]})

    def ask(verb, check=True):
        return cluster.run(PYTHON, "-c", CLIENT, verb, input=terms, check=check).stdout

    wait_for(lambda: ask("make", check=False), "SeaweedFS to start", 180)
    return lambda: json.loads(ask("read"))


def bucket(prefix, **keys):
    destination = {"url": f"{ENDPOINT}/results/{prefix}", **KEYS, **keys}
    return {"image": "small", "outputs": "/out", "outputs_s3": destination}


def test_outputs_are_uploaded_and_a_failed_upload_loses_nothing(me, cluster, home, tools):
    """One test, since two servers would share their sockets in /tmp."""
    early = me.launch(run="echo late >/out/file", **bucket("early"))
    error = wait_for(lambda: early.state.upload_error, "the upload to fail", 120)
    assert "Could not connect" in error
    me.run("prune", "--older-than", "0s")
    read = start_server(cluster, home, tools)
    early.reconcile_until(lambda state: state.upload.done, 300)
    assert read() == {"early/file": "late\n"}

    check_an_upload_after_each_attempt(me, read)

    refused = me.launch(run="echo kept >/out/file", **bucket("refused", secret_key="mistyped"))
    answer = refused.run("wait", check=False)
    assert answer.returncode == 1
    assert "SignatureDoesNotMatch" in answer.stderr
    assert refused.status()["state"] == "succeeded"
    assert (home / refused.run("pull").stdout.strip() / "file").read_text() == "kept\n"


def check_an_upload_after_each_attempt(me, read):
    run = (
        "mkdir -p /out/in; echo $DISPATCH_ATTEMPT | tee /out/last >/out/in/$DISPATCH_ATTEMPT;"
        "env >/out/env; ln -sf /etc/passwd /out/link; [ $DISPATCH_ATTEMPT = 2 ] &&"
        "until [ -e journal/finish ]; do sleep 0.1; done"
    )
    job = me.launch(run=run, max_restarts=1, **bucket("run 1"))
    wait_for(lambda: job.state.upload.done, "the first attempt's outputs", 120)
    first = read()
    assert first["run 1/in/1"] == "1\n"
    text = outputs(me, job.id) + first["run 1/env"]
    assert [key in text for key in KEYS.values()] == [False] * 2
    assert traces(me, *KEYS.values()) == []
    me.tell("finish")
    wait_for(lambda: job.state.finished and job.status()["outputs"]["uploaded"])
    assert story(job.status()) == ["succeeded", "non-zero-exit resubmit", "none"]
    files = {key: text for key, text in read().items() if key not in ("early/file", "run 1/env")}
    assert files == {"run 1/in/1": "1\n", "run 1/in/2": "2\n", "run 1/last": "2\n"}
    me.await_empty_queue()
    assert holders(me.cluster, KEYS["secret_key"], me.root) == []
