"""What runs inside the user's Python, which may be 3.9 and has only its own packages.

A supervisor puts this package and `callbacks` into hooks.zip, and the shim puts that file first on
PYTHONPATH. Importing a file here changes nothing by itself.

How the hooks get in, and how they answer:
    start            is the zip's sitecustomize, and waits for the import of a framework
    attach           wraps that framework, or stands aside
    settings         what the shim has said about the job
    tally            counts a training's steps and seconds, which `channel` shows to the shim
    watch            the thread that answers the shim, and shows it where the training stands
    ledger           remembers the job's trainings and runs, and finds them in a later attempt
    traits           what it knows them by
    adoption         takes on a training that has no SaveOnStop

Each kind of program:
    trainer          Hugging Face's Trainer, with the files `trainer_*`
    fit              Lightning, with the files `fit_*`
    loop             any other PyTorch loop, with `loop_saves` and `loop_ledger`
    trackers         W&B, MLflow and TensorBoard

Stopping:
    asking           whether a script that imports the callbacks has been asked to stop
    attempt          the ranks' vote, the done file and the exit
    launcher         lets a launcher's SIGTERM end a blocked rank
    loader_workers   keeps the scheduler's SIGTERM from a DataLoader's workers

Saving:
    rescue           has a survivor save, which `election` picks and `whole` checks the state for
    clock            says when a save by the clock is due
    staging          writes a checkpoint aside and renames it, with `writers` and `files`
    checkpoints      finds the last whole checkpoint that all ranks see
    siblings         keeps a sweep's members out of each other's directories

`ranks`, `randomness` and `wrapping` serve all of these.
"""
