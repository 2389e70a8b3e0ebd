"""Finds Trainer's last whole checkpoint, for the peers' trainer and for the long run's count."""


def last_whole_step(directory):
    saved = (path.parent for path in directory.glob("checkpoint-*/trainer_state.json"))
    whole = (path for path in saved if not (path / "checkpoint-is-incomplete.txt").exists())
    return max((int(path.name.split("-")[1]) for path in whole), default=0)
