"""A sweep's values stay text in shell code. Real shells run what the members are given."""

import json
import subprocess

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.members import fill_changes
from dunscaith.spec.reading.layers import node_of, setting
from tests.spec.reading import read, refusal

VALUES = [
    *("a;touch x", "it's", 'say "hi"', "$(touch x)", "`touch x`", "$HOME ${HOME}", "a  b", "~/*"),
    *("back\\", "\\'\\\"; touch x #", "one\ntouch x\n#", "[1,2]", "}) é!", "0.10"),
]
# Each prints the value between < and >.
SCRIPTS = [
    "printf '<%s>' ${v}",
    "printf %s \\<${v}\\>",
    'printf %s "<${v}>"',
    "printf %s '<${v}>'",
    "printf %s $'<${v}>'",
    "cat <<END\n<${v}>\nEND",
    "cat <<-'END' # it's ${v}\n\t<${v}>\n\tEND\n: ${v}",
    "cat <<A >/dev/null; cat << \\B\nit's\nA\n<${v}>\nB",
    "cat <<END\n$(printf '<%s>' ${v})\nEND",
    "cat <<<'<'${v}'>'",
    'echo "$(printf %s "<${v}>")"',
    "echo \"$(case a in a) printf '<%s>' ${v};; esac)\"",
    "echo \"$( (cd /); printf '<%s>' ${v})\"",
    "echo \"`printf '<%s>' ${v}`\"",
    "cat <(printf '<%s>' ${v})",
    "v=${v}; printf '<%s>' \"$v\"",
    "all=(${v} b); printf '<%s>' \"${all[0]}\"",
    "one=${unset:-${v}}; : $((1 << 2)) ${#one} $#; printf '<%s>' \"$one\"",
    "f() { printf '<%s>' \"$1\"; }; [[ ${v} == a || -n ${v} ]] && f ${v}",
    "eval \"printf '<%s>' ${v}\"",
    "trap 'printf %s \"<${v}>\"' EXIT",
    "env A=1 sh -c \"printf %s '<${v}>'\"",
    'bash -c \'sh -ec "printf %s \\"<${v}>\\""\'',
    'sh -c \'printf "<%s>" "$1"\' sh ${v}',
    "bash <<END\nprintf '<%s>' ${v}\nEND",
    "bash /dev/stdin 2>&1 <<END\nprintf '<%s>' ${v}\nEND",
    "2>&1 eval \"printf '<%s>' ${v}\"",
    "cat >run.sh <<END\nprintf '<%s>' ${v}\nEND\nbash run.sh",
    "printf '%.0s<%s>' data/fish ${v}",
]


def text(values, command=("true", "${v}"), **launch):
    extensions = [{"namespace": "sweep", "grid": {"v": values}}, {"namespace": "launch", **launch}]
    return json.dumps({"command": command, "nodes": 1, "extensions": extensions})


def members(*terms, **launch):
    return [each.job for each in read(text(*terms, **launch), "job.json").sweep.members]


@pytest.fixture
def printed(tmp_path):
    def printed(*argv):
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
        assert (done.stderr, (tmp_path / "x").exists()) == ("", False), argv
        return done.stdout.removesuffix("\n")

    return printed


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_value_stays_text_wherever_it_stands(printed, script):
    scripts = ["\n".join(job.launch.setup) for job in members(VALUES, setup=script.split("\n"))]
    assert [printed("bash", "-c", each) for each in scripts] == [f"<{v}>" for v in VALUES]


@pytest.mark.parametrize(
    "shell",
    [
        ["sh", "-c"],
        ["/bin/bash", "--noprofile", "-lc"],
        ["bash", "-euo", "pipefail", "-c", "--"],
        ["env", "A=${v}", "nice", "-n", "1", "bash", "-c", "-e"],
        ["sh", "-c", '"$@"', "sh", "sh", "-c"],
        ["flock", "lock", "-c"],
    ],
    ids=" ".join,
)
def test_a_shell_is_found_behind_other_programs(printed, shell):
    jobs = members(VALUES, [*shell, "printf '<%s>' ${v}"])
    assert [printed(*job.file.command) for job in jobs] == [f"<{v}>" for v in VALUES]


def test_every_key_that_a_shell_reads_is_quoted_and_no_other():
    script, quoted = "cd ${v}", "cd 'a;b'"
    keys = dict.fromkeys(("setup", "prepareJob", "prepareNode", "cleanUpNode"), script)
    role = {"name": "a", "command": ["conda", "run", "bash", "-c", script]}
    file = json.loads(text(["a;b"], ["fit", "eval", "-c", script], roles=[role], **keys))
    argv = ["sh", "-c", script]
    resilience = {"namespace": "resilience", "healthCheck": argv, "notify": {"command": argv}}
    file |= {"env": {"setup": script}, "extensions": [*file["extensions"], resilience]}
    job = read(json.dumps(file), "job.json")
    launch, resilience = job.launch, job.resilience
    lines = (launch.setup, launch.prepare_job, launch.prepare_node, launch.clean_up_node)
    commands = (launch.roles[0].command, resilience.health_check, resilience.notify.command)
    assert [each[-1] for each in (*lines, *commands)] == [quoted] * 7
    assert (job.file.command[-1], job.file.env["setup"]) == ("cd a;b", "cd a;b")


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ('fit --name "${v}"', "a b;c [1]"),
        ("fit --name '${v}'", '{"a": $b}'),
        ('fit "${NAME:-${v}}"', "[1, 2]"),
        ("ssh n1 \"fit '${v}'\"", "a b"),
        ('v="${v}"; fit $v', "--a 1 --b 2"),
        ("${v} fit.py $((${v} + 1))", "3"),
        ("fit ${v}", ""),
        ("cat <<END1\n${v}\nEND1", "1"),
    ],
)
def test_what_was_quoted_by_hand_or_needs_no_quotes_is_as_it_was_written(script, value):
    [job] = members([value], setup=script)
    assert "\n".join(job.launch.setup) == script.replace("${v}", value)


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ("echo $((${v} + 1))", "a[$(touch x)]"),
        ("[[ a && '${v}' -gt 1 ]]", "a[$(touch x)]"),
        ("all[${v}]=1", "$(touch x)"),
        ('echo "${A:-${v}}"', "}"),
        ("echo ${A/a/${v}}", "a;b"),
        ("echo \\${v}", "a;b"),
        ("echo $${v}", "(touch x)"),
        ("cat <<END\n${v}\nEND", "END"),
        ("cat <<'END'\na: ${v}\nEND", "a\nEND\ntouch x"),
        ("cat <<-END\n${v}\nEND", "\ta"),
        ("ssh n1 fit ${v}", "a;b"),
        ("tcsh -c 'fit ${v}'", "it's"),
        ("env tcsh -f -e -c 'fit ${v}'", "a;b"),
        ("nice csh -fc 'fit ${v}'", "a;b"),
        ("env tcsh <<END\nfit ${v}\nEND", "a;b"),
        ("echo fit ${v} | bash", "a;b"),
        ('run="fit ${v}"; all="nice $run"; bash -c "$all"', "a;b"),
        ('eval "$(echo ${v})"', "a;b"),
        ('source <(echo "fit ${v}")', "a;b"),
        ('echo "fit ${v}" >run.sh', "a;b"),
        ('for each in ${v}; do bash -c "fit $each"; done', "a;b"),
        ('run() { eval "$@"; }; run fit ${v}', "a;b"),
        ('shell="bash -c"; $shell "fit ${v}"', "a;b"),
        ("sh -c 'eval \"$1\"' sh ${v}", "a;b"),
        ("${v}", "touch x"),
        ("fit ${v}", "--a 1 --b 2"),
        ("eval " * 40 + "fit ${v}", "a;b"),
        ("$(" * 5000 + "fit ${v}", "a;b"),
    ],
    ids=lambda each: each[:30],
)
def test_a_value_that_cannot_be_kept_as_text_is_refused(script, value):
    said = refusal(text(["plain", value], setup=script), "job.json")
    assert ("member 1" in said, "/setup" in said, "under env" in said) == (True, True, True)


def test_a_change_is_quoted_for_the_command_that_it_joins():
    stored = node_of({"command": ["bash", "-c", "old"], "env": {"A": "${v}"}})

    def changed(value):
        return fill_changes(stored, "a", [setting(f"command.2={value}")], {"v": "a;b"}).node.plain()

    assert changed("fit ${v}") == {"command": ["bash", "-c", "fit 'a;b'"], "env": {"A": "${v}"}}
    with pytest.raises(BadInputError, match="would run as code"):
        changed("${v}")
