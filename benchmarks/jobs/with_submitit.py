"""with_submitit.py PARTITION MINUTES: the trainer as a checkpointable submitit job."""

import sys

import submitit


class Training(submitit.helpers.Checkpointable):
    def __call__(self):
        import peer_trainer

        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        peer_trainer.train()

    def checkpoint(self):
        """Requeue without a save, since only rank 0 gets here, and in the middle of a step."""
        return submitit.helpers.DelayedSubmission(Training())


if __name__ == "__main__":
    executor = submitit.AutoExecutor("submitit-logs", slurm_max_num_timeout=20)
    executor.update_parameters(
        nodes=2,
        tasks_per_node=1,
        mem_gb=2,
        slurm_partition=sys.argv[1],
        timeout_min=int(sys.argv[2]),
        slurm_signal_delay_s=30,
    )
    print(executor.submit(Training()).job_id)
