"""The real JupyterLab and code-server."""

import json

import pytest

from tests.cluster.handle import PATH, PYTHON
from tests.cluster.researcher import story
from tests.cluster.test_secrets import outputs, traces

# Prints the status of one request. It reads the URL, the headers and any form from stdin.
REQUEST = """
import http.client, json, sys, urllib.parse
url, headers, form = json.load(sys.stdin)
parts = urllib.parse.urlsplit(url)
connection = http.client.HTTPConnection(parts.netloc, timeout=60)
headers |= {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
connection.request("POST" if form else "GET", parts.path, form, headers)
answer = connection.getresponse()
print(json.dumps([answer.status, answer.headers["Set-Cookie"], answer.read().decode()]))
"""


def request(cluster, url, form=None, **headers):
    """As the other user. Gives the status, the cookie and the text."""
    terms = json.dumps([url, headers, form])
    return json.loads(cluster.run(PYTHON, "-c", REQUEST, user="ops", input=terms).stdout)


def start(me, ide, **options):
    dev = me.launch(kind="dev", dev={"ide": ide}, resources={"memory": 2}, **options)
    url, tunnel = dev.run("url", timeout=300).stdout.splitlines()
    [node], port = dev.state.attempt.claim.nodes, url.rpartition(":")[2]
    assert url == f"http://{node}:{port}"
    assert tunnel.startswith(f"ssh -N -L {port}:{node}:{port} hpc@login")
    return dev, url, dev.run("key").stdout.strip()


def check_unseen_and_end(me, dev, token):
    assert token not in outputs(me, dev.id, ("url", dev.id))
    assert traces(me, token) == []
    assert dev.run("key", "--root", me.root, user="ops", check=False).stdout == ""
    dev.run("down")
    me.await_empty_queue()
    assert "has been removed" in dev.run("key", check=False).stderr


@pytest.mark.native
def test_jupyter_answers_only_to_its_token(me, cluster):
    dev, url, token = start(me, "jupyter")
    contents = f"{url}/api/contents"
    assert request(cluster, contents)[0] == 403
    assert request(cluster, contents, Authorization="token wrong")[0] == 403
    assert "trainer.py" in request(cluster, contents, Authorization=f"token {token}")[2]
    check_unseen_and_end(me, dev, token)


@pytest.mark.native
def test_code_server_answers_only_to_its_token(me, cluster, tools):
    dev, url, token = start(me, "vscode", shell={"PATH": f"{PATH}:{tools}/programs/bin"})
    for path in ("/", "/proxy/1/"):
        status, _, text = request(cluster, url + path)
        assert (status, "login" in text) == (302, True)
    assert request(cluster, f"{url}/vscode-remote-resource?path=/etc/passwd")[0] == 401
    assert request(cluster, f"{url}/login", "password=wrong")[1] is None
    cookie = request(cluster, f"{url}/login", f"password={token}")[1].partition(";")[0]
    assert "login" not in request(cluster, f"{url}/", Cookie=cookie)[2]
    check_unseen_and_end(me, dev, token)


@pytest.mark.native
def test_a_server_that_its_own_configuration_leaves_open_is_stopped(me):
    (me.directory(".jupyter") / "jupyter_server_config.py").write_text(
        "c.IdentityProvider.token = ''"
    )
    answer = me.try_launch("--wait", kind="dev")
    assert answer.returncode == 1
    assert "the server answers without its token" in answer.stderr
    me.await_empty_queue()


def test_a_missing_program_is_named_and_leaves_no_allocation(me):
    dev = me.launch(kind="dev", dev={"ide": "vscode"})
    answer = dev.run("url", check=False)
    assert (answer.returncode, answer.stdout) == (1, "")
    assert "code-server is not on PATH" in answer.stderr
    assert story(dev.status()) == ["failed", "launch-failed"]
    me.await_empty_queue()
