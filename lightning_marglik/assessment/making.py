"""Read each example once, predict it without its label, and put the findings in its place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.assessment import scores
from lightning_marglik.assessment.result import Assessment
from lightning_marglik.assessment.table import Table, read_table
from lightning_marglik.cross_validation.confusion import best_temperature, confusion_in
from lightning_marglik.cross_validation.refit import stand_in
from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import normal_like
from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.estimators import Auto
from lightning_marglik.finished import Finished, Initial
from lightning_marglik.laplace import last_weight
from lightning_marglik.likelihoods import Bernoulli, Heteroscedastic
from lightning_marglik.likelihoods.classes import OverClasses
from lightning_marglik.priors import layer_of
from lightning_marglik.ranks import Ranks
from lightning_marglik.term import Term

_FEW = 100
_MOST_SHORTFALL = 0.1  # Nats for each example.


@torch.inference_mode(False)
def assess(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    likelihood: str | nn.Module | None = None,
    initial: Initial | None = None,
    seed: int = 0,
) -> Assessment:
    """Say what a validation set would, for a model that was trained with no tuner.

    Args:
        model: Any trained module. It is left as it was.
        loader: The data that it was trained on, best without random augmentation. Each example is
            read once. Beyond 10,000 a sample is taken.
        likelihood: A name, a torch loss or a ``Likelihood``, of what ``forward`` returns. By
            default the loss is read from ``training_step``.
        initial: The model or its ``state_dict`` before training, if it was pretrained.
        seed: For the folds, the stand-in's weights and the sample.

    Example:
        >>> x = torch.randn(200, 2)
        >>> model = nn.Linear(2, 2, bias=False).requires_grad_()
        >>> model.weight.data = 9 * torch.eye(2)
        >>> assess(model, [(x, x.argmax(1))], likelihood="categorical").error < 0.05
        True
    """
    return assessed(Finished.untuned(model, likelihood, seed=seed), loader, initial, lambda: None)


def assessed(
    run: Finished, loader: Iterable[Any], initial: Initial | None, tick: Callable[[], object]
) -> Assessment:
    """Of a finished run. ``tick`` is called after each batch."""
    return of_table(run, read_table(run, loader, tick), initial, tick)


def of_table(
    run: Finished, table: Table, initial: Initial | None, tick: Callable[[], object]
) -> Assessment:
    """The same, for data that have been read."""
    objective = run.objective
    sample = Sample(table.batches, Ranks(objective.device), None, run.seed, tick=tick)
    origin = run.began(initial)
    with stand_in(objective, run.moved, origin, sample, Auto().max_memory) as copy:
        table.require_rows(copy.outputs.rows if copy.outputs.is_table else 0)
        refit = copy.fitted(0, 1, is_searched=True)
    found = copy.outputs.own, refit.outside, refit.inside, refit.best
    outputs = scores.Versions(*(copy.outputs.table(each).float().cpu() for each in found))
    if not all(each.isfinite().all() for each in outputs):
        raise NonFiniteError("The model's outputs, or its stand-in's, are not finite.")
    ranks = [ndim for name in run.moved if (ndim := objective.parameters[name].ndim) > 1]
    is_fine_tuned = bool(origin.weights) and len(ranks) > 2
    doubts = _doubts(table, refit.shortfall, is_fine_tuned or max(ranks, default=0) > 2)
    terms = copy.outputs.terms
    if not isinstance(terms[0].likelihood, OverClasses | Bernoulli):
        return _of_values(table, terms, outputs, doubts)
    return replace(_of_labels(table, terms, outputs, doubts), last_layer=_last_layer(run, sample))


def _of_values(
    table: Table, terms: Sequence[Term], outputs: scores.Versions, doubts: list[str]
) -> Assessment:
    targets, counted = _targets(terms, lambda term: term.target)
    if isinstance(terms[0].likelihood, Heteroscedastic):
        outputs = scores.Versions(*(x.view(*targets.shape, 2)[..., 0] for x in outputs))
    expected = scores.of_values(scores.Versions(*(x[counted] for x in outputs)), targets[counted])
    return Assessment(
        *_for_each_example(expected, counted),
        out_of_sample=table.placed(outputs.best),
        targets=table.placed(targets.where(counted, torch.nan)),
        n_examples=len(targets),
        doubts=doubts,
        target_spread=targets[counted].std().item(),
    )


def _of_labels(
    table: Table, terms: Sequence[Term], outputs: scores.Versions, doubts: list[str]
) -> Assessment:
    """A binary label counts as one of two classes, so that all have the shape of ``labels``."""
    if isinstance(terms[0].likelihood, Bernoulli):
        targets, counted = _targets(terms, lambda term: term.target > 0.5)
        outputs = scores.Versions(*(torch.stack([0 * x, x], -1) for x in outputs))
    else:
        targets, counted = _targets(terms, _classes)
        outputs = scores.Versions(*(x[:, None] for x in outputs))
    observed, labels = scores.Versions(*(x[counted] for x in outputs)), targets[counted].long()
    observed = scores.to_scale(observed)
    expected, confusion = scores.of_labels(observed, labels), confusion_in(observed.best, labels)
    left_out = (outputs.best / best_temperature(observed.best, labels)).softmax(-1)
    true = (outputs.best / confusion.temperature).softmax(-1)
    true[counted] = confusion.true_labels(observed.best, labels)
    credence = torch.ones_like(targets)
    credence[counted] = true[counted].gather(1, labels[:, None])[:, 0]
    lowest, order = credence.amin(1).sort(stable=True)
    if (observed.best.argmax(1) != labels).float().mean() > 0.6:
        doubts = [
            *doubts,
            "most left-out predictions miss, so hard examples pass for wrong labels.",
        ]

    def columns(probabilities: Tensor) -> Tensor:
        return table.placed(probabilities[..., 1] if targets.shape[1] > 1 else probabilities[:, 0])

    return Assessment(
        *_for_each_example(expected, counted),
        out_of_sample=columns(left_out),
        targets=table.placed(targets.where(counted, torch.nan).squeeze(1)),
        n_examples=len(targets),
        doubts=doubts,
        temperature=scores.temperature_of(observed, labels),
        wrong_share=confusion.least_share,
        label_probabilities=columns(true),
        suspects=table.indices[order[lowest < 0.5]].tolist(),
    )


def _classes(term: Any) -> Tensor:
    return term.likelihood.read(term.output, term.target)[1].hardened().classes


def _targets(terms: Sequence[Term], read: Callable[[Term], Tensor]) -> tuple[Tensor, Tensor]:
    """A row for each example, and which of its entries the loss does not ignore."""
    masses = (term.weighted(term.likelihood.masses(term.output, term.target)) for term in terms)
    targets, counted = (
        torch.cat([x.reshape(len(x), -1).float().cpu() for x in each])
        for each in (map(read, terms), masses)
    )
    if counted.count_nonzero() < 2:
        raise SetupError("The loader must hold at least 2 labels that the loss does not ignore.")
    return targets, (counted > 0).expand_as(targets)


def _for_each_example(expected: scores.Expected, counted: Tensor) -> scores.Expected:
    each = counted.sum().item() / counted.any(1).sum().item()
    return expected._replace(
        log_likelihood=each * expected.log_likelihood,
        log_likelihood_stderr=each * expected.log_likelihood_stderr,
    )


def _doubts(table: Table, shortfall: float, learns_features: bool) -> list[str]:
    rows = len(table.indices)
    reasons = {
        f"{rows} examples are too few for more than a rough estimate.": rows < _FEW,
        "the stand-in could not fit the data as the network does, so its figures may be far off.": (
            shortfall > _MOST_SHORTFALL * rows
        ),
        "this network trains convolutions or pretrained layers, and its stand-in learns no "
        "features. The error is probably too high, even beyond its bars.": learns_features,
        "the loader or a transfer hook augments at random, so the error is that on augmented "
        "inputs, which can be far higher. Assess without augmentation.": table.is_augmented,
        f"only {rows:,} examples were assessed. The error is that of a network trained on so few, "
        "which is higher, and the suspects are among them.": table.is_sampled,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _last_layer(run: Finished, sample: Sample) -> dict[str, Tensor]:
    """Logits are proportional to some weights if they equal their slope along those (Euler)."""
    with guarded(run.objective, run.moved, sample.ranks) as weights, torch.enable_grad():
        (term,) = sample.run(run.objective, 0)
        probe = normal_like(term.output.shape, term.output, seed=0)
        probe = probe * (term.output.detach().abs() < 99)  # Others may be masked.
        if isinstance(term.likelihood, OverClasses):  # The step may have taken a `log_softmax`.
            probe = (probe - probe.sum(-1, True) / (probe != 0).sum(-1, True)).where(probe != 0, 0)
        parts = probe * term.output.where(probe != 0, 0)
        last = layer_of(last_weight(term.output, weights) or "")
        layer: Mapping[str, Tensor] = {n: w for n, w in weights.items() if layer_of(n) == last}
        slopes = torch.autograd.grad(parts.sum(), [*layer.values()], materialize_grads=True)
        along = sum((slope * w).sum() for slope, w in zip(slopes, layer.values(), strict=True))
        is_proportional = (along - parts.sum()).abs() < 1e-3 * parts.norm()
    real = run.objective.parameters
    return {n: real[n].detach().to("cpu", copy=True) for n in layer} if is_proportional else {}
