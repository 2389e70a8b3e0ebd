"""Runs `dunscaith` on the login host, in a fork for each command.

Three quarters of a command's time are its imports, so this process imports whatever an earlier
command has imported. It prints its process id, and then answers each line of JSON with another.
"""

import atexit
import gc
import json
import os
import sys
from contextlib import suppress
from importlib import import_module


def become_command(request, streams, modules):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.argv[:] = [os.path.join(os.path.dirname(sys.executable), "dunscaith"), *request["argv"]]
    atexit.register(lambda: os.write(modules, " ".join(sys.modules).encode()))
    import_module("dunscaith.cli.main").main()


def read_and_close(descriptor):
    with open(descriptor, "rb") as file:
        file.seek(0)
        return file.read().decode(errors="backslashreplace")


def serve(requests, answers):
    print(os.getpid(), file=answers, flush=True)
    for request in map(json.loads, requests):
        stdin, typing = os.pipe()
        stdout, stderr, modules = (os.memfd_create("") for _ in range(3))
        if not (pid := os.fork()):
            os.close(typing)
            requests.close()
            answers.close()
            become_command(request, (stdin, stdout, stderr), modules)
        os.close(stdin)
        with suppress(BrokenPipeError), open(typing, "w") as file:
            file.write(request["input"])
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        answer = [code if code >= 0 else 128 - code, read_and_close(stdout), read_and_close(stderr)]
        print(json.dumps(answer), file=answers, flush=True)
        for name in read_and_close(modules).split():
            if name not in sys.modules:
                import_module(name)
        gc.freeze()


if __name__ == "__main__":
    # Copies, so that each command finds sys.stdin and sys.stdout unused.
    serve(os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w"))
