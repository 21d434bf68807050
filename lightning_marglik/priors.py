"""The Gaussian prior: which weights it covers, and which of them share a precision."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import clean_name, widest_float

Patterns = str | Sequence[str]
"""Names of parameters or of modules, in which ``*`` stands for any text."""

Grouping = str | Mapping[str, Patterns]
"""``"scalar"``, ``"layerwise"``, ``"tensorwise"``, or patterns by group name."""

PRIORS = ("scalar", "layerwise", "tensorwise", "inputwise", "unitwise", "fixed")
BY_INPUT = ("inputwise", "unitwise")


@dataclass(frozen=True)
class Precision:
    """The prior's precision ``Λ``. ``precision[name]`` is one weight tensor's.

    That is a scalar, unless each of the layer's inputs has its own: then it broadcasts to it.

    Attributes:
        values: One for each group.
        group_of: The index of each weight's group.
        ratios: For such weights, each input's precision over the group's.
    """

    values: Tensor
    group_of: Mapping[str, int]
    ratios: Mapping[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        value = self.of_group(name)
        return value * self.ratios[name] if name in self.ratios else value

    def of_group(self, name: str) -> Tensor:
        """The value of a weight's group."""
        return self.values[self.group_of[name]]

    def is_shared(self, *names: str) -> bool:
        """Whether these weights are in one group."""
        return len({self.group_of[name] for name in names}) == 1

    def per_element(self, weights: Mapping[str, Tensor]) -> Tensor:
        """The diagonal of ``Λ``, for these weights flattened and joined."""
        return torch.cat([self[name].expand(w.shape).flatten() for name, w in weights.items()])

    def per_group(self, values: Mapping[str, Tensor]) -> Tensor:
        """Sum the elements of a tensor for each weight within its group."""
        index = torch.tensor([self.group_of[name] for name in values], device=self.values.device)
        stacked = torch.stack([value.sum() for value in values.values()]).to(self.values)
        return torch.zeros_like(self.values).index_add(0, index, stacked)


@dataclass(frozen=True)
class Prior:
    """``N(mean, 1 / precision)`` on each weight, with one precision per group.

    Attributes:
        names: Each group's name as a hyperparameter.
        precision: The groups' values.
        mean: Each parameter's mean, or nothing if it is zero.
    """

    names: list[str]
    precision: Precision
    mean: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def over(cls, labels: Mapping[str, str], device: torch.device) -> "Prior":
        """A precision of 1, with a group for each distinct label that the weights have."""
        index = {label: i for i, label in enumerate(dict.fromkeys(labels.values()))}
        ones = torch.ones(len(index), dtype=widest_float(device), device=device)
        return cls(
            [f"prior_precision/{label}".rstrip("/") for label in index],
            Precision(ones, {name: index[label] for name, label in labels.items()}),
        )

    def groups(self, weights: Collection[str]) -> dict[str, int]:
        """The name and index of each group that holds one of ``weights``."""
        indices = sorted({self.precision.group_of[name] for name in weights})
        return {self.names[index]: index for index in indices}

    def at(
        self, precision: float | Tensor | Mapping[str, float | Tensor], weights: Collection[str]
    ) -> "Prior":
        """The prior with one precision, or each its own by name, for the groups of ``weights``."""
        values = self.precision.values.clone()
        for name, index in self.groups(weights).items():
            value = precision
            if isinstance(value, Mapping):
                label = name.removeprefix("prior_precision/")
                if name not in value and label not in value:
                    raise SetupError(f"`prior_precision` has no value for the group {label!r}.")
                value = value[name if name in value else label]
            if not 0 < value < math.inf:
                raise SetupError(f"`prior_precision` must be above 0 and finite, got {value}.")
            values[index] = value
        return self.with_values(values)

    def with_values(self, values: Tensor) -> "Prior":
        """The prior with these precisions, one for each group."""
        return replace(self, precision=replace(self.precision, values=values))

    def with_ratios(self, ratios: Mapping[str, Tensor]) -> "Prior":
        """The prior with these multiples of the precisions for some weights' inputs."""
        ratios = {name: ratio.to(self.precision.values) for name, ratio in ratios.items()}
        return replace(self, precision=replace(self.precision, ratios=ratios))

    def offsets(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each weight's difference from its mean."""
        return {name: w - self.mean[name] if self.mean else w for name, w in weights.items()}


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The model's parameters. A tied one appears once, under its first name."""
    return {clean_name(name): parameter for name, parameter in model.named_parameters()}


def layer_of(name: str) -> str:
    """The module that holds a parameter, or the parameter's own name at the top level."""
    return re.sub(r"\.(parametrizations\..*|[^.]*)$", "", name)


def matching(names: Collection[str], patterns: Patterns) -> list[str]:
    """The names that any pattern matches. Each pattern must match something."""
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not hits:
            raise SetupError(f"{pattern!r} matches none of the parameters {list(names)}.")
        matched |= hits
    return [name for name in names if name in matched]


def unknown_prior(prior: object) -> SetupError:
    """The error for a ``prior=`` that is none of the choices."""
    return SetupError(
        f"`prior` must be one of {PRIORS} or a dict of parameter-name patterns by group name, "
        f"got {prior!r}."
    )


def group_labels(parameters: Collection[str], grouping: Grouping) -> dict[str, str]:
    """The name of each parameter's group. The first group that matches takes a parameter."""
    if grouping in ("scalar", *BY_INPUT):
        return dict.fromkeys(parameters, "")
    if grouping == "layerwise":
        return {name: layer_of(name) for name in parameters}
    if grouping == "tensorwise":
        return {name: name for name in parameters}
    if not isinstance(grouping, Mapping):
        raise unknown_prior(grouping)
    labels: dict[str, str] = {}
    for label, patterns in grouping.items():
        labels = dict.fromkeys(matching(parameters, patterns), label) | labels
    return {name: labels.get(name, "other") for name in parameters}


def looks_trained(weight: Tensor) -> bool:
    """Whether a matrix's rows are more alike than independent random numbers make them."""
    if weight.ndim < 2 or not weight.numel():
        return False
    corner = weight.detach().flatten(1)[:128, :512].float()
    corner = corner - corner.mean()
    by_chance = sum(corner.shape) / corner.numel() * corner.square().sum() ** 2
    return bool((corner @ corner.T).square().sum() > (1.1 + 10 / corner.numel() ** 0.5) * by_chance)
