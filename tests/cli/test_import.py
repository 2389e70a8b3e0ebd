"""import translates a plain script, and has the job file run any other as it is."""

import re
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dunscaith.spec.draft import Key, as_yaml
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.mistakes import MistakesError
from dunscaith_slurm.importing.job import translate
from dunscaith_slurm.importing.lines import read_lines
from tests.spec.reading import read

TWO = "#SBATCH -N2\nhead=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)\n"
TORCHRUN = "torchrun --nproc-per-node=2"
C10D = f"srun {TORCHRUN} --nnodes=$SLURM_NNODES --rdzv-backend=c10d --rdzv-endpoint=$head:1"
COMMAND = ["torchrun", "--nproc-per-node=2", "train.py"]


@pytest.fixture
def imported(run, tmp_path):
    """Import a script, and return its keys, with those of the extensions, and the notes."""

    def imported(body):
        (tmp_path / "job.sbatch").write_text(f"#!/bin/bash\n{body}\n")
        done = run("import", "job.sbatch")
        assert done.returncode == 0, done.stderr
        read(done.stdout)
        keys = yaml.safe_load(done.stdout)
        for extension in keys.pop("extensions", []):
            keys |= extension
        return keys, done.stderr

    return imported


PLAIN = {
    f"{TORCHRUN} train.py": {"command": COMMAND, "nodes": 1},
    f"{TWO}{C10D} --rdzv_id $RANDOM \\\n  train.py  # go": {"command": COMMAND, "nodes": 2},
    f"#SBATCH -c4 -n2 --gpus-per-task=h100:2 -o logs/%j\n{TWO}{C10D} train.py": {
        "cpusPerNode": 4,
        "gpusPerNode": 2,
        "gpuType": "h100",
        "logDir": "logs",
    },
    f"#SBATCH -c3\nexport OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK\nS=train.py\n{TORCHRUN} $S": {
        "setup": "export OMP_NUM_THREADS=3\nS=train.py\n",
        "command": COMMAND,
    },
    f'module load cuda\nsource "$HOME/v/bin/activate"\n{TORCHRUN} train.py': {
        "setup": 'module load cuda\nsource "$HOME/v/bin/activate"\n'
    },
    f"A=1\nconda activate e\nexport B=$A\n{TORCHRUN} train.py": {
        "setup": "A=1\nconda activate e\nexport B=$A\n"
    },
    "accelerate launch --multi_gpu --num_processes 2 a.py 'b $c'": {
        "command": ["accelerate", "launch", "--multi_gpu", "--num_processes", "2", "a.py", "b $c"]
    },
    "#SBATCH --gres=gpu:2\ndeepspeed a.py": {"command": ["deepspeed", "a.py"], "gpusPerNode": 2},
}


@pytest.mark.parametrize("body", PLAIN)
def test_a_launcher_after_a_setup_is_translated(imported, body):
    keys, _ = imported(body)
    assert ({name: keys[name] for name in PLAIN[body]}, keys.get("launcher")) == (PLAIN[body], None)


@pytest.mark.parametrize(
    "body",
    [
        "",
        f"set -e\nfor seed in 1 2; do {TORCHRUN} train.py; done",
        "#SBATCH -n2\nsrun python train.py",
        "#SBATCH --gres=gpu:2\npython train.py",
        "#SBATCH --gres=gpu:2\ntorchrun train.py",
        f"#SBATCH --signal=SIGUSR1@90\n{TORCHRUN} train.py",
        f"#SBATCH --array=1-2\n{TORCHRUN} train.py",
        f"#SBATCH --export=NONE\n{TORCHRUN} train.py",
        f"#SBATCH --nodes=1-2\n{TORCHRUN} train.py",
        f"#SBATCH --ntasks-per-node=2\n{TWO}{C10D} train.py",
        f"#SBATCH -N2\n{TORCHRUN} train.py",
        f"{TWO}{C10D.replace('$head', '$head-ib')} train.py",
        f"{TWO}{C10D} train.py --server $head",
        f"{TWO}export SERVER=$head\n{C10D} train.py",
        f"{TORCHRUN} --nnodes=3 train.py",
        f"{TORCHRUN} train.py --out $SLURM_JOB_ID",
        f"export OUT=runs/$SLURM_JOB_ID\n{TORCHRUN} train.py",
        f"export OUT=$(date +%s)\n{TORCHRUN} train.py",
        f"{TORCHRUN} main.py --mode train\n{TORCHRUN} main.py --mode test",
        f"srun cp -r data /tmp\n{TORCHRUN} train.py",
        f"source stage.sh\n{TORCHRUN} train.py",
        f"module load a; rm -r out\n{TORCHRUN} train.py",
        f"{TORCHRUN} train.py\necho done",
        f"{TORCHRUN} train.py >log",
        f"{TORCHRUN} train.py data/*",
        f"{TORCHRUN} ~/train.py",
        f'{TORCHRUN} train.py "$@"',
        f"DATA=a\nsource venv/bin/activate\n{TORCHRUN} train.py $DATA",
        f"CUDA_HOME=/a\nmodule load cuda\n{TORCHRUN} train.py $CUDA_HOME",
        f"A='--lr 1'\n{TORCHRUN} train.py $A",
        f"module load a  # \\\nrm x\n{TORCHRUN} train.py",
        "A=aaaaaaaa\n" + "A=$A$A\n" * 60 + f"{TORCHRUN} $A",
    ],
    ids=lambda body: body[:80],
)
def test_any_other_script_runs_as_it_is(imported, body):
    keys, notes = imported(body)
    assert (keys["launcher"], keys["command"]) == ("batch", ["/bin/bash", "job.sbatch"])
    assert notes.endswith(", so the job file runs the script as it is\n")


def test_the_job_file_asks_for_what_the_script_does(run, tmp_path):
    header = "#SBATCH -n6 -c2 --signal=B:USR1@30 --mail-type=END -a 1-3\n#SBATCH --mail-type=FAIL"
    (tmp_path / "job.sbatch").write_text(text := f"#!/bin/bash -l\n{header}\nsrun a\n")
    imported, submitted = read(run("import", "job.sbatch").stdout), read(text, "job.sbatch")
    assert imported.file.command == ("/bin/bash", "-l", "job.sbatch")
    assert (imported.options, imported.file.env) == (submitted.options, submitted.file.env)
    assert imported.file.recovery == submitted.file.recovery


def test_a_script_that_must_run_has_to_be_a_file_that_bash_can_read(run, tmp_path):
    piped = run("import", "-", input="#!/bin/bash\nsrun a\n")
    assert (piped.returncode, "save it" in piped.stderr) == (2, True)
    (tmp_path / "job.sbatch").write_bytes(b"#!/bin/bash\r\nsrun a\r\n")
    assert "dos2unix" in run("import", "job.sbatch").stderr


def test_a_plain_script_saved_on_windows_gives_the_same(run):
    script = f"#!/bin/bash\n#SBATCH -p a\ncd b\n{TORCHRUN} \\\n  train.py\n"
    saved = "\N{BYTE ORDER MARK}" + script.replace("\n", "\r\n")
    assert run("import", "-", input=saved).stdout == run("import", "-", input=script).stdout != ""


def test_nothing_is_run_or_taken_from_the_environment(run, tmp_path):
    (tmp_path / "job").write_text(f"#!/bin/bash\nA=$(: >ran)\n{TORCHRUN} $A $B \x1b[2J\n")
    done = run("import", "job", B="mine")
    assert (done.returncode, (tmp_path / "ran").exists()) == (0, False)
    assert not re.search("mine|\x1b", done.stdout + done.stderr)


@given(st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("-:# \n\t'1e."))))
def test_any_text_is_read_back_as_it_was(texts):
    written = as_yaml([Key("", "command", texts), Key("a", "b", "".join(texts))])
    expected = {"command": texts, "extensions": [{"namespace": "a", "b": "".join(texts)}]}
    assert Document("", "-", written.encode()).value() == expected


QUOTED = ('"$A"', '"$B"', "'$A'", '"\'"', "'\"'", "''", '""')
PIECES = ["a", "b=c", "$A", "${A}", "$B", *QUOTED, *"$~:#='\"\\ ", "\\\n"]
WORDS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(deadline=None, max_examples=300)
@given(WORDS, WORDS)
def test_the_arguments_are_those_that_bash_would_pass(value, arguments):
    text = f"A=one\nB={value}\nshow first {arguments}\n"
    try:
        argv = read_lines(text, {}).argv
    except MistakesError:
        return
    program = ["bash", "-c", f"show() {{ printf '%s\\0' show \"$@\"; }}\n{text}"]
    assert subprocess.run(program, capture_output=True, text=True).stdout.split("\0")[:-1] == argv


def test_a_login_shell_is_not_translated():
    with pytest.raises(MistakesError, match="plain bash"):
        translate(f"#!/bin/bash -l\n{TORCHRUN} train.py\n")
