"""dotenv files, then the file, then flags, then --set."""

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.load import read_job
from dunscaith.spec.reading.env_file import read_dotenv
from dunscaith.spec.reading.layers import flag, setting, variable
from dunscaith.spec.settings import Settings
from tests.manifest.reading import manifest, read, refusal
from tests.spec.reading import SLURM, SMALLEST


@pytest.fixture
def dotenv(tmp_path):
    def write(text, name="env"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return str(tmp_path / name)

    return write


def test_a_flag_replaces_a_scalar_or_a_whole_list_and_set_outranks_it():
    text = manifest(name="file", ttl="1h", volumes=["a:/a", "b:/b"], resources={"cpu": 2})
    flags = [flag("--name", ["name"], "flag"), flag("--volume", ["volumes"], ["c:/c"])]
    flags.append(flag("--gpu", ["resources", "gpu"], "h100:8"))
    job = read(text, *flags).job
    assert (job.name, job.launch.volumes) == ("flag", ("c:/c",))
    assert (job.file.gpus_per_node, job.resources.cpus_per_node) == (8, 2)
    assert read(text, *flags, setting("name=set")).job.name == "set"


def test_variables_merge_by_key_and_dotenv_only_fills(dotenv):
    files = {"env_file": dotenv("A=env\nB=env\nS=env\nE=env")}
    files["secrets_file"] = dotenv("A=secret\nS=secret\nT=secret", "secrets")
    text = manifest(env={"A": "file", "C": "file"}, secrets={"S": "file", "U": "file"}, **files)
    flags = variable("--env", ["env"], "B=flag=1"), variable("--secret", ["secrets"], "U=flag")
    job = read(text, *flags).job
    assert job.file.env == {"A": "file", "B": "flag=1", "C": "file", "E": "env"}
    assert job.launch.secrets == {"S": "file", "T": "secret", "U": "flag"}


def test_a_key_in_both_dotenv_files_needs_a_winner(dotenv):
    text = manifest(env_file=dotenv("A=1"), secrets_file=dotenv("A=hush", "secrets"))
    assert "A is in the env file too" in refusal(text)
    assert read(text, setting("env.A=3")).job.file.env == {"A": "3"}


def test_set_keeps_types_and_a_variable_keeps_its_text():
    sets = ["serve.replicas.max=3", "debug=true", "env.SEED=42", "env.RATE=1e-4", "name='7'"]
    assembly = read(manifest("serve"), *map(setting, sets))
    assert (assembly.manifest.serve.replicas.max, assembly.manifest.debug) == (3, True)
    assert (assembly.job.file.env, assembly.job.name) == ({"SEED": "42", "RATE": "1e-4"}, "7")
    assert read("kind: box\nenv: {A: 010, B: 1.10, C: true}").job.file.env == {
        "A": "010",
        "B": "1.10",
        "C": "true",
    }


def test_the_whole_is_validated_and_not_each_layer():
    assert read("run: x\nnodes: 0", flag("--kind", ["kind"], "job"), setting("nodes=2")).job


def test_set_reaches_a_role_by_name_and_leaves_an_alias_alone():
    text = "kind: job\nrun: x\nroles: [{name: a, env: &e {A: b}}, {name: b, env: *e}]"
    roles = read(text, setting("roles.b.env.A=c"), setting("roles.0.replicas=2")).manifest.roles
    assert [(role.env["A"], role.replicas) for role in roles] == [("b", 2), ("c", 1)]


def test_set_reaches_a_job_file_and_its_extensions():
    sets = map(setting, ["nodes=3", "extensions.slurm.memory=1G", "command.2=--fast"])
    job = read_job(SMALLEST.encode(), "job.yaml", [SLURM], Settings(), list(sets))
    assert (job.file.nodes, job.options["slurm"].memory) == (3, 1024)
    assert job.file.command == ("python", "fit.py", "--fast")


def job_with(*sets, text=SMALLEST):
    return read_job(text.encode(), "job.yaml", [SLURM], Settings(), list(map(setting, sets)))


@pytest.mark.parametrize(
    "typed",
    ["0.01", "1e-4", "1.10", "010", "0x1F", "7", "true", "null", "~", "", "[1,2]", '{"a":1}'],
)
def test_set_gives_an_argument_as_it_was_typed(typed):
    assert job_with(f"command.1={typed}").file.command == ("python", typed)
    roles = SMALLEST + "extensions: [{namespace: launch, roles: [{name: a, command: [x]}]}]"
    [(role, _)] = job_with(f"extensions.launch.roles.a.command.1={typed}", text=roles).roles
    assert role.command == ("x", typed)


def test_set_gives_text_to_each_key_that_takes_it_and_leaves_the_others_their_types():
    slurm = ["account=1234", "constraint=[a|b]", "exclusive=true", "cpusPerNode=3"]
    others = ["launch.setup=true", "resilience.healthCheck.0=false", "resilience.spareNodes=1"]
    extensions = [f"extensions.{each}" for each in (*(f"slurm.{key}" for key in slurm), *others)]
    job = job_with("name=1.0", "nodes=2", *extensions)
    options = job.options["slurm"]
    assert (job.name, options.account, options.constraint) == ("1.0", "1234", "[a|b]")
    assert (job.launch.setup, job.resilience.health_check) == (("true",), ("false",))
    assert (job.file.nodes, options.exclusive, options.cpus_per_node) == (2, True, 3)
    assembly = read(manifest(), *map(setting, ["workdir=2030", "run={ a; b; }", "nodes=2"]))
    assert (assembly.manifest.workdir, assembly.manifest.run) == ("2030", "{ a; b; }")


def test_set_still_clears_a_key_and_converts_nothing_in_the_file():
    assert job_with("name=null", text=SMALLEST + "name: old").name == "job"
    with pytest.raises(BadInputError, match="/command/1 is 1; quote it"):
        job_with("command.2=2", text="command: [x, 1]\nnodes: 1")
    with pytest.raises(BadInputError, match="--set takes one scalar"):
        job_with("extensions.launch.setup=[a, b]")


@pytest.mark.parametrize(
    ("override", "said"),
    [
        (flag("--ttl", ["ttl"], "soon"), '--ttl: /ttl is "soon"'),
        (flag("--volume", ["volumes"], ["rows"]), "--volume: /volumes/0"),
        (variable("--env", ["env"], "DISPATCH_X=1"), "--env: /env/DISPATCH_X"),
        (setting("priority=9"), "--set priority: /priority is 9"),
        (setting("resources.gpus=1"), "--set resources.gpus: /resources/gpus: unknown"),
        (setting("dev.ide=vscode"), "--set dev.ide: /dev is a mapping; remove it"),
        (setting("volumes=[a]"), "--set volumes: /volumes is [a]; --set takes one scalar"),
        (setting("nodes=1.5"), "--set nodes: /nodes is 1.5; write a whole number"),
        (setting("run.x=1"), "--set run.x: run is one value"),
    ],
)
def test_a_mistake_names_its_layer(override, said):
    assert said in refusal(manifest(), override)


@pytest.mark.parametrize("text", ["nodes", "=1", "a..b=1", "name='open"])
def test_a_malformed_set_is_refused(text):
    with pytest.raises(BadInputError, match="--set"):
        setting(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_dotenv_file_is_read_as_written(dotenv, encoding, newline):
    lines = ["export A=é ${HOME} $B", "", "# note", "B='two", "lines'", 'C="$(id)" # note', "D="]
    values = read_dotenv("env file", dotenv(newline.join(lines).encode(encoding)))
    assert values == {"A": "é ${HOME} $B", "B": "two\nlines", "C": "$(id)", "D": ""}


@pytest.mark.parametrize("line", ["hush", "A: hush", "A='hush", "=hush", "DISPATCH_A=hush"])
def test_a_dotenv_line_that_cannot_be_read_is_an_error(dotenv, line):
    path = dotenv(f"OK=1\n\n{line}\n")
    message = refusal(manifest(secrets_file=path))
    assert f"secrets file {path}: line 3: " in message
    assert "hush" not in message


def test_a_missing_dotenv_file_is_an_error():
    assert "env file absent: cannot be read" in refusal(manifest(env_file="absent"))
