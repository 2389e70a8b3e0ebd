"""No shell hides a crash, and healthy scripts run as they would alone. The shells are real."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dunscaith.manifest.lower import shell
from dunscaith.node.shell import (
    FOLDER,
    SCRIPTS,
    WATCHED_SHELLS,
    run_lines,
    watch_shells,
    with_setup,
)

pytestmark = pytest.mark.timeout(120)

FILES = {
    "train.py": "import sys\nprint('step', flush=True)\nsys.exit(int(sys.argv[1]))\n",
    "talk.py": "while True:\n    print('step')\n",
    "piped.sh": "#!/bin/bash\npython train.py 7 2>&1 | tee log\necho done\n",
    "posix.sh": "#!/bin/sh -u\npython train.py 7 2>&1 | tee log\necho done\n",
    "nameless": "#!/usr/bin/env bash\npython train.py 7 | tee log\n",
    "lines.sh": "python train.py 7\ncode=$?\necho exit code $code\n",
    "activate": "old=$(command -v no-such-tool)\nno-such-tool 2>/dev/null\nexport ACTIVE=yes\n",
    # As conda's own, it starts the command from a script, and passes its exit code on.
    "bin/conda": '#!/bin/bash\nshift 3\n"$@"\n',
    "bin/python": f'#!/bin/bash -p\nexec {sys.executable} -IS "$@"\n',
}
CRASH, WELL = "python train.py 7", "python train.py 0"
PIPE = f"{CRASH} 2>&1 | tee log"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".bash_profile").write_text(f"no-such-tool 2>/dev/null\nPATH={tmp_path}/bin:$PATH")


def run(argv):
    return subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def watched(*argv):
    return run(watch_shells({"entrance": [], "setup": []}, list(argv), os.devnull))


@pytest.mark.parametrize(("name", "bar"), [("shell.sh", " | "), ("children.bash", "|")])
def test_the_scripts_know_the_same_shells_as_the_shim(name, bar):
    assert re.search(
        rf"(in |\(){re.escape(bar.join(WATCHED_SHELLS))}\)", Path(SCRIPTS, FOLDER, name).read_text()
    )


CRASHES = [
    PIPE,
    f"{CRASH} |& cat",
    f"{CRASH} | grep -v warning | tee log",
    f"{CRASH} | python -c 'print(*open(0))'",
    f"{CRASH} | while read -r line; do echo $line; done",
    f"cd . && X=1 timeout 1h {PIPE} && echo well",
    f"{CRASH}; echo done",
    f'{CRASH}; echo "exit code $?"; exit 0',
    f"{PIPE}\n{WELL}",
    f"ls | head -1; {{ {CRASH}; echo done; }} 2>&1 | tee log",
    f"echo; ( cd . && {CRASH} ) | tee log; date",
    "for code in 7 0; do python train.py $code | tee log; done",
    f"train() {{ {PIPE}; echo done; }}; train",
    f"out=$({CRASH}); echo $out",
    f"{CRASH} & {WELL} & wait",
    f"{CRASH} & sleep 1; wait; echo done",
    "sh -c 'sleep 1; exit 7' | tee log & wait",
    f"{CRASH} & wait $!; echo done",
    f"trap 'echo bye' EXIT; {CRASH}; trap 'echo later $?' EXIT; echo done",
    f"set -eux; {PIPE}; echo done",
    f"exec > >(tee log) 2>&1; exec 3>&1; {PIPE}; echo done",
    f"main() {{ {CRASH}; echo trained; }}; main || exit 1",
    f"train() {{ {PIPE}; echo trained; }}; if train; then echo well; fi",
    f"set -e; all() {{ for a in 1 2; do {CRASH}; date; done; }}; all && echo well",
    "bash piped.sh; echo done",
    "exec bash piped.sh",
    f"bin/conda run -n base bash -c '{PIPE}'; echo done",
    "timeout 1h ./piped.sh",
    "sh posix.sh",
    "./posix.sh | cat; echo done",
    "./nameless",
    f"{CRASH}; {CRASH}; echo twice",
    f"sh -c '{PIPE}'",
    f"MASTER_ADDR=$(hostname | cut -d' ' -f1) THREADS=$((2 * 2)) {PIPE}",
    f"""A="$(echo ")")" B=`echo 1 2` C='x y'z D=${{E:-a b}} {CRASH}; echo done""",
    f"{CRASH} & first=$!; {WELL} & wait $first $!",
    'for code in 7 0; do python train.py $code & ids+=($!); done; wait "${ids[@]}"',
    f"sleep 60 & monitor=$!; {CRASH} & kill $monitor; wait",
    "for code in 7 0; do (python train.py $code; echo done) & done; wait",
    f"{CRASH}; exec {WELL}",
    f"trap 'echo failed' ERR; {PIPE}; echo done",
    f"look() {{ trap 'return 0' ERR; ls absent; }}; look; trap - ERR; {PIPE}; echo done",
    f"trap 'echo failed' ERR; trap - ERR; train() {{ {CRASH}; echo done; }}; train",
    f"trap ': $BASH_COMMAND' DEBUG; {PIPE}; echo done",
    f"trap 'echo failed' ERR; old=$(trap -p ERR); trap '' ERR; eval \"$old\"; {CRASH}; echo done",
    f"{PIPE} & sleep 1; wait; echo done",
    f"{PIPE} & job=$!; {WELL} | cat & sleep 1; wait $job; echo done",
    f"bash -c '{PIPE} & sleep 1; wait'; echo done",
    f'{CRASH}; code=$?; echo "exit code $code"',
    f"{PIPE}; code=${{PIPESTATUS[0]}}; date",
    "bash lines.sh",
    "source piped.sh",
    ". ./lines.sh || exit; source piped.sh; echo done",
    f"timeout 1h sh -c '{PIPE}'; echo done",
    "nice -n 1 ./posix.sh",
    'here=$PWD; "$here/posix.sh"',
    "exec sh posix.sh",
    f"mkdir -p logs; ({CRASH}) & wait 2>/dev/null",
    "date; for code in 7 0; do python train.py $code; done & wait",
    "for code in 7 0; do python train.py $code; done | tee log",
    "seq 7 -7 0 | while read -r code; do python train.py $code; done",
    f"echo | while read -r; do {CRASH}; done; echo done",
    f"tidy() {{ echo tidy; exit 0; }}; trap tidy EXIT; {PIPE}; echo done",
    f"{CRASH}; trap - EXIT",
    f"trap 'exit 0' EXIT; {CRASH}",
    f"trap 'exit 0' EXIT; set -e; env sh -c '{CRASH}'",
    f"tidy() {{ exit 0; }}; trap tidy EXIT; set -e; {CRASH}; echo done",
    f"sleep 60 & {{ sleep 0.3; {CRASH}; }} & job=$!; kill %1; wait $job; echo done",
    'line="bash piped.sh"; $line',
    "timeout 1h ./nameless",
    f"IFS=$'\\n'; {CRASH} & first=$!; {WELL} & wait $first $!",
    f"yes | {PIPE}",
    f"{CRASH} | grep -v 'no -q' | tee log",
    f"while read -r -u 3; do {PIPE}; done 3< <(echo)",
    f"readonly file=a status=b code=c; {PIPE}; echo done",
    f'say() {{ echo "$@"; }}; {CRASH}; say "ended with $?"',
    f"train() {{ {CRASH}; code=$?; return $code; }}; train; echo done",
    f"({CRASH} && echo well) | tee log; echo done",
    f"found=$({CRASH} | grep step); echo done",
    f"set -o posix; trap : ERR; {CRASH}; ./posix.sh; echo done",
]


@pytest.mark.parametrize("text", CRASHES)
def test_a_crash_that_the_text_does_not_handle_is_its_exit_code(text):
    assert watched("bash", "-c", text).returncode == 7
    assert watched(*shell(text, None)).returncode == 7


# Lets the jobs end before the next command, since bash runs no DEBUG trap for these groups.
UNSEEN_PAUSE = "{ sleep 0.3; } | { cat; }"
PLACES = ["{}", "({}); echo out", "{}; : $0"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("text", "code"),
    [
        (f"mkdir -p logs; ({CRASH}) & {UNSEEN_PAUSE}; wait", 7),
        (f"mkdir -p logs; cd . && {CRASH} & {UNSEEN_PAUSE}; wait", 7),
        (f"mkdir -p logs; cd . && sleep 0.2 && {CRASH} & wait", 7),
        (f"(sleep 1; {CRASH}) & ({WELL}) & sleep 1.5; wait", 7),
        (f"sh -c 'sleep 1; exit 7' & ({WELL}) & sleep 1.5; wait", 7),
        (f"{CRASH} > >(cat) & {UNSEEN_PAUSE}; wait", 7),
        (f"grep x absent & {UNSEEN_PAUSE}; wait", 0),
        (f"ls | grep absent >log 2>&1 & {UNSEEN_PAUSE}; wait", 0),
        (f"grep x absent & ({WELL}) & wait", 0),
    ],
)
def test_a_job_counts_by_what_it_is_however_soon_it_ends(text, code, place):
    assert watched("bash", "-c", place.format(f"{text}; echo done")).returncode == code


@pytest.mark.parametrize(("first", "last", "code"), [(CRASH, WELL, 7), (WELL, CRASH, 0)])
def test_groups_count_that_end_while_another_has_the_foreground(first, last, code):
    text = f"({first}) & ({WELL}) & (sleep 0.5; {last}) || true; wait; echo done"
    assert watched("bash", "-c", text).returncode == code


@pytest.mark.parametrize(
    "argv",
    [
        *([*start, PIPE] for start in (["sh", "-c"], ["bash", "-lc"], ["/bin/bash", "-ec"])),
        ["/bin/sh", "-c", f"{CRASH}; echo done"],
        ["env", "A=b", "nice", "-n", "1", "sh", "-c", PIPE],
        ["conda", "run", "-n", "bash", "sh", "-c", PIPE],
        *(["chrt", "--other", "0", name, "-c", PIPE] for name in ("bash", "sh")),
        ["chrt", "--other", "0", "sh", "posix.sh"],
        ["flock", "lock", "./posix.sh"],
        ["sh", "-c", '"$@" || exit', "serve", *shell(f"{CRASH}\necho done", None)],
        *(["bash", "piped.sh"], ["./piped.sh"], ["sh", "posix.sh"], ["./posix.sh"], ["./nameless"]),
        shell(PIPE, "image"),
    ],
    ids=" ".join,
)
def test_however_the_shell_is_started(argv):
    assert watched(*argv).returncode == 7


HEALTHY = [
    f"{PIPE} || true",
    f"{CRASH} || echo handled; echo done",
    f"try() {{ echo; {CRASH}; }}; try || echo handled; if try; then :; fi",
    f"main() {{ if true; then {CRASH}; fi; }}; until main; do break; done; echo done",
    f"main() {{ {CRASH} || echo handled; if {CRASH}; then :; fi; echo in; }}; main || exit",
    f"try() {{ {CRASH}; code=$?; echo in; return $code; }}; try || echo handled",
    f"if {PIPE}; then :; else :; fi",
    "for code in 7 0; do python train.py $code && break; done",
    "until python train.py ${code-7}; do code=0; done",
    f"{CRASH}; code=$?; echo $code; if ((code)); then echo again; fi",
    f"trap 'echo $? in line $LINENO: $BASH_COMMAND' ERR; {CRASH}; code=$?; [ $code = 7 ]",
    "python -c 'print(1)' | cat & wait; echo $0 $# '$HOME \\\\ `x`'",
    "trap 'echo $BASH_COMMAND' DEBUG; f() { echo in; }; f; (echo sub); trap - DEBUG; echo out",
    f"{CRASH}\nif [ $? -ne 0 ]; then echo again; fi",
    f"{PIPE}; [[ ${{PIPESTATUS[0]}} == 7 ]] && echo seen",
    f"{CRASH} & job=$!; if ! wait $job; then echo again; fi; wait",
    f"found=$({WELL} | grep absent); echo done",
    "for each in 1 2; do python talk.py 2>/dev/null; done | head -1; echo done",
    "g() { :; }; f() { trap 'echo left' RETURN; g; echo in; }; f; g",
    "set -o posix; sh -c 'echo in'; trap : ERR; set -o | grep posix",
    f"set +e; {CRASH}; set -e; echo done",
    "python talk.py 2>/dev/null | head -1",
    "set -e; python talk.py 2>/dev/null | tee /dev/null | head -1 | cat; echo done",
    "python talk.py 2>/dev/null | grep -q step && echo found",
    "python talk.py 2>/dev/null | sed 2q; python talk.py 2>/dev/null | awk '{exit}'",
    "yes | python -c 'input()' && echo agreed",
    "cat /dev/zero | python -c pass",
    f"set -e; {WELL} | grep absent | sort && echo none",
    "found=$(grep absent train.py); echo $found",
    "set -e; last=$(ls saves/* 2>/dev/null | tail -1); echo $last",
    "[ -f absent ] && echo there; count=0; ((count++)); echo $count",
    "module() { false; export IN=yes; }; module load x; source ./activate; echo $IN $ACTIVE",
    "[[ abc =~ (b) ]]; echo ${BASH_REMATCH[1]}; echo a b; echo $_ $#",
    "exec 2>errors; python -c 'import time; time.sleep(60)' & kill $!; wait; echo done",
    'set -a; A=1; python -c "import os; print(sorted(os.environ))"; echo done',
    "./posix.sh 2>errors || true; type -t ./posix.sh; echo a | grep a | cat; type -t grep",
    "set -o pipefail; echo | cat; python talk.py 2>/dev/null | head -1 || echo as asked",
]


@pytest.mark.parametrize("text", HEALTHY)
def test_a_healthy_text_runs_as_it_would_alone(text):
    alone = run(["bash", "-c", text])
    for done in (watched("bash", "-c", text), watched(*shell(text, None))):
        assert (done.returncode, done.stdout, done.stderr) == (0, alone.stdout, alone.stderr)


@pytest.mark.parametrize(
    "text",
    [
        "python -c 'import time; time.sleep(60)' & kill -9 $!; wait $! 2>/dev/null; echo done",
        "python -c 'import time; time.sleep(60)' & kill -9 %1; wait; echo done",
        "ls absent & wait; echo done",
    ],
)
def test_the_end_of_what_the_text_killed_or_of_a_tool_is_no_failure(text):
    for done in (watched("bash", "-c", text), watched(*shell(text, None))):
        assert (done.returncode, done.stdout) == (0, "done\n")


@pytest.mark.parametrize(
    "text",
    [
        "(cd . && ls absent) >log",
        "look() { ls absent; }; found=$(look)",
        "{ date; ls absent; } | tee log",
        "for each in a b; do [ $each = a ] && echo a; done | sort",
        "tput absent",
        f"while :; do {CRASH} >/dev/null; done & job=$!; {WELL} | cat; kill $job",
        f"f() {{ {CRASH}; return $?; }}; f; [ $? = 7 ]",
        f"eval '{CRASH}'; [ $? = 7 ]",
        "export SHELLOPTS; bash -c 'ls absent; echo later'",
    ],
)
def test_a_tool_in_a_subshell_and_a_failure_that_is_read_further_up_do_not_count(text):
    assert watched("bash", "-c", f"{WELL}; {text}; echo done").returncode == 0


def test_a_command_passes_over_small_tools_and_runs_its_later_lines():
    tools = "mkdir bin; rm absent; ls absent | wc -l; nvidia-smi; module load x; echo done"
    assert watched("bash", "-c", tools).returncode == 0
    looks = f"lspci | grep absent; n=$(expr 1 - 1); {WELL} | grep absent >found; seff; echo done"
    assert watched("bash", "-c", looks).returncode == 0
    assert watched("bash", "-c", f"{CRASH} | grep absent; echo done").returncode
    done = watched("bash", "-c", f"trap 'echo left with $?' EXIT; {CRASH}; echo copied")
    assert (done.returncode, done.stdout) == (7, "step\ncopied\nleft with 7\n")
    assert done.stderr == f"dunscaith: exit code 7 was not handled: {CRASH}\n"


@pytest.mark.parametrize(
    "line",
    [
        *(CRASH, f"({CRASH})", PIPE, "cat absent | tee log", "cd absent", "./piped.sh"),
        *(f"trap : {name}; cd absent" for name in ("ERR", "DEBUG")),
    ],
)
def test_run_setup_and_a_preparation_stop_at_the_line_that_fails(line):
    lines = [line, "echo later"]
    for done in (
        watched(*shell("\n".join(lines), None)),
        watched(*shell("\n".join(lines), "image")),
        run(run_lines("prepareJob", lines)),
        run(with_setup(lines, os.devnull, "", ["echo", "later"], "")),
        run(with_setup([line], os.devnull, "", ["echo", "later"], "")),
    ):
        assert done.returncode
        assert "later" not in done.stdout


def test_a_setup_may_forbid_unset_variables():
    lines = ["set -u", f"{WELL} | cat", "true & wait", "kill ${none-} 2>/dev/null || true"]
    done = run(with_setup(lines, os.devnull, "", ["echo", "later"], ""))
    assert (done.returncode, done.stdout) == (0, "step\nlater\n")


def test_after_a_stop_the_later_lines_of_run_can_copy_the_save(monkeypatch):
    monkeypatch.setenv("DISPATCH_STOP_FILE", "train.py")
    done = watched(*shell(f"{CRASH}\necho copied", None))
    assert (done.returncode, done.stdout) == (7, "step\ncopied\n")


def test_the_users_own_bash_env_and_functions_reach_the_text(monkeypatch, tmp_path):
    monkeypatch.setenv("BASH_ENV", str(tmp_path / "activate"))
    monkeypatch.setenv("BASH_FUNC_module%%", "() { echo loaded; }")
    done = watched(
        "bash", "-c", "module; echo $ACTIVE; bash -c 'echo $BASH_ENV'; printenv BASH_ENV"
    )
    assert (done.returncode, done.stdout) == (0, "loaded\nyes\n" + f"{tmp_path}/activate\n" * 2)


TRAPPED = "trap 'echo trapped $?' ERR; f() { ls absent; echo in; }; f; ls absent; echo $?"


@pytest.mark.parametrize(
    "argv",
    [
        ["sh", "-c", r"echo 'a\tb' {c,d}"],
        ["bash", "-xc", "echo a; :"],
        ["bash", "-c", TRAPPED],
        ["bash", "-c", f"set -Eu; {TRAPPED}"],
        ["bash", "-uc", 'echo "$@" | cat & wait', "name", "a b", "c"],
        ["sh", "-c", "cat posix.sh; echo sh -c text; md5sum ./posix.sh"],
    ],
)
def test_what_it_prints_is_the_same(argv):
    done, alone = watched(*argv), run(argv)
    assert (done.stdout, done.stderr) == (alone.stdout, alone.stderr)


def test_bash_still_becomes_a_lone_command():
    assert watched("bash", "-c", "cat /proc/self/stat").stdout.split()[3] == str(os.getpid())


@pytest.mark.parametrize(
    "argv",
    [["python", "train.py", "bash"], ["env", "python", "train.py", "--hook", "a.sh"], ["ls"]],
)
def test_a_command_with_no_shell_is_left_alone(argv):
    assert watch_shells({"entrance": [], "setup": []}, argv, os.devnull) == argv
