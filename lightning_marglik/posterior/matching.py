"""Find out which of ``forward``'s results a likelihood is of, and in which units they are.

They need not be what the loss took: ``forward`` may add a sigmoid or undo the targets' scaling, and
the step may divide its logits. So both are differentiated in the output of their last layer.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.curvature.autograd.operations import operation
from lightning_marglik.curvature.survey import is_live
from lightning_marglik.devices import normal_like
from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.laplace import last_weight
from lightning_marglik.objective import Objective
from lightning_marglik.posterior.inputs import Forward, outputs_in, picked, results_of
from lightning_marglik.posterior.targets import described, is_over_labels
from lightning_marglik.reading.interception import intercept
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term
from lightning_marglik.trees import map_tensors

_LINKS = {
    "categorical": ["log"],
    "bernoulli": ["logit"],
    "poisson": ["log", "exp"],
    "heteroscedastic": ["pairs"],
}
_FIRST, _PAIR = {"picks": [0], "link": "identity"}, {"picks": [0, 1], "link": "variance"}
_SPREAD = 0.02  # Of the ratios between two slopes, up to which they count as one number.
_HOW = (
    "Say how to predict, as with `forward=lambda model, x: model.head(model.body(x))`. That must "
    "return what the loss takes: logits, means, or a pair of means and variances."
)


class Match(NamedTuple):
    """How ``forward`` stands to one of the objective's terms.

    Attributes:
        term: Its index.
        described: The term's likelihood, in plain values.
        scale: How many of the result's units make one of the term's: a number, or one per output.
        target: What to add to those for `forward`'s result.
    """

    term: int
    described: dict[str, Any]
    scale: Tensor
    target: dict[str, Any]


def matched(
    objective: Objective,
    weights: Mapping[str, Tensor],
    step: Snapshot,
    batch: Snapshot,
    forward: Forward | None,
) -> Match:
    """Inside ``guarded``, from one ``batch`` and its ``step``, which is its tape or the same."""
    model, calls = objective.model, dict[nn.Module, Any]()

    def note(module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module is model or not calls:
            calls.setdefault(module, map_tensors(lambda x: x.detach().clone(), (args, kwargs)))
        return method(*args, **kwargs)

    with ExitStack() as stack, torch.enable_grad():
        for module in model.modules():
            if any(True for _ in module.parameters()):
                intercept(stack, module, "forward", partial(note, module))
        terms = objective.terms(step)
    for module in model.modules():
        module.training = False
    targets = {i: x for i, term in enumerate(terms) if is_live(term) and (x := described(term))}
    if not targets:
        raise SetupError(f"There is no predictive for {type(terms[0].likelihood).__name__}.")
    fault = "does not run on training's inputs"
    with torch.enable_grad():
        for results in _results(model, forward, [*calls.values()][::-1], batch):
            fault = "returns nothing that is seen to be what the loss takes"
            found = [_best(i, terms[i], x, results, weights) for i, x in targets.items()]
            if matches := [match for match in found if match]:
                equals = [
                    m for m in matches if terms[m.term].weight == terms[matches[0].term].weight
                ]
                if any(match.target != matches[0].target for match in equals):
                    raise SetupError(f"`forward` returns the outputs of equal losses. {_HOW}")
                return matches[0]
    if forward:  # It may take other inputs than training's, or decode step by step.
        index, target = next(iter(targets.items()))
        is_pair = target["kind"] == "heteroscedastic"
        return Match(index, target, torch.ones(()), _PAIR if is_pair else _FIRST)
    raise SetupError(f"{type(model).__name__}'s `forward` {fault}. {_HOW}")


def _results(
    model: nn.Module, forward: Forward | None, calls: list[Any], batch: Snapshot
) -> Iterator[Any]:
    """Of ``forward`` on what the step gave the network, and then on parts of the batch."""
    given = batch.restored(model)
    parts = [*given.values()] if isinstance(given, Mapping) else given
    parts = parts if isinstance(parts, list | tuple) else []
    guesses = [*(parts[: n + 1] for n in range(len(parts))), *([x] for x in (*parts[1:], given))]
    runs = [partial(results_of, model, forward, *args, **kwargs) for args, kwargs in calls]
    runs += [partial(results_of, model, forward, *args) for args in guesses]
    for run in runs:
        with suppress(SetupError):
            with blamed(Exception, SetupError):  # A wrong guess may fail in any way.
                results = run()
            yield results


def _best(
    index: int, term: Term, target: dict[str, Any], results: Any, weights: Mapping[str, Tensor]
) -> Match | None:
    """The result, and the link from it, whose slopes are most nearly a multiple of the term's."""
    count = len(outputs_in(results))
    kind, dim = target["kind"], target.get("class_dim")
    links = ["identity", *_LINKS.get(kind, ())]
    options: list[dict[str, Any]] = [
        {"picks": [i], "link": link} for i in range(count) for link in links
    ]
    options += [_PAIR] * (kind == "heteroscedastic" and count > 1)
    options = [x | {"class_dim": at} for x in options for at in (dim, -1, 1)] if dim else options
    found = []
    for option in options:
        with suppress(RuntimeError, IndexError, ValueError):  # It has another shape or layer.
            output = picked(results, option)
            parts = _parts(kind, term.output, dim), _parts(kind, output, option.get("class_dim"))
            ratios = [_ratio(*pair, weights) for pair in zip(*parts, strict=True)]
            spread, scale = max(spread for spread, _ in ratios), ratios[-1][1]
            is_scalable = kind not in ("poisson", "heteroscedastic")
            is_usable = (scale > 0).all() if is_over_labels(target) else is_scalable
            is_alike = not dim or output.shape[option["class_dim"]] == term.output.shape[dim]
            if is_alike and spread < _SPREAD and (is_usable or (scale - 1).abs().max() < _SPREAD):
                shape = {"ndim": output.ndim, "is_flat": output.ndim < min(3, term.output.ndim)}
                found.append((round(spread, 4), Match(index, target, scale.abs(), option | shape)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _parts(kind: str, output: Tensor, class_dim: int | None) -> list[Tensor]:
    """What is differentiated. Over classes it is a contrast, which a softmax leaves as it is."""
    if class_dim is None:
        return [output[..., 0], output[..., 1]] if kind == "heteroscedastic" else [output]
    contrast = normal_like((output.shape[class_dim],), output, seed=0)
    return [output.movedim(class_dim, -1) * (contrast - contrast.mean())]


def _ratio(own: Tensor, output: Tensor, weights: Mapping[str, Tensor]) -> tuple[float, Tensor]:
    """How far most slopes of ``output`` are from a multiple of those of ``own``, and that multiple.

    It is one number, or one for each output.
    """
    gradients = torch.autograd.grad(own.sum(), [*weights.values()], None, True, allow_unused=True)
    used = {
        n: weights[n] for n, g in zip(weights, gradients, strict=True) if g is not None and g.any()
    }
    weight = weights[last_weight(own, used or weights) or ""]
    usual, slopes = _slopes(own, weight), _slopes(output, weight)
    if not slopes.any(0).equal(usual.any(0)):  # It lacks some of the outputs, or has others too.
        return torch.inf, slopes
    if own.any() and torch.isin(own, output).all():  # The loss takes some of its rows.
        return 0.0, output.new_ones(())
    if own.numel() != output.numel():  # A mean over several rows is no change of units.
        usual, slopes = (
            x * max(1, x.count_nonzero().item() / y.numel())
            for x, y in ((usual, own), (slopes, output))
        )
    if usual.shape != slopes.shape:
        usual = usual.where(usual != 0, torch.nan).nanmedian(0).values
    ratios = (slopes / usual).where((usual != 0) & (slopes != 0), torch.nan)
    scale = ratios.nanmedian()
    if output.shape[-1:] == ratios.shape[1:] and ((ratios / scale - 1).abs() > _SPREAD).any():
        scale = ratios.nanmedian(0).values
    return (ratios / scale - 1).abs().nanmedian(0).values.nan_to_num().max().item(), scale


def _slopes(output: Tensor, weight: Tensor) -> Tensor:
    """The gradient of the outputs' sum at the layer that has ``weight``, as rows of channels."""
    graph = Graph([output])
    edges = []
    for node, _, _ in reversed(graph.uses(weight)):
        while operation(node).prepares and not operation(node).rules and graph.consumers[node]:
            node = graph.consumers[node][-1][0]
        edges.append(GradientEdge(node, 0))
    slopes = max(torch.autograd.grad(output.sum(), edges, retain_graph=True), key=Tensor.any)
    return slopes.movedim(1, -1).flatten(0, -2) if slopes.ndim > 1 else slopes.reshape(-1, 1)
