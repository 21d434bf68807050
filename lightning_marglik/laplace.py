"""Measuring: from a model, a sample of batches and a prior to the evidence.

The tuner, ``log_evidence`` and the posterior all come through here. What is reported is the
estimator's own best value. Every lean toward more or less decay belongs in ``tuning/``.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.curvature.autograd.layers import InputShape, input_shapes
from lightning_marglik.curvature.autograd.scale import scale_free
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import NonFiniteError, numerical_failures
from lightning_marglik.estimators import LogDet, LogDetEstimator
from lightning_marglik.estimators.reuse import Earlier
from lightning_marglik.evidence import Evidence
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Patterns, Precision, Prior, layer_of, matching


@dataclass(frozen=True)
class Measurement:
    """The evidence on one sample, and the parts of it that a decision needs.

    Attributes:
        evidence: The summary for users.
        log_det: The estimator's result, scaled to the whole data set.
        survey: The sample's size, and the weights that it used.
        squares: ``‖θ - mean‖²`` for each of those weights.
        input_squares: Each input's own, for the weights that have ratios.
        values: The declared hyperparameters at which it was taken.
        fit_slopes: The log likelihood's gradient in them.
        fit_gradient: The log likelihood's gradient in those of the likelihoods, with some at other
            values. It works for as long as the curvature that was measured is open.
        estimate: What a later measurement can reuse, unless this one has reused an earlier one.
    """

    evidence: Evidence
    log_det: LogDet
    survey: Survey
    squares: dict[str, Tensor]
    input_squares: dict[str, Tensor]
    values: dict[str, Tensor]
    fit_slopes: dict[str, Tensor]
    fit_gradient: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
    estimate: Earlier | None


class Laplace:
    """The Laplace approximation for one model, over the weights of a subset.

    Args:
        objective: The model, and how to turn its batches into terms.
        subset: ``"all"``, ``"last_layer"``, or parameter-name patterns.
        trainable: The weights among which to look for the last layer.
        sample: Its first batch shows which layer that is.

    Attributes:
        subset: The names of the weights in the subset, frozen ones included.
    """

    def __init__(
        self, objective: Objective, subset: Patterns, trainable: Collection[str], sample: Sample
    ) -> None:
        self.objective = objective
        self.subset = list(objective.parameters)
        self._choices: dict[Hashable, LogDetEstimator] = {}
        if subset == "last_layer":
            self.subset = self.last_layer(sample, trainable)
        elif subset != "all":
            self.subset = matching(self.subset, subset)

    def last_layer(self, sample: Sample, trainable: Collection[str]) -> list[str]:
        """The subset's weights in the layer that each term applies last."""
        with self.open(replace(sample, batches=sample.batches[:1]), trainable) as curvature:
            last = [
                last_weight(term.output, curvature.weights) for term in curvature.passes.first()
            ]
            layers = {
                _module_of(name) for rank in sample.ranks.gather(last) for name in rank if name
            }
        return [name for name in self.subset if _module_of(name) in layers]

    @contextmanager
    def open(
        self, sample: Sample, names: Collection[str], *, is_skippable: bool = False
    ) -> Iterator[Curvature]:
        """The curvature in those of ``names`` that are in the subset. It leaves no trace.

        If ``is_skippable``, any numerical failure on any rank is a ``NonFiniteError`` on all.
        """
        wanted = set(names)
        chosen = [name for name in self.subset if name in wanted]
        with (
            guarded(self.objective, chosen, sample.ranks) as weights,
            numerical_failures() if is_skippable else nullcontext(),
        ):
            yield Curvature(self.objective, weights, sample)

    def choose(self, curvature: Curvature, estimator: LogDetEstimator) -> LogDetEstimator:
        """The estimator that does the work. Planning takes passes, so it is done once per size."""
        batches = curvature.sample.batches
        numbers = sum(batch.size for batch in batches)
        shares = curvature.ranks.gather((len(batches).bit_length(), numbers.bit_length()))
        problem = (id(estimator), *curvature.weights, *shares, curvature.sample.n_data)
        if problem not in self._choices:
            self._choices[problem] = estimator.prepare(curvature).estimator
        return self._choices[problem]

    def measure(
        self,
        curvature: Curvature,
        prior: Prior,
        estimator: LogDetEstimator,
        earlier: Earlier | None = None,
    ) -> Measurement:
        """Estimate the evidence, with an ``earlier`` log determinant if that can serve."""
        estimator = self.choose(curvature, estimator)
        log_det, estimate = _log_det(curvature, prior.precision, estimator, earlier)
        survey = curvature.survey()
        offsets, ratios = prior.offsets(curvature.weights), prior.precision.ratios
        by_input = {
            n: x.square().sum_to_size(ratios[n].shape) for n, x in offsets.items() if n in ratios
        }
        squares = {name: x.square().sum() for name, x in offsets.items()}
        further = {name: (ratios[name] - 1) * x for name, x in by_input.items()}
        precision = prior.precision.values
        norms = prior.precision.per_group(
            {n: x + further[n].sum() if n in further else x for n, x in squares.items()}
        )
        value = survey.log_likelihood - (precision @ norms + log_det.value).item() / 2

        groups = prior.groups(curvature.weights)
        prior_slopes = (log_det.effective_parameters / precision - norms) / 2
        gradient = {name: prior_slopes[index] for name, index in groups.items()}
        gradient |= (fit_slopes := curvature.fit_gradient())
        gradient |= {name: gradient.get(name, 0) - g / 2 for name, g in log_det.gradient.items()}
        sums = torch.stack([slope.sum() for slope in gradient.values()])
        if not (math.isfinite(value) and sums.isfinite().all()):
            raise NonFiniteError("The evidence or its gradient is not finite.")

        counts = log_det.effective_parameters.tolist()
        # `Exact`, `SLQ` and `Chebyshev` aim at one number. Each other estimator has its own.
        aim = f"exact {estimator.curvature}" if estimator.sees_rank else estimator.name
        evidence = Evidence(
            value=value,
            log_likelihood=survey.log_likelihood,
            log_det=log_det.value,
            effective_parameters=sum(counts),
            stderr=log_det.stderr,
            effective_parameters_stderr=log_det.effective_parameters_stderr,
            by_group={name: counts[index] for name, index in groups.items()},
            gradient=gradient,
            n_data=survey.n_data,
            n_examples=survey.n_examples,
            n_weights=curvature.n_weights,
            scaling=estimate.scaling,
            estimator=estimator.name + ", carried over" * (estimate is earlier),
            quantity=f"{aim}, temperature {self.objective.temperature:g}",
            products=log_det.products,
            converged=log_det.converged,
            negative_eigenvalues=log_det.negative_eigenvalues,
            is_upper_estimate=estimator.errs_high,
            fallbacks=log_det.fallbacks,
        )
        values = {name: leaf.clone() for name, leaf in curvature.hyperparameters.items()}
        return Measurement(
            evidence,
            log_det,
            survey,
            squares,
            by_input,
            values,
            fit_slopes,
            curvature.fit_gradient,
            None if estimate is earlier else estimate,
        )

    def offsets(self, sample: Sample, trainable: Collection[str]) -> list[str]:
        """The output biases, if the targets have a large mean.

        In a prior around zero they would outweigh all other weights, and leave those with no decay.
        """
        with self.open(sample, trainable) as curvature:
            terms = curvature.passes.first()
            is_far = any(term.likelihood.is_far_from_zero(term.target) for term in terms)
            is_far = sample.ranks.agree(is_far) and len(curvature.weights) > 1
        names = self.last_layer(sample, trainable) if is_far else []
        return [name for name in names if name.endswith("bias")]

    def input_shapes(self, sample: Sample) -> dict[str, InputShape]:
        """Of the subset's layers whose inputs can have a precision each, frozen ones included."""
        with self.open(sample, self.objective.floating) as curvature:
            found = [input_shapes(b.sites) for b in curvature.first_batch("ggn")]
            return {n: s for rank in sample.ranks.gather(found) for x in rank for n, s in x.items()}

    def scale_free_layers(self, sample: Sample) -> list[list[str]]:
        """The subset's layers that feed a normalisation, frozen ones included."""
        with self.open(sample, self.objective.floating) as curvature:
            batches = curvature.first_batch("ggn")
            layers = [x for batch in batches for x in scale_free(batch.term.output, batch.sites)]
            return list({x[0]: x for rank in sample.ranks.gather(layers) for x in rank}.values())


def last_weight(output: Tensor, weights: Mapping[str, Tensor]) -> str | None:
    """The matrix that is applied last on the way to ``output``, wherever it was declared."""
    graph = Graph([output])
    distance = graph.distances()
    ranked = [
        (weight.ndim < 2, distance[node], name)
        for name, weight in weights.items()
        for node, _, _ in graph.uses(weight)
    ]
    return min(ranked)[-1] if ranked else None


def last_matrix(curvature: Curvature) -> str | None:
    """The one that the leading term applies last, on the first rank that has the term."""
    own = [last_weight(term.output, curvature.weights) for term in curvature.passes.first()[:1]]
    return next((name for rank in curvature.ranks.gather(own) for name in rank if name), None)


def _module_of(name: str) -> str:
    return layer_of(name) if "." in name else ""


def _log_det(
    curvature: Curvature, precision: Precision, estimator: LogDetEstimator, earlier: Earlier | None
) -> tuple[LogDet, Earlier]:
    """The result, and the estimate that it rests on. One that owes a gradient is always new."""
    with torch.enable_grad():
        factor = _common_factor(curvature) if estimator.curvature in ("ggn", "fisher") else None
    summed = curvature if factor is None else curvature.without_hyperparameters()
    strengths = precision.values / (1 if factor is None else factor.item())
    is_plain = not (summed.hyperparameters or precision.ratios)
    if earlier and is_plain and earlier.n_weights == curvature.n_weights:
        result, estimate = earlier.at(strengths), earlier
    else:
        result, scaling = _scaled_up(summed, precision, estimator)
        found = result.value, result.effective_parameters.tolist(), result.fallbacks, scaling
        estimate = Earlier(curvature.n_weights, strengths.tolist(), *found)
    if factor is None:
        return result, estimate
    leaves = curvature.hyperparameters
    weight = (result.count / factor).detach()
    slopes = torch.autograd.grad(factor, [*leaves.values()], weight, materialize_grads=True)
    return replace(result, gradient=dict(zip(leaves, slopes, strict=True))), estimate


def _common_factor(curvature: Curvature) -> Tensor | None:
    """What all of ``G`` is proportional to, such as ``1 / σ²``, if nothing else in it is tuned."""
    objective = curvature.objective
    if (factor := objective.common_factor()) is None or not factor.requires_grad:
        return None
    survey = curvature.survey()
    is_shared = all(t.likelihood is objective.likelihood for terms in survey.terms for t in terms)
    return factor if all(curvature.ranks.gather(is_shared)) and not survey.inner else None


def _scaled_up(
    curvature: Curvature, precision: Precision, estimator: LogDetEstimator
) -> tuple[LogDet, str | None]:
    """Let a sample stand for the data set, and say what was scaled.

    Scaling ``G`` is right once the sample has found every direction that matters, and too low
    before. Scaling the sample's own log determinant is right while each example adds new
    directions, and too high after.
    """
    result = estimator.estimate(curvature, precision)
    survey = curvature.survey()
    if survey.n_examples >= survey.n_data:
        return result, None
    growth = survey.n_data / survey.n_examples
    observations = survey.n_observations / growth
    saturated = curvature.ranks.agree(result.count > observations / 2)
    if not (estimator.sees_rank and saturated and growth > 1.1):
        return result, "curvature"
    unscaled = estimator.estimate(curvature, replace(precision, values=precision.values * growth))
    return replace(unscaled.times(growth), products=unscaled.products + result.products), "log_det"
