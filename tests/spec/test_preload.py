"""Which commands can be started ahead of time."""

import pytest

from dunscaith.spec.preload import Interpreter, find_interpreters


@pytest.mark.parametrize(
    ("command", "flags", "target", "arguments"),
    [
        ("python fit.py -m x", "", {"script": "fit.py"}, "-m x"),
        ("python -m fit a", "", {"module": "fit"}, "a"),
        ("python -umfit", "-u", {"module": "fit"}, ""),
        ("python -X dev -Werror -OO fit.py", "-X dev -W error -OO", {"script": "fit.py"}, ""),
    ],
)
def test_a_python(command, flags, target, arguments):
    expected = Interpreter("python", (*flags.split(),), (*arguments.split(),), **target)
    assert find_interpreters(command.split()) == (expected, None)


@pytest.mark.parametrize(
    ("command", "worker"),
    [
        ("torchrun --tee 3 fit.py a", Interpreter("", ("-u",), ("a",), script="fit.py")),
        ("python -m torch.distributed.run -m fit", Interpreter("", ("-u",), (), module="fit")),
        ("torchrun --no-python python3 fit.py", Interpreter("python3", (), (), script="fit.py")),
    ],
)
def test_torchruns_workers(command, worker):
    assert find_interpreters(command.split())[1] == worker


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("bash run.sh", "the command is not"),
        ("accelerate launch fit.py", "the command is not"),
        ("python -c pass", "the command is not"),
        ("python -", "the command is not"),
        ("python -m", "the command is not"),
        ("torchrun --run-path fit.py", "forks its workers"),
        ("torchrun --no-python ./fit", "workers are not"),
    ],
)
def test_any_other_command_has_a_reason(command, reason):
    with pytest.raises(ValueError, match=reason):
        find_interpreters(command.split())
