"""Eight faults of Hugging Face's Trainer under each launcher, on Slurm's default timers."""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.launchers import LAUNCHERS
from benchmarks.trial import FAULTS, Outcome, run_bare, run_trial


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--clusters", type=int, default=8, help="at once, for the slow trials")
    parser.add_argument("--only", nargs="+", default=[*LAUNCHERS, "bare"], help="launchers")
    parser.add_argument("--faults", default="", help="only those with this in their name")
    parser.add_argument("--results", type=Path, help="keep the trials here, and skip those in it")
    return parser.parse_args()


def is_quick(launcher, fault):
    """These run alone. The others are nearly all waiting, so several run at once."""
    in_place = (*FAULTS[:2], "hang")
    quick = {"bare": [fault], "script": FAULTS[:2], "ft_launcher": in_place}
    quick |= {"warm": FAULTS, "cold": (*FAULTS[:6], "hang")}
    quick["Lightning"] = quick["cold"]
    return fault in quick.get(launcher, ())


def applies(launcher, fault):
    """Only a restart can be warm."""
    return launcher != "warm" or fault in (*FAULTS[:2], *FAULTS[4:6], "hang")


def main():
    options, cells = arguments(), defaultdict(list)
    if options.results and options.results.exists():
        for launcher, fault, outcome in map(json.loads, options.results.read_text().splitlines()):
            cells[launcher, fault].append(Outcome(**outcome))

    def run(launcher, fault):
        outcome = run_bare(fault) if launcher == "bare" else run_trial(launcher, fault)
        print(f"{launcher}, {fault}: {outcome}", flush=True)
        cells[launcher, fault].append(outcome)
        if options.results:
            with options.results.open("a") as results:
                results.write(json.dumps([launcher, fault, asdict(outcome)]) + "\n")

    faults = [fault for fault in FAULTS if options.faults in fault]
    wanted = [(launcher, fault) for fault in faults for launcher in LAUNCHERS]
    wanted = [cell for cell in wanted if applies(*cell)]
    wanted += [] if options.faults else [("bare", "srun"), ("bare", "sbatch")]
    due = [cell for n in range(options.runs) for cell in wanted if len(cells[cell]) <= n]
    due.sort(key=lambda cell: "node" not in cell[1])  # the longest first
    for quick, clusters in ((True, 1), (False, options.clusters)):
        mine = [cell for cell in due if cell[0] in options.only and is_quick(*cell) == quick]
        with ThreadPoolExecutor(clusters) as pool:
            for trial in [pool.submit(run, *cell) for cell in mine]:
                trial.result()
    report(cells, faults)


def report(cells, faults):
    for title, cell in (("Seconds", seconds), ("Steps lost", steps_lost), ("Reported", says)):
        print(f"\n| {title} | {' | '.join(LAUNCHERS)} |\n|---|{'---|' * len(LAUNCHERS)}")
        for fault in faults:
            row = (cell(cells[each, fault]) if applies(each, fault) else "" for each in LAUNCHERS)
            print(f"| {fault} | {' | '.join(row)} |")
    print(
        f"\nBare srun {seconds(cells['bare', 'srun'])}, sbatch {seconds(cells['bare', 'sbatch'])}"
    )
    for fault in FAULTS[2:4]:
        if free := [each.seconds_once_free for each in cells["cold", fault] if each.finished]:
            print(f"dunscaith once nodes are free, {fault}: {median(free):.1f}")


def seconds(outcomes):
    times = [each.seconds for each in outcomes if each.finished]
    share = "" if len(times) == len(outcomes) else f" ({len(times)} of {len(outcomes)})"
    return f"{median(times):.1f}{share}" if times else "-"


def steps_lost(outcomes):
    lost = [each.steps_lost for each in outcomes if each.finished]
    return f"{median(lost):g}" if lost else "-"


def says(outcomes):
    return ", ".join(dict.fromkeys(each.says for each in outcomes))


if __name__ == "__main__":
    main()
