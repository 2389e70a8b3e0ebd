"""Services of a small real HTTP server."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cluster.handle import PYTHON, wait_for
from tests.cluster.researcher import story
from tests.cluster.test_dev import request
from tests.cluster.test_images import WITH_PYTHON
from tests.cluster.test_secrets import holders, outputs, traces

SERVER = f"{PYTHON} server.py"


class Service:
    def __init__(self, me, least=1, most=1, settings=None, flags=(), **keys):
        shutil.copy(Path(__file__).with_name("server.py"), me.home)
        models = {"tiny": {"weights": str(me.directory("weights"))}}
        me.configure(serving={"run": SERVER, "models": models, **(settings or {})})
        serve = {"model": "tiny", "replicas": {"min": least, "max": most}} | keys.pop("serve", {})
        keys = {"kind": "serve", "name": "chat", "resources": {"gpu": "h100:2"}, **keys}
        self.me, self.launched = me, me.try_launch(*flags, serve=serve, **keys)

    def run(self, command, *argv, **options):
        return self.me.run(command, "chat", *argv, **options)

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def replica(self, number=0):
        return self.me.job(self.status()["replicas"][number]["id"])

    def await_urls(self, count):
        """With no pass of the test's own."""

        def urls():
            found = [each["url"] for each in self.status()["replicas"] if each["url"]]
            return found if len(found) == count else None

        return wait_for(urls, f"{count} ready replicas", 150)

    def ask(self, url, path="/v1/models"):
        bearer = f"Bearer {self.run('key').stdout.strip()}"
        return json.loads(request(self.me.cluster, url + path, Authorization=bearer)[2] or "{}")

    def allocations(self):
        return [name for name in self.me.queue("%j") if "follow-up" not in name]


def test_a_managed_model_is_served_with_a_key_until_it_is_taken_down(me, cluster, home):
    service = Service(me, 2, 2, secrets={"HUB_TOKEN": "hush"})
    urls, key = service.await_urls(2), service.run("key").stdout.strip()
    assert service.run("url").stdout.splitlines() == urls
    assert request(cluster, f"{urls[0]}/v1/models")[0] == 401
    seen = service.ask(urls[1])
    names = ("DISPATCH_MODEL_NAME", "DISPATCH_MODEL_PATH", "HUB_TOKEN", "VLLM_API_KEY")
    assert [seen[name] for name in names] == ["tiny", str(home / "weights"), "hush", key]
    assert service.run("exec", "--replica", 1, "--", "hostname").stdout == f"{seen['node']}\n"
    assert key not in outputs(me, "chat")
    assert traces(me, key) == []

    (me.journal / f"loading.{seen['node']}").touch()
    assert service.run("url").stdout.splitlines() == urls[:1]

    service.run("down")
    me.await_empty_queue()
    assert service.status()["state"] == "cancelled"
    assert holders(cluster, key, me.root) == []
    assert "is down" in service.run("scale", 2, check=False).stderr
    assert "is a replica" in me.run("resubmit", "chat-0", check=False).stderr
    me.run("reconcile")
    me.run("prune", "--older-than", "0s")
    assert [*me.root.glob("jobs/*"), *me.root.glob("services/*")] == []


def test_a_replica_is_replaced_after_a_crash_a_lost_node_and_a_time_limit(me, cluster):
    service = Service(me)
    job, key = service.replica(), service.run("key").stdout

    def replaced(attempt):
        wait_for(job.record.paths.attempt(attempt).endpoint.exists, "a new server", 180)
        return service.await_urls(1)[0]

    service.ask(replaced(1), "/crash")
    cluster.kill(service.ask(replaced(2))["node"])
    replaced(3)
    cluster.admin("scontrol", "update", f"JobId={job.slurm_id}", "EndTime=now+2")
    assert service.ask(replaced(4))["DISPATCH_LAST_CAUSE"] == "time-limit"
    causes = [f"{cause} resubmit" for cause in ("non-zero-exit", "node-lost", "time-limit")]
    assert story(job.status()) == ["running", *causes, "none"]
    assert service.run("key").stdout == key


def test_a_replica_that_hangs_after_it_was_ready_is_replaced(me):
    service = Service(me, settings={"hungAfter": "20s"})
    service.await_urls(1)
    job = service.replica()
    wait_for(job.record.paths.attempt(1).endpoint.exists)
    me.tell("hang.1")
    wait_for(job.record.paths.attempt(2).endpoint.exists, "a new server", 180)
    status = job.status()
    assert story(status) == ["running", "non-zero-exit resubmit", "none"]
    assert status["attempts"][0]["detail"].startswith("hung: ")


def test_a_service_launches_stopped_and_is_scaled_and_stopped(me):
    service = Service(me, 0, 2)
    assert (service.status()["state"], me.queue()) == ("stopped", [])
    assert "dunscaith scale chat 1" in service.run("url", check=False).stderr
    assert f"service {service.status()['id']}, chat, is stopped" in me.run("list").stderr
    assert service.run("scale", 3, check=False).returncode == 2
    (me.root / "paused").touch()
    assert "nothing is submitted while" in service.run("scale", 2, check=False).stderr
    assert (service.status()["wanted"], me.queue()) == (0, [])
    (me.root / "paused").unlink()
    service.run("scale", 2)
    service.await_urls(2)
    assert me.run("list").stderr == ""
    service.run("stop")
    me.await_empty_queue()
    me.run("reconcile")
    assert (service.status()["state"], me.queue()) == ("stopped", [])
    service.run("scale", 1)
    assert service.ask(service.run("url").stdout.strip())["DISPATCH_ATTEMPT"] == "2"


def test_a_name_means_one_living_service_and_a_cancelled_replica_stays_down(me):
    service = Service(me)
    assert "is named chat too" in Service(me).launched.stderr
    me.launch(name="chat", run="true").await_end()
    assert "chat-0" in service.run("pods").stdout
    me.run("down", "chat-0")
    me.run("reconcile")
    me.await_empty_queue()
    assert service.status()["state"] == "escalated"


def test_without_queue_a_replica_that_cannot_start_fails_and_down_removes_its_key(me, cluster):
    service = Service(me, 0, 1, queue=False)
    cluster.run("sbatch", "--nodes=3", "--exclusive", "--wrap=sleep 600", user="ops")
    key = service.run("key").stdout.strip()
    assert service.run("scale", 1, check=False).stderr.startswith("no-capacity")
    me.await_empty_queue()
    assert "is a service" in service.run("events", check=False).stderr
    service.run("down")
    assert holders(cluster, key, me.root) == []


def test_racing_passes_follow_the_metric_and_never_exceed_max(me, cluster):
    service = Service(me, 1, 2, {"coolDown": "0s"})
    assert "only a reconcile scales it" in service.launched.stderr

    def race():
        passes = [cluster.start("dunscaith", "reconcile") for _ in range(4)]
        assert [(each.communicate()[1], each.returncode) for each in passes] == [("", 0)] * 4
        assert len(service.allocations()) <= 2
        return service.status()["wanted"]

    service.await_urls(1)
    assert race() == 1
    (me.journal / "waiting").write_text("7.0")
    assert race() == 2
    service.await_urls(2)
    assert (race(), service.status()["reason"]) == (2, "7 requests are waiting")
    assert len(list(me.root.glob("jobs/*"))) == 2
    (me.journal / "waiting").unlink()
    assert race() == 2
    (me.journal / "waiting").write_text("0.0")
    assert race() == 1
    wait_for(lambda: len(service.allocations()) == 1)
    assert race() == 1


def test_the_count_stays_through_the_cool_down(me):
    service = Service(me, 1, 3)
    (me.journal / "waiting").write_text("7.0")
    service.await_urls(1)
    assert me.run("reconcile").stdout == ""
    assert service.status()["wanted"] == 1


def test_a_replica_is_sharded_over_nodes_and_ends_at_its_ttl(me):
    service = Service(me, nodes=2, ttl="40s")
    leader = service.ask(service.await_urls(1)[0])
    assert leader["LWS_WORKER_INDEX"] == "0"
    said = wait_for(lambda: service.run("logs", "--pod", "chat-0-1").stdout)
    assert said == f"1 {leader['LWS_LEADER_ADDRESS']} eth0 eth0\n"
    key = leader["DISPATCH_API_KEY"]
    me.await_empty_queue()
    assert holders(me.cluster, key, me.root) == []
    status = service.status()
    assert (status["state"], status["reason"]) == ("cancelled", "its ttl of 40s has passed")
    assert "is down" in service.run("scale", 1, check=False).stderr
    assert "has been removed" in service.run("key", check=False).stderr
    assert me.queue() == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"run": None}, "vllm is not on PATH"),
        ({"run": "sleep 600", "readyWithin": "3s"}, "it must listen on 0.0.0.0:$PORT"),
    ],
    ids=["missing", "deaf"],
)
def test_a_server_that_never_comes_up_escalates_and_holds_no_node(me, settings, said):
    service = Service(me, settings=settings, flags=["--wait"])
    assert service.launched.returncode == 1
    assert said in " ".join(service.launched.stderr.split())
    me.await_empty_queue()
    me.run("reconcile")
    assert (service.status()["state"], me.queue()) == ("escalated", [])


def test_an_unknown_model_is_refused(me):
    answer = Service(me, serve={"model": "huge"}).launched
    assert (answer.returncode, answer.stdout, me.queue()) == (2, "", [])
    assert 'unknown model "huge": the settings\' serving.models has tiny' in answer.stderr


@pytest.mark.native
@pytest.mark.parametrize("model", ["tiny", None], ids=["custom runtime", "image"])
def test_a_server_of_your_own_runs_in_its_image(me, images, model):
    me.configure(launch={"volumes": WITH_PYTHON})
    serve = {"model": model, "served_name": "mine"}
    service = Service(me, image="small", run=SERVER, serve=serve)
    (me.home / "weights/config").write_text("weights")
    seen = service.ask(service.run("url").stdout.strip())
    assert (seen["DISPATCH_MODEL_NAME"], "APPTAINER_NAME" in seen) == ("mine", True)
    mounted = service.run("exec", "--", "cat", "/home/model/config", check=False).stdout
    assert mounted == ("weights" if model else "")


def with_vllm(me):
    shutil.copy(Path(__file__).with_name("like_vllm.py"), me.home)
    return me.wrap("vllm", f'exec {PYTHON} "$home/like_vllm.py" "$@"')


def test_the_key_guards_every_path_of_the_default_server(me, cluster):
    service = Service(me, settings={"run": None}, flags=["--wait"], shell=with_vllm(me))
    assert (service.launched.returncode, "its key" in service.launched.stderr) == (0, False)
    url, bearer = service.run("url").stdout.strip(), f"Bearer {service.run('key').stdout.strip()}"
    for path in ("/v1/models", "/invocations", "/pause", "/health", "/metrics", "/"):
        assert request(cluster, url + path)[0] == 401
        assert request(cluster, url + path, "a=1", Authorization="Bearer wrong")[0] == 401
        assert request(cluster, url + path, "a=1", Authorization=bearer)[::2] == [200, "a=1"]


def test_a_server_whose_key_guards_only_some_paths_is_stopped(me):
    run = {"run": 'vllm serve --host 0.0.0.0 --port "$PORT"'}
    service = Service(me, settings=run, flags=["--wait"], shell=with_vllm(me))
    said = " ".join(service.launched.stderr.split())
    assert (service.launched.returncode, "answers /invocations" in said) == (1, True)
    assert "127.0.0.1:$PORT" in said
    me.await_empty_queue()


def test_a_server_that_asks_for_no_key_is_stopped_unless_it_is_meant_to_be_open(me, cluster):
    terms = {"settings": {"run": f"{PYTHON} -m http.server $PORT"}, "flags": ["--wait"]}
    service = Service(me, **terms)
    said = " ".join(service.launched.stderr.split())
    assert (service.launched.returncode, "/v1/models without its key" in said) == (1, True)
    assert "serve.open" in said
    me.await_empty_queue()
    service.run("down")

    service = Service(me, serve={"open": True}, **terms)
    assert service.launched.returncode == 0
    assert request(cluster, service.run("url").stdout.strip())[0] == 200
