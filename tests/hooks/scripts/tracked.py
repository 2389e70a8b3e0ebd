"""Opens each of the plan's runs in a real tracker, logs to it, and notes its id."""

import os
import time

from plan import PLAN, reach


def with_wandb(name, **chosen):
    import wandb

    with wandb.init(project="test", name=name, config={"start": time.time()}, **chosen) as run:
        run.log({"loss": 1})
    return run.id


def with_mlflow(name, **chosen):
    import mlflow

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    mlflow.set_tracking_uri("file://" + os.path.abspath("mlruns"))
    with mlflow.start_run(run_name=name, **chosen) as run:
        mlflow.log_param("process", os.getpid())
        mlflow.log_params({"start": time.time()})
        mlflow.log_metric("loss", 1)
    return run.info.run_id


def with_tensorboard(name, **chosen):
    from torch.utils.tensorboard import SummaryWriter

    time.sleep(1)  # the directory's name has the second
    with SummaryWriter(comment=name, **chosen) as writer:
        writer.add_scalar("loss", 1)
    return os.path.abspath(writer.log_dir)


for each in PLAN["runs"]:
    reach(f"run {globals()['with_' + PLAN['tracker']](each, **PLAN.get('chosen', {}))}")
