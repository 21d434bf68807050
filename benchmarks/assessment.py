"""What `assess` says of drawn recipes, beside the test set, a held-out fifth and cleanlab."""

import argparse
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.utils.data import DataLoader

from benchmarks import drawn, models, recipes, rivals, runs
from benchmarks.wrong_labels import CROWDS, HEAD, HEAD_LABELS
from lightning_marglik import Assessment, MarginalLikelihoodTuner, assess
from lightning_marglik.errors import NonFiniteError


def _error(recipe: recipes.Recipe, outputs: Tensor, y: Tensor, wrong: float = 0.0) -> float:
    """On labels of which that share is changed at random, on average."""
    if recipe.likelihood == "gaussian":
        return rivals.loss(recipe, outputs, y) ** 0.5
    predicted = outputs > 0 if recipe.likelihood == "bernoulli" else outputs.argmax(1)
    error = (predicted != y).float().mean().item()
    return 1 - (1 - wrong) * (1 - error) - wrong * error / (drawn.CLASSES - 1)


def _precision(quality: Any, is_wrong: Tensor) -> float:
    """Average precision, if the labels of the lowest ``quality`` are taken for wrong ones."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(is_wrong, -quality))


def _is_wrong(case: drawn.Drawn, seed: int, data_dir: Path) -> Tensor:
    given = case.recipe.load(seed, data_dir).train.tensors[1]
    if case.name not in CROWDS:
        return torch.arange(len(given)) < round(case.wrong * len(given))
    return given != HEAD.load(seed, data_dir).train.tensors[1]


def _intervals(predicted: Any, y: Tensor) -> list[float]:
    """The NLL, and how many targets the 90% intervals cover."""
    covered = (predicted.cdf(y) - 0.5).abs() < 0.45
    return [-predicted.log_prob(y).mean().item(), covered.float().mean().item()]


def ours(case: drawn.Drawn, seed: int, data_dir: Path, is_tuned: bool) -> dict[str, Any]:
    recipe, (train, test) = case.recipe, case.recipe.load(seed, data_dir)
    tuners, start = [MarginalLikelihoodTuner()] * is_tuned, time.process_time()
    module = case.trained(seed, train, *tuners)
    middle, loader = time.process_time(), DataLoader(train, recipe.batch_size, shuffle=True)
    check: Assessment = (tuners[0].assess if tuners else assess)(module, loader)
    seconds = time.process_time() - middle
    outputs, y = models.outputs(module, test.tensors[0]), test.tensors[1]
    found = {"expected": check.error, "stderr": check.error_stderr, "doubts": check.doubts}
    found |= {"error": _error(recipe, outputs, y, case.wrong), "assessing": seconds}
    found |= {"epochs": seconds / (middle - start) * recipe.epochs, "share": check.wrong_share}
    if check.temperature:
        loss = partial(rivals.loss, recipe, outputs, y)
        found |= {
            "own": loss(),
            "nll": loss(check.temperature),
            "best": min(map(loss, rivals.TEMPERATURES)),
        }
    elif tuners:
        for key in "calibrated", "uncalibrated":
            posterior = tuners[0].posterior(module, loader, calibrate=key == "calibrated")
            found[key] = _intervals(posterior.predict(test.tensors[0]), y)
    if case.wrong:
        quality = check.out_of_sample.gather(1, train.tensors[1][:, None])[:, 0]
        found["precision"] = _precision(quality, _is_wrong(case, seed, data_dir))
    return found


def held_out(case: drawn.Drawn, seed: int, data_dir: Path) -> dict[str, Any]:
    """One plain run on 80%, with its best epoch and a temperature from the rest."""
    recipe, (train, test) = case.recipe, case.recipe.load(seed, data_dir)
    module, held, temperature = rivals.held_out(case, seed, train)
    new = models.outputs(module, test.tensors[0]), test.tensors[1]
    found = {"expected": _error(recipe, *held), "error": _error(recipe, *new, case.wrong)}
    if recipe.likelihood == "gaussian":
        found["calibrated"] = _intervals(Normal(new[0], found["expected"]), new[1])
    else:
        found["nll"] = rivals.loss(recipe, *new, temperature)
    return found


def by_cleanlab(case: drawn.Drawn, seed: int, data_dir: Path) -> dict[str, Any]:
    from cleanlab.rank import get_label_quality_scores

    train = case.recipe.load(seed, data_dir).train
    start, y = time.process_time(), train.tensors[1]
    probabilities = rivals.out_of_fold(case, seed, train)
    quality = get_label_quality_scores(y.numpy(), probabilities.numpy())
    cost = time.process_time() - start
    return {"precision": _precision(quality, _is_wrong(case, seed, data_dir)), "retraining": cost}


def _miss(found: dict[str, Any], is_relative: bool) -> float:
    return 100 * abs(found["expected"] - found["error"]) / (found["error"] if is_relative else 1)


def _row(name: str, results: list[tuple[dict[str, Any], dict[str, Any]]]) -> list[object]:
    own, theirs = zip(*results, strict=True)
    misses = ([_miss(x, name == "regression") for x in each] for each in (own, theirs))
    covered = statistics.fmean(abs(x["expected"] - x["error"]) < 2 * x["stderr"] for x in own)
    cells = [*(f"{statistics.fmean(x):.1f} ({max(x):.1f})" for x in misses), f"{covered:.0%}"]
    if "nll" in own[0]:
        for losses in [x["own"] for x in own], [x["nll"] for x in own], [x["nll"] for x in theirs]:
            ratios = (loss / x["best"] for loss, x in zip(losses, own, strict=True))
            cells.append(f"{statistics.geometric_mean(ratios):.3f}")
        cells.append(f"{max(x['nll'] / x['own'] for x in own):.3f}")
    costs = [x["epochs"] for x in own]
    cost = f"{statistics.median(costs):.1f} ({max(costs):.0f})"
    return [name, len(own), *cells, *[""] * (7 - len(cells)), cost]


def results_of(key: Any, seed: int, case: drawn.Drawn, args: argparse.Namespace) -> list[Any]:
    """Ours, the held-out fifth's and, if labels are wrong, cleanlab's."""
    methods = [
        ("assessed", partial(ours, is_tuned=bool(seed % 2) or case.group == "regression")),
        ("held-out", held_out),
        *[("cleanlab", by_cleanlab)] * bool(case.wrong),
    ]
    return [
        runs.remembered(args.results_dir, (name, key), partial(run, case, seed, args.data_dir))
        for name, run in methods
    ]


def by_people(args: argparse.Namespace) -> Iterator[list[str]]:
    """The search for CIFAR-10N's wrong labels, with a head on ResNet-18's features."""
    for crowd, wrong in zip(CROWDS, (0.09, 0.17, 0.4), strict=True):
        load = partial(drawn.by_people, "features", crowd, HEAD_LABELS)
        case = drawn.Drawn(crowd, replace(HEAD, load=load), HEAD.decay, wrong)
        own, _, theirs = results_of(crowd, 0, case, args)
        speed = theirs["retraining"] / own["assessing"]
        yield [crowd, *(f"{x['precision']:.2f}" for x in (own, theirs)), f"{speed:.0f}"]


def main() -> None:
    parser = runs.parser(__doc__)
    pretrained = {case.name: case for case in drawn.named() if case.recipe.is_pretrained}
    parser.add_argument("--pretrained", nargs="*", default=[], choices=pretrained)
    parser.set_defaults(seeds=range(6000, 6061))
    args = parser.parse_args()
    cases = [(seed, seed, drawn.draw(seed)) for seed in args.seeds]
    cases += [(name, 1, pretrained[name]) for name in args.pretrained]
    groups: dict[str, list[Any]] = {}
    searches = []
    for key, seed, case in cases:
        try:
            own, rival, *cleanlab = results_of(key, seed, case, args)
        except NonFiniteError:
            print(f"Left out, since its training diverged: {case.name}")
            continue
        names = [case.group, *["all classifiers"] * ("nll" in own)]
        if "nll" in own:
            names.append("augmented" if case.recipe.crops_and_flips else "not augmented")
        for name in names if key == seed else [key]:
            groups.setdefault(name, []).append((own, rival))
        searches += [(own, each, case.wrong) for each in cleanlab]
    header = ["", "Recipes", "Miss (worst)", "Held out", "Covered", "NLL: own", "Calibrated"]
    header += ["Held out", "Worst over own", "Epochs (worst)"]
    runs.print_table(header, (_row(name, groups[name]) for name in sorted(groups)))
    if searches:
        own, theirs = ([each[k]["precision"] for each in searches] for k in (0, 1))
        speed = statistics.median(b["retraining"] / a["assessing"] for a, b, _ in searches)
        print(
            f"\nAverage precision on {len(own)} recipes: {statistics.fmean(own):.3f}, and "
            f"cleanlab's {statistics.fmean(theirs):.3f}, at {speed:.0f} times the cost. The worst "
            f"difference is {min(a - b for a, b in zip(own, theirs, strict=True)):+.3f}. The share "
            f"is too high in {sum(a['share'] > wrong for a, _, wrong in searches)}."
        )
    for side, key in ((0, "uncalibrated"), (0, "calibrated"), (1, "calibrated")):
        if found := [pair[side][key] for pair in groups.get("regression", [])]:
            nll, covered = map(statistics.fmean, zip(*found, strict=True))
            print(
                f"{'Held out' if side else key}: NLL {nll:.2f}, 90% intervals cover {covered:.0%}."
            )
    clean = [own["share"] for own, _ in groups.get("clean labels", [])]
    print(f"On clean labels the shares above 3% are {[x for x in clean if x > 0.03]}.\n")
    runs.print_table(["Average precision", "assess", "cleanlab", "Its cost"], by_people(args))


if __name__ == "__main__":
    main()
