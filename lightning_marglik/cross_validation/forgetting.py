"""Give a trained network weights that know nothing of its labels.

Its own features have seen them, and would predict any that is left out. With each matrix shuffled,
it is a fresh network whose layers have the trained one's scales.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import share_running_statistics
from lightning_marglik.devices import generator
from lightning_marglik.errors import SetupError
from lightning_marglik.laplace import last_matrix
from lightning_marglik.objective import Objective
from lightning_marglik.priors import looks_trained

_MAY_BE_PRETRAINED = 1_000_000


@dataclass(frozen=True)
class Origin:
    """What is known of the weights that training began with.

    Attributes:
        weights: Their values, by name.
        pretrained: The matrices that were not random then, or ``None`` if nobody looked.
    """

    weights: Mapping[str, Tensor] = field(default_factory=dict)
    pretrained: Collection[str] | None = None

    def random_among(self, weights: Mapping[str, Tensor]) -> list[str]:
        """The matrices that are not known to have begun otherwise than at random."""
        known = {*self.weights, *(self.pretrained or ())}
        return [name for name, weight in weights.items() if weight.ndim > 1 and name not in known]

    def to_shuffle(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Those of ``weights`` that began at random. Refuses if most began at unknown values."""
        for name in weights.keys() & self.weights.keys():
            if self.weights[name].shape != weights[name].shape:
                raise SetupError(f"`initial` has another shape than the model for {name!r}.")
        unknown = {n: w for n, w in weights.items() if w.ndim > 1 and n not in self.weights}
        total = sum(weight.numel() for weight in weights.values())
        pretrained = self.pretrained
        if pretrained is None:
            may_be = total > _MAY_BE_PRETRAINED
            pretrained = [name for name, w in unknown.items() if may_be and looks_trained(w)]
        if 2 * sum(w.numel() for name, w in unknown.items() if name in pretrained) > total:
            raise SetupError(
                "The network seems to be pretrained, and cross-validation must start where "
                "training did. Pass `initial=`, the module as it was built, before its fit."
            )
        return [name for name in unknown if name not in pretrained]


def forget(
    objective: Objective,
    weights: Mapping[str, Tensor],
    origin: Origin,
    shuffled: Collection[str],
    sample: Sample,
    seed: int,
) -> Curvature:
    """Replace the stand-in ``weights`` of ``guarded``, and linearise the network that results.

    A pretrained network is linearised in its last matrix alone. Its features are what fine-tuning
    builds on, and the kernel of the layers below would drown them.
    """
    stream = generator(objective.device, seed)
    for name, weight in weights.items():
        if name in shuffled:
            order = torch.randperm(weight.numel(), generator=stream, device=weight.device)
            weight.data.copy_(weight.flatten()[order].view(weight.shape))
        elif name in origin.weights:
            weight.data.copy_(origin.weights[name])
    norms = [module for module in objective.model.modules() if isinstance(module, _BatchNorm)]
    if norms and sample.batches:
        with ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(_measure))
            sample.run(objective, 0)
    share_running_statistics(objective.model, sample.ranks)
    curvature = Curvature(objective, weights, sample)
    kept = [weight for name, weight in weights.items() if name not in shuffled]
    known = sum(weight.numel() for weight in kept if looks_trained(weight))
    is_pretrained = 2 * known > sum(weight.numel() for weight in weights.values())
    last = last_matrix(curvature) if sample.ranks.agree(is_pretrained) else None
    return Curvature(objective, {last: weights[last]}, sample) if last else curvature


@torch.no_grad()
def _measure(norm: Any, args: tuple[Tensor, ...]) -> None:
    """Renew its statistics, unless only frozen layers come before it."""
    if norm.running_mean is not None and args[0].requires_grad and len(args[0]) > 1:
        variance, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), 1)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
