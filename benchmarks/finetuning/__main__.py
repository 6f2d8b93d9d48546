"""Times `vlm` beside a peer on one GPU, from a model's folder and JPEG files, and writes results.json.

python -m benchmarks.finetuning [CASE ...] [key=value ...] [--together] [--only ours|peer] [--profile] [--tiny]

A case is WORKLOAD, WORKLOAD:METHOD or WORKLOAD:METHOD:PRECISION. Each key=value overrides our side's recipe, or for
predict is an option of the command, as in batch-size=128.
"""

import argparse
import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.finetuning.cases import CASES, Case
from benchmarks.finetuning.files import trial_in
from benchmarks.finetuning.sides import Side, one_by_one, together
from benchmarks.results import RESULTS, Result, save

NOT_KEPT = ("seconds", "tokens", "loss", "trained")
QUIET = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS", "UNSLOTH_DISABLE_STATISTICS")


def sides_of(arguments: argparse.Namespace) -> dict[Case, dict[str, Side]]:
    """Cases that differ only in our precision have one peer between them."""
    folder, peers, sides = arguments.folder.resolve(), {}, {}

    def side(name: str, module: str) -> Side:
        log = folder / "logs" / f"{re.sub(r'[^a-z0-9]', '-', name)}.log"
        return Side(name, f"{__package__}.{module}:measure", trial, log)

    for case in arguments.cases:
        trial = trial_in(folder, case, case.work.tiny() if arguments.tiny else case.work)
        trial = replace(trial, overrides=tuple(arguments.overrides), profile=arguments.profile)
        sides[case] = {}
        if arguments.only != "peer":
            module = "ours_predicting" if case.method == "predict" else "ours_training"
            sides[case]["ours"] = side(f"{case.name} ours", module)
        if arguments.only != "ours" and case.peer:
            name = f"{case.workload}:{case.method} {case.peer}"
            sides[case]["peer"] = peers.setdefault(name, side(name, f"with_{case.peer}"))
    return sides


def row_of(case: Case, ours: Result, peer: Result) -> Result:
    row = {key: getattr(case, key) for key in ("workload", "method", "precision", "peer")}
    row |= {key: value for key, value in ours.items() if key not in NOT_KEPT}
    return row | {f"peer_{key}": value for key, value in peer.items() if key not in NOT_KEPT}


def summary(case: Case, sides: dict[str, Side]) -> str:
    def describe(result: Result | None) -> str:
        if result is None:
            return "failed"
        planned = f" ({result['planned_gib']} planned)" if "planned_gib" in result else ""
        size = f", {result['micro_batch']} at a time" if "micro_batch" in result else ""
        retried = ", after running out of memory" * result.get("ran_out_of_memory", False)
        return f"{result['tokens_per_s']:,} tokens/s in {result['peak_gib']} GiB{planned}{size}{retried}"

    parts = [f"{case.peer if role == 'peer' else role} {describe(side.result)}" for role, side in sides.items()]
    if results := both_results(sides):
        ours, peer = results
        parts.append(f"ratio {ours['tokens_per_s'] / peer['tokens_per_s']:.2f}")
        if ours.get("trained") != peer.get("trained"):
            parts.append(f"we train {ours['trained']:,} weights, and the peer {peer['trained']:,}")
    return f"{case.name:24} {'; '.join(parts)}"


def both_results(sides: dict[str, Side]) -> list[Result] | None:
    results = [side.result for side in sides.values() if side.result]
    return results if len(results) == 2 else None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.finetuning", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = " ".join(case.name for case in CASES)
    add = parser.add_argument
    add("words", nargs="*", metavar="CASE|key=value", help=f"default: {names}")
    add("--together", action="store_true", help="start all sides at once, and time each while the others wait")
    add("--patience", type=float, default=180, metavar="SECONDS", help="the longest wait for sides to start")
    add("--turn", type=float, default=75, metavar="SECONDS", help="after which a side that is being timed is killed")
    add("--only", choices=("ours", "peer"), help="one side, which makes no row")
    add("--steps", type=int, help="ours that are timed, in place of the case's own number")
    add("--micro-batches", type=int, nargs="+", metavar="N", help="that the peer tries, in place of the case's own")
    add("--profile", action="store_true", help="also print the kernels and the idle share of one more step of ours")
    add("--tiny", action="store_true", help="tiny shapes, to try this on a CPU")
    add("--folder", type=Path, default=Path(tempfile.gettempdir(), "vlm-benchmark"), help="keeps models, samples, logs")
    add("--out", type=Path, help="default: benchmarks/results.json, but one in the folder with --tiny or overrides")
    arguments = parser.parse_intermixed_args()

    arguments.overrides = [word for word in arguments.words if "=" in word]
    named = set()
    for word in [word for word in arguments.words if "=" not in word]:
        if not (found := {case for case in CASES if f"{case.name}:".startswith(f"{word}:")}):
            parser.error(f"there is no case {word}; choose from {names}")
        named |= found
    if any(each is not None and each < 1 for each in (arguments.steps, *(arguments.micro_batches or ()))):
        parser.error("--steps and --micro-batches must be positive")
    arguments.cases = [
        case._replace(
            pace=case.pace._replace(timed=arguments.steps or case.pace.timed),
            micro_batches=tuple(arguments.micro_batches or case.micro_batches),
        )
        for case in CASES
        if case in named or not named
    ]
    if not arguments.tiny and not shutil.which("nvidia-smi"):  # asking torch would import it
        parser.error("this benchmark needs a GPU, or --tiny")
    if arguments.out is None:
        arguments.out = arguments.folder / RESULTS.name if arguments.tiny or arguments.overrides else RESULTS
    return arguments


def main() -> None:
    arguments = parse()
    os.environ |= dict.fromkeys(QUIET, "1")
    cases = sides_of(arguments)
    # Ours go first, since they need less of the memory that the waiting sides hold.
    sides = list(dict.fromkeys(own[role] for role in ("ours", "peer") for own in cases.values() if role in own))
    for side in (together if arguments.together else one_by_one)(sides, arguments.patience, arguments.turn):
        for case, own in cases.items():
            if side in own.values() and (results := both_results(own)):
                print(summary(case, own), flush=True)
                if not results[0].get("ran_out_of_memory"):  # the sides that waited were in its way
                    save([row_of(case, *results)], arguments.out)
    print("", *(summary(case, own) for case, own in cases.items() if own), sep="\n")
    raise SystemExit(not all(side.result for side in sides))


if __name__ == "__main__":
    main()
