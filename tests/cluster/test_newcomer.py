"""What a newcomer does first: install it, write a job file, and run the examples."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def test_init_writes_a_job_that_runs(me):
    me.run("init")
    assert "hello from rank 0 of 1 on n" in me.run("submit", "job.yaml", "--follow").stderr


@pytest.mark.parametrize(
    ("name", "said"),
    [("script", "last cause non-zero-exit\n6\n"), ("tasks", "pi is about 3.14159")],
)
def test_an_example(me, cluster, home, name, said):
    shutil.copytree(CHECKOUT / "examples" / name, home / name).chmod(0o777)
    assert said in me.run("submit", "job.yaml", "--follow", cwd=name).stderr


def test_the_nightly_example_submits_once(me, cluster, home):
    shutil.copytree(CHECKOUT / "examples/nightly", home / "nightly")
    today = me.wrap("date", "echo 2030-01-01")
    [printed] = {cluster.run("sh", "nightly/submit.sh", env=today).stdout for _ in range(2)}
    assert me.job(printed).await_end()["state"] == "succeeded"


def sh(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.native
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_a_job(cluster, home, tmp_path, source):
    for name in ("dunscaith", "adapters"):
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, tmp_path)
    offline = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation")
    if source == "wheel":
        sh(sys.executable, "-m", "pip", "wheel", *offline, ".", cwd=tmp_path)
        [wanted] = tmp_path.glob("*.whl")
    else:
        commit = "git init -q && git add . && git -c user.name=a -c user.email=a commit -qm a"
        sh("sh", "-c", commit, cwd=tmp_path)
        wanted = f"git+file://{tmp_path}"
    # The dependencies, pip among them, are borrowed so that nothing is downloaded.
    sh(sys.executable, "-m", "venv", "--without-pip", home / "venv")
    [packages] = home.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    sh(home / "venv/bin/python", "-m", "pip", "install", "--ignore-installed", *offline, wanted)

    installed = {path.name.partition("-")[0] for path in packages.iterdir()}
    assert installed == {"borrowed.pth", "dunscaith", "dunscaith_local", "dunscaith_slurm"}
    assert (packages / "dunscaith/runtime/worker.sh").stat().st_mode & 0o111 == 0o111
    cluster.run("venv/bin/dunscaith", "init")
    assert "hello" in cluster.run("venv/bin/dunscaith", "submit", "job.yaml", "--follow").stderr
    assert str(home / "venv/bin/python") in next(home.glob(".local/**/job.sbatch")).read_text()
