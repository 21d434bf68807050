"""Let values inside the network change its outputs' pattern, but not their size.

Wider views make the mean output smaller. At fixed weights that lowers the curvature of every
layer, and costs the fit no more than shrinking one of them would, so the evidence would always ask
for more. But training undoes it, by enlarging the weights.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.functional import vjp

from lightning_marglik.curvature.linearization import output_root
from lightning_marglik.curvature.survey import is_live
from lightning_marglik.term import Term


def growth(term: Term, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The slope in each value of the outputs' logarithmic size, as the likelihood weighs them."""
    if not is_live(term):
        return {}
    with torch.no_grad():
        centred = term.output - term.output.mean(0)
        root = output_root(term.detached(), 1.0, "ggn", None)
        rooted = vjp(root, centred, centred)[1]
        direction = (root(rooted) / rooted.square().sum()).nan_to_num(0, 0, 0)
    leaves = list(values.values())
    slopes = torch.autograd.grad(term.output, leaves, direction, True, allow_unused=True)
    return {name: g for name, g in zip(values, slopes, strict=True) if g is not None}


@torch.enable_grad()
def without_growth(term: Term, values: Mapping[str, Tensor], slopes: Mapping[str, Tensor]) -> Term:
    """The same numbers and the same Jacobian, whose gradients in ``values`` lack that part."""
    if not slopes:
        return term
    changes = [(g * (values[name] - values[name].detach())).sum() for name, g in slopes.items()]
    change, output = torch.stack(changes).sum().to(term.output), term.output
    return replace(term, output=output * (1 - change) + change * output.detach().mean(0))
