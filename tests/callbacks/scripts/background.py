"""Saves twice through a writer that outlasts the block, and reads each save back."""

import multiprocessing
import os
import queue
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import torch
import torch.distributed.checkpoint as dcp
from plan import OUT, PLAN, reach

from dunscaith.callbacks import last_checkpoint, saving
from dunscaith.hooks import writers

workers, left_open = ThreadPoolExecutor(), []
# So that every writer here is silent for longer than a service is waited for.
writers.IDLE_WRITER = 0


def write_late(directory, step):
    time.sleep(0.3)
    (directory / "step").write_text(str(step))


def thread(directory, step):
    threading.Thread(target=write_late, args=(directory, step), daemon=True).start()


def closure(directory, step):
    threading.Thread(target=lambda: write_late(directory, step)).start()


def service(directory, step):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    write_late(directory, step)


def hung(directory, step):
    writers.HUNG_WRITER = 0
    (directory / "first").touch()
    threading.Thread(
        target=lambda _: threading.Event().wait(), args=[directory], daemon=True
    ).start()


def pool(directory, step):
    workers.submit(write_late, directory, step)


def serve(orders):
    while True:
        write, directory, step = orders.get()
        try:
            write(directory, step)
        finally:
            orders.task_done()


def queued(directory, step, write=write_late):
    writers.IDLE_WRITER = writers.UNTAKEN_ITEM = 600
    (directory / "first").touch()
    orders.put((write, directory, step))


def failing_queued(directory, step):
    queued(directory, step, write_half)


def told_queued(directory, step):
    writers.IDLE_WRITER = 600
    orders.put((lambda *_: 1 / 0, f"saving to {directory}", step))
    queue.Queue().put(directory)
    write_late(directory, step)


def program(directory, step):
    subprocess.Popen(["sh", "-c", f'sleep 0.3; echo {step} >"$0"/step', directory])


def open_file(directory, step):
    left_open.append((directory / "step").open("w"))
    left_open[-1].write(str(step))


def async_save(directory, step):
    dcp.async_save({"step": torch.tensor(step)}, checkpoint_id=directory)


def automatic_naming(directory, step):
    torch.nn.init.constant_(model.bias, step)
    accelerator.save_state(directory)


def nothing(directory, step):
    pass


def failing(directory, step):
    workers.submit(write_half, directory, step)


def write_half(directory, step):
    write_late(directory, step)
    raise OSError("the disk is full")


def failing_thread(directory, step):
    threading.Thread(target=write_half, args=(directory, step)).start()


def failing_process(directory, step):
    multiprocessing.Process(target=write_half, args=(directory, step)).start()


def failing_program(directory, step):
    subprocess.Popen(["sh", "-c", 'echo >"$0"/step; exit 1', directory])


def failing_at_once(directory, step):
    wait([workers.submit(write_half, directory, step)])


def handled(directory, step):
    assert workers.submit(write_half, directory, step).exception()
    subprocess.run(["false", directory])


def process_pool(directory, step):
    processes.apply_async(write_late, (directory, step))


def read(directory):
    if PLAN["writer"] == "async_save":
        dcp.load(state := {"step": torch.tensor(0)}, checkpoint_id=directory)
        return state["step"]
    if PLAN["writer"] == "automatic_naming":
        torch.nn.init.zeros_(model.bias)
        accelerator.load_state(directory)
        return model.bias.detach()
    return (directory / "step").read_text()


processes = multiprocessing.Pool(1) if PLAN["writer"] == "process_pool" else None
if PLAN["writer"].endswith("queued"):
    threading.Thread(target=serve, args=[orders := queue.Queue()], daemon=True).start()
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
if PLAN["writer"] == "automatic_naming":
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration("project", automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
for step in (1, 2):
    with saving(OUT, step) as directory:
        globals()[PLAN["writer"]](directory, step)
    reach(f"read {int(read(last_checkpoint(OUT).path))}")
