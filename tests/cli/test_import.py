"""import, from a script's text to the job file and the notes."""

import re
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dunscaith.spec.draft import Key, as_yaml
from dunscaith.spec.reading.document import Document
from dunscaith.spec.reading.mistakes import MistakesError
from dunscaith_slurm.importing.job import read_script
from tests.spec.reading import read

TWO = "#SBATCH -N2\n"
TRAIN = "srun python train.py"


@pytest.fixture
def imported(run, tmp_path):
    """Import a script. Return its extensions' keys, the notes, and the lines that need an edit."""

    def imported(body):
        (tmp_path / "job.sbatch").write_text(f"#!/bin/bash\n{body}\n")
        done = run("import", "job.sbatch")
        assert done.returncode == 0, done.stderr
        read(done.stdout)
        keys = yaml.safe_load(done.stdout)
        for extension in keys.pop("extensions", []):
            keys |= extension
        edits = [
            int(line) for line in re.findall(r"(?m)^job.sbatch: line (\d+): EDIT", done.stderr)
        ]
        assert edits == [int(line) for line in re.findall(r"(?m)^#   line (\d+)", done.stdout)]
        assert done.stdout.startswith("# EDIT BEFORE YOU SUBMIT") == bool(edits)
        return keys, done.stderr, edits

    return imported


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=list(table))


@cases(
    ("options", "expected"),
    {
        "joined": ("-N2", {"nodes": 2}),
        "apart": ("-N 2 --partition gpu", {"nodes": 2, "partition": "gpu"}),
        "abbreviated": ("--part=a,b --acco x --job y", {"partition": ["a", "b"], "name": "y"}),
        "the last wins": ("-N2\n#SBATCH --nodes=3", {"nodes": 3}),
        "letters together": ("-sN2", {"nodes": 2, "sbatchArgs": ["--oversubscribe"]}),
        "quotes": ("-J 'a # b' -C \"x|y\" # -N2", {"name": "a # b", "constraint": "x|y"}),
        "comments": ("-N1\n##SBATCH -N2\n# SBATCH -N3\n #SBATCH -N4", {"nodes": 1}),
        "minutes": ("-t 90", {"timeLimit": "1h30m"}),
        "M:S": ("-t 10:30", {"timeLimit": "10m30s"}),
        "H:M:S": ("-t 36:00:00 --time-min=2:0:0", {"timeLimit": "36h", "minTime": "2h"}),
        "D-H": ("-t 2-12", {"timeLimit": "60h"}),
        "D-H:M": ("-t 0-1:30", {"timeLimit": "1h30m"}),
        "D-H:M:S": ("-t 1-00:00:01", {"timeLimit": "24h1s"}),
        "megabytes": ("--mem=2048", {"memory": "2G"}),
        "kilobytes": ("--mem=1025k", {"memory": "2M"}),
        "GB": ("--mem 64gb", {"memory": "64G"}),
        "all memory": ("--mem=0", {"memory": "all"}),
        "gres": ("--gres=gpu:a100:4,tmp:1G", {"gpuType": "a100", "sbatchArgs": ["--gres=tmp:1G"]}),
        "one GPU": ("--gres gpu", {"gpusPerNode": 1}),
        "GPUs in all": ("-N2 -G v100:8", {"gpusPerNode": 4, "gpuType": "v100"}),
        "GPUs of a task": (
            "-N2 -n8 --gpus-per-task=2",
            {"gpusPerNode": 8, "procsPerNode": 4, "srunArgs": ["--gpus-per-task=2"]},
        ),
        "tasks of a GPU": ("-G2 --ntasks-per-gpu=3", {"gpusPerNode": 2, "procsPerNode": 6}),
        "nodes from tasks": ("-n8 --tasks-per-node=4 -c3", {"nodes": 2, "cpusPerNode": 12}),
        "signal": ("--signal=B:usr1@300", {"stopSignal": "SIGUSR1", "grace": "5m"}),
        "signal by number": ("--signal=15", {"stopSignal": "SIGTERM", "grace": "1m"}),
        "no requeue": ("--requeue --no-requeue", {"recovery": None}),
        "array": (
            "-a 1-7:3,9%2",
            {"grid": {"SLURM_ARRAY_TASK_ID": [1, 4, 7, 9]}, "maxRunning": 2},
        ),
        "export": ("--export=ALL,A=1,B=no", {"env": {"A": "1", "B": "no"}}),
        "logs": ("-J a -D /w -o logs/%x/%j/out", {"workDir": "/w", "logDir": "/w/logs/a"}),
        "no logs": ("-o /dev/null", {"logDir": None}),
        "switches": ("--exclusive --nice -x n[1-2]", {"exclusive": True, "nice": 100}),
        "passed on": (
            "-d afterok:7 --exclusive=user",
            {"sbatchArgs": ["--dependency=afterok:7", "--exclusive=user"]},
        ),
    },
)
def test_options(imported, options, expected):
    keys, _, edits = imported(f"#SBATCH {options}\n{TRAIN}")
    assert ({name: keys.get(name) for name in expected}, edits) == (expected, [])


def test_the_rule_to_try_is_valid(run):
    text = run("import", "-", input=f"#!/bin/bash\n{TRAIN}").stdout
    assert read(re.sub("(?m)^# (?=[a-z ])", "", text)).file.recovery.rules


def test_requeue_is_a_rule(imported):
    [rule] = imported(f"#SBATCH --requeue\n{TRAIN}")[0]["recovery"]["rules"]
    assert (rule["action"], rule["budget"]) == ("requeue", 10)


@cases(
    ("body", "command", "setup"),
    {
        "torchrun": (
            'all=($(scontrol show hostnames)); ip=$(srun -w "${all[0]}" hostname -i)\necho $ip\n'
            "srun torchrun --nnodes 2 --rdzv-id=$RANDOM --rdzv_endpoint $ip:1 t.py --nnodes 2",
            "torchrun t.py --nnodes 2",
            None,
        ),
        "the old module": (
            "srun python -m torch.distributed.launch --use_env --node_rank=$SLURM_NODEID t.py",
            "python -m torch.distributed.launch --use_env t.py",
            None,
        ),
        "accelerate in variables": (
            'G=4\nL="accelerate launch --machine_rank \\$SLURM_PROCID \\\n'
            '--num_processes $((G * SLURM_NNODES))"\nsrun bash -c "$L t.py" 2>&1 | tee log',
            "accelerate launch --num_processes 8 t.py",
            None,
        ),
        "deepspeed": ("deepspeed -H hosts --num_gpus=2 t.py", "deepspeed --num_gpus=2 t.py", None),
        "a container": (
            "srun apptainer exec a.sif torchrun --master_addr=$MASTER_ADDR --nnodes=2 t.py",
            "apptainer exec a.sif torchrun t.py",
            None,
        ),
        "in the background": (f"time {TRAIN} &\nwait $!", "python train.py", None),
        "a chain": (f"cd a && A=1 {TRAIN} || exit 1", "python train.py", "cd a\nexport A=1\n"),
        "a shell in the task": (
            "srun bash -c 'source env; cp a b; exec python t.py'",
            "python t.py",
            "source env\ncp a b\n",
        ),
        "the port": (f"export MASTER_PORT=1 A=2\n{TRAIN}", "python train.py", "export A=2\n"),
        "an exported value": (
            f"export A=1\nA=2\n{TRAIN} $A",
            "python train.py 2",
            "export A=1\nA=2\n",
        ),
        "a value that a function reads": (
            f"f() {{ echo $A; }}\nA=2\nf\n{TRAIN} $A",
            "python train.py 2",
            "f() { echo $A; }\nA=2\nf\n",
        ),
    },
)
def test_launches(imported, body, command, setup):
    keys, _, edits = imported(TWO + body)
    assert (keys["command"], keys.get("setup"), keys["nodes"]) == (command.split(), setup, 2)
    assert edits == []


@cases(
    ("body", "flag"),
    {
        "accelerate": ("srun accelerate launch $HOME/t.py", '--machine_rank="$NODE_RANK"'),
        "a clean container": ("srun apptainer exec -e a torchrun t.py", '--node_rank="$NODE_RANK"'),
    },
)
def test_a_launcher_that_dunscaith_cannot_reach_is_told_its_place(imported, body, flag):
    assert flag in imported(TWO + body)[0]["command"][2]


def test_blocks_stay_whole(imported):
    setup = """\
if [[ -d a && ! -f b ]]; then
\tmodule load x  # it's here

fi
for each in a b; do
  case $each in a) echo done ;; (b|c) echo "$(echo ")")" ;; esac
done
function f {
  echo }
}
cat <<-'END' | cat
\tsrun isn't run
\tEND
export A=1 \\
  B=2
"""
    keys, _, edits = imported(setup + TRAIN)
    assert (keys["setup"], keys["command"], edits) == (setup, ["python", "train.py"], [])


@pytest.mark.parametrize(
    "body",
    [
        """A="a  b"; E=; show $A "$A" '$A' \\$A $E "$E" x$A"y" "\\"\\q" a\\ b ''""",
        'A=1; B="$A 2"; A=3; B+=" $A"; show $B ${A}x ${A:-4} ${UNSET:-5} "${B// /-}"',
        'A=(a "b c" ""); A+=(d); N=(); show "${A[@]}" ${A[@]} "${N[@]}" $A "${A[1]}" ${#A[@]}',
        'A=(a "b c" ""); N=(); show "${A[@]}" ${A[@]} "${N[@]}" "x${A[@]}y"',
        "A=7; show $((A / 2 + $A % 4 * (1 + 1))) $((1 - A)) $((010)) $((A << 1))",
        'A=1; if true; then A=2; fi; for B in x y; do :; done; read C <<<"p q"; show $A $B "$C"',
        "f() { A=2; }; A=3; f; B=1; false && B=2; C=1; unset C; D=1; ((D++)); show $A $B $C $D",
        'X=$(echo 1); A="--x $X"; X=$(echo 2); show $A $X "$SPACED" $SPACED',
        'A="--in $PWD"; B="--in $(pwd)"; cd /; show $A $B',
        "A=~/a; G='job.*'; show ~ ~/b $A '~' a~ x=~/c job.* $G \"$G\" {a,b}c $'a\\tb' job.[s]batch",
        "A=\"--name 'a b' \\$HOME\"; eval show $A",
        'A="--name \'a b\' $HOME"; bash -c "show $A \'$SPACED\' \\"$SPACED\\""',
        "A=\"--name 'a b'\"; show $A",
        'B=x; A=1 show "$A" `echo $B` "$(echo "$B y")" 2>&1 | cat',
        'declare -A M=([k]="v w"); main() { show "${M[k]}" $L; }; L=2; main',
        'for n in 1 2; do show $n "$SPACED"; done',
        ': "${A:=1}"; B=; : ${B:=2}; show $A $B',
        'A=(--a $SPACED "$SPACED" job.*); B=($SPACED); show "${A[@]}" "$B"',
        "show <<END\n$HOME\nEND",
        "export A=1; env B=2 show $A # $B",
    ],
)
def test_the_command_gets_the_words_that_bash_would_give_it(imported, tmp_path, body):
    (tmp_path / "show").write_text("#!/bin/bash\nprintf '<%s>' \"$@\"\n")
    (tmp_path / "show").chmod(0o755)
    keys, _, _ = imported(body)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": "/my home", "SPACED": "s  p"}

    def output(*argv):
        return subprocess.check_output(["bash", *argv], cwd=tmp_path, env=env, text=True)

    ours = output("-c", keys.get("setup", "") + 'exec "$@"', "setup", *keys["command"])
    assert ours == output("job.sbatch")


@cases(
    ("body", "line", "said", "needs_edit"),
    {
        "a late directive": (f"cd a\n#SBATCH -N2\n{TRAIN}", 3, "sbatch ignores", False),
        "hetjob": (f"#SBATCH -N1\n#SBATCH hetjob\n#SBATCH -N2\n{TRAIN}", 3, "roles", True),
        "no limit": (f"#SBATCH -t UNLIMITED\n{TRAIN}", 2, "partition's default", True),
        "a limit of 0": (f"#SBATCH -t 0\n{TRAIN}", 2, "partition's default", True),
        "no time": (f"#SBATCH -t 2h\n{TRAIN}", 2, "write a time", True),
        "ambiguous": (f"#SBATCH --cpus=2\n{TRAIN}", 2, "cpus", True),
        "an open quote": (f"#SBATCH -J 'a\n{TRAIN}", 2, "quote", True),
        "singleton": (f"#SBATCH -d singleton\n{TRAIN}", 2, "--after-any", True),
        "hold": (f"#SBATCH -H\n{TRAIN}", 2, "--hold", True),
        "uneven": (f"#SBATCH -N2 -n3\n{TRAIN}", 2, "evenly", True),
        "a huge array": (f"#SBATCH -a 0-999999999\n{TRAIN}", 2, "10,000", True),
        "a clean environment": (f"#SBATCH --export=NONE\n{TRAIN}", 2, "clean shell", False),
        "srun in setup": (f"srun cp a b\n{TRAIN}", 2, "prepareNode", True),
        "rm": (f"{TWO}rm -rf out\n{TRAIN}", 3, "is left out", True),
        "a copy": (f"{TWO}cp -r a /local\n{TRAIN}", 3, "prepareNode", True),
        "a copy by one task": (f"cp -r a /local\n{TRAIN}", 2, "every attempt", False),
        "a written file": (f"{TWO}cat >a <<E\nE\n{TRAIN}", 3, "prepareJob", True),
        "a trap": (f"trap 'scontrol requeue 1' USR1\n{TRAIN}", 2, "stopSignal", True),
        "sbatch": (f"{TRAIN}\n[ -f done ] || sbatch job.sbatch", 3, "time-limit", True),
        "a later step": (f"{TRAIN}\nsrun python eval.py", 3, "--after", True),
        "a later echo": (f"{TRAIN}\necho done", 3, "after the launch", False),
        "side by side": ("python a.py &\npython b.py &\nwait", 2, "runs in setup", True),
        "a loop of steps": (f"for a in 1 2; do {TRAIN}; done", 2, "no srun", True),
        "mpirun": ("mpirun -np 2 python t.py", 2, "--mpi", True),
        "Pyxis": ("srun --container-image a python t.py", 2, "image", True),
        "Pyxis in an array": ('A=(--container-image $I)\nsrun "${A[@]}" a', 3, "image", True),
        "unknown options": ('srun "${SITE[@]}" python t.py', 2, "srun's options", True),
        "options in a variable": ("srun $RESUME -l python t.py", 2, "srun's options", True),
        "a program in a variable": ("srun $PYTHON -u t.py", 2, "through bash", False),
        "a no-break space": (f"{TRAIN}\N{NO-BREAK SPACE}--a", 2, "no-break", True),
        "an argument": (f"A=$1\n{TRAIN} $A", 2, "$1", True),
        "rm with one task": (f"rm -rf out\n{TRAIN}", 2, "runs again at every attempt", True),
        "Slurm's id": (f"{TWO}{TRAIN} runs/$SLURM_JOB_ID", 3, "a later attempt may get", True),
        "Slurm's id in a cache": (f"export CACHE=$SLURM_JOB_ID\n{TRAIN}", 2, "a later", False),
        "the day, alone": (f"A=$(date +%F)\n{TRAIN} $A", 2, "a later attempt may get", True),
        "the time of day": (f"{TWO}A=$(date +%s)\n{TRAIN} $A", 3, "DISPATCH_JOB_ID", True),
        "the host's name": (f"{TWO}{TRAIN} --host $(hostname)", 3, "MASTER_ADDR", True),
        "output": (f"{TWO}{TRAIN} >results.csv", 3, "results.csv", True),
        "other nodes": (f"{TWO}srun torchrun --nnodes=4 t.py", 3, "was 4", True),
    },
)
def test_what_is_not_carried_over_is_named(imported, body, line, said, needs_edit):
    _, notes, edits = imported(body)
    assert re.search(f"(?m)^job.sbatch: line {line}: .*{re.escape(said)}", notes)
    assert edits == ([line] if needs_edit else [])


@cases(("options", "cpus", "edits"), {"tasks": ("-n4 -c2", 8, []), "nodes": ("-N2 -n4", 2, [3])})
def test_a_command_without_srun_still_runs_once(imported, options, cpus, edits):
    keys, notes, found = imported(f"#SBATCH {options}\npython train.py")
    assert (keys["nodes"], keys.get("procsPerNode"), keys["cpusPerNode"]) == (1, None, cpus)
    assert ("ran this once" in notes, found) == (True, edits)


def test_slurms_variables_keep_their_values(imported):
    keys, _, _ = imported(
        "#SBATCH -J a -n4 -c2 -a 3\nmkdir -p $SLURM_JOB_NAME/$SLURM_CPUS_PER_TASK\n"
        "python t.py $SLURM_NTASKS --seed=$SLURM_ARRAY_TASK_ID"
    )
    assert keys["command"] == ["python", "t.py", "4", "--seed=${SLURM_ARRAY_TASK_ID}"]
    assert (keys["env"]["SLURM_JOB_NAME"], keys["env"]["SLURM_CPUS_PER_TASK"]) == ("a", "2")


def test_a_job_file_that_would_be_refused_says_so(run):
    done = run("import", "-", input=f"#SBATCH -t1 --signal=USR1@90\n{TRAIN}")
    assert done.returncode == 0
    assert all("refuses the job file: /timeLimit" in each for each in (done.stdout, done.stderr))


@cases(
    ("data", "said"),
    {
        "a job file": (b"command: [a]\n", "no sbatch script"),
        "a program": (b"#!/bin/bash\n\0\1", "no sbatch script"),
        "Python": (b"#!/usr/bin/env python\n#SBATCH -N1\nprint()", "line 1: only a bash"),
        "no command": (b"#!/bin/bash\n#SBATCH -N1\nmodule load a\n", "no command"),
        "srun alone": (b"#!/bin/bash\nsrun -N1", "line 2: srun has no command"),
        "an open quote": (b"#!/bin/bash\n\necho 'a\n", "line 3: this ' is never finished"),
        "an open block": (b"#!/bin/bash\nif a; then\nb\n", "line 2: this `if`"),
        "a placeholder": (b"#!/bin/bash\nA=<yours>\nb", "line 2: this redirection"),
        "Latin-1": (b"#!/bin/bash\n# \xe9\na", "line 2: not valid UTF-8"),
        "large": (b"#!/bin/bash\n" + b"a\n" * 70000, "128 KiB"),
        "deep": (b"#!/bin/bash\n" + b'"$(' * 9000, "too deeply"),
        "doubling": (b"#!/bin/bash\nA=a\n" + b"A=$A$A\n" * 99 + b"b $A", "1 MiB"),
    },
)
@pytest.mark.timeout(120)
def test_bad_input(run, tmp_path, data, said):
    (tmp_path / "job.sbatch").write_bytes(data)
    done = run("import", "job.sbatch")
    assert (done.returncode, done.stdout, said in done.stderr) == (2, "", True)


def test_a_script_saved_on_windows_gives_the_same(run):
    script = f"#!/bin/bash\n#SBATCH -p a\ncd b\n{TRAIN} \\\n  --c"
    saved = "\N{BYTE ORDER MARK}" + script.replace("\n", "\r\n")
    assert run("import", "-", input=saved).stdout == run("import", "-", input=script + "\n").stdout


def test_nothing_is_run_or_taken_from_the_environment(run, tmp_path):
    done = run("import", "-", input="#!/bin/sh\nA=$(: >ran)\nb $A $B \x1b[2J\nc\x1b", B="mine")
    assert not (tmp_path / "ran").exists()
    assert not re.search("mine|\x1b", done.stdout + done.stderr)


@given(st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("-:# \n\t'1e."))))
def test_any_text_is_read_back_as_it_was(texts):
    written = as_yaml([Key("", "command", texts), Key("a", "b", "".join(texts))])
    expected = {"command": texts, "extensions": [{"namespace": "a", "b": "".join(texts)}]}
    assert Document("", "-", written.encode()).value() == expected


PIECES = """srun torchrun accelerate launch bash -c eval env A= A=( $A "$A" ${ $( $(( ( ) { } ' " `
\\ if fi do done case && | & ; <<A A > --nnodes -N -m -- : ~ * 2 #SBATCH --gres= -t function"""


@settings(deadline=None, max_examples=300)
@given(
    st.lists(
        st.sampled_from([*PIECES.split(), "\n"]).flatmap(
            lambda piece: st.sampled_from([piece, f"{piece} "])
        )
    )
)
def test_any_script_is_imported_or_refused(pieces):
    try:
        found = as_yaml(read_script("#!/bin/bash\n" + "".join(pieces)).keys)
    except MistakesError as error:
        found = error.mistakes[0].text
    assert found
    assert not re.search(r"\\x00|\\ud80", found)


def test_a_value_that_looks_like_a_flag_is_not_listed_among_the_flags_that_go(imported):
    keys, notes, _ = imported(f"{TWO}deepspeed --launcher_args '--account x' -H hosts train.py")
    assert keys["command"] == ["deepspeed", "train.py"]
    assert "so these go: --launcher_args, -H\n" in notes
