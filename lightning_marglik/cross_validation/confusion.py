"""Which labels are wrong, judged by predictions that have not seen them.

An example's true class has the probabilities ``softmax(logits / temperature)``. Its label is
another class at random with some probability, and certain pairs of classes are confused more often
than that. The simplest model that fits is taken, which may be one without wrong labels.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURES = 2 ** torch.linspace(-4, 4, 81)
_NATS = 1.5  # By which a share of wrong labels must fit better than a smaller one.
_SHARES = torch.linspace(0, 0.7, 71)
_FEWEST_PER_CLASS = 20  # With fewer examples, no pair of classes can stand out.
_PAIR_DEVIATIONS = 3.0  # By which a pair's count must exceed that of random errors.
_PAIR_NATS = 4.0  # That each pair must gain.
_ROUNDS, _FIRST_WITH_PAIRS = 30, 4
_NUMBERS_AT_ONCE = 2**22
_MISTAKEN = 0.1, 0.25
"""The share of the predictions' errors that pass for wrong labels, without pairs and with them."""


@dataclass(frozen=True)
class Confusion:
    """How true classes become labels.

    Attributes:
        temperature: Of the logits, as predictions of the true class.
        least_share: A lower bound on the share of wrong labels. It is 0 if there is no sign of any.
        at_random: The probability of each wrong label, whatever the true class.
        classes: How many the labels use.
        pairs: What is added to ``at_random``, with a row for each true class, if any is.
    """

    temperature: float
    least_share: float = 0.0
    at_random: float = 0.0
    classes: int = 1
    pairs: Tensor | None = None

    def true_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        """By Bayes' rule, the probability of each true class, given the example's label."""
        is_given = F.one_hot(labels, logits.shape[1]).bool()
        wrong = torch.zeros_like(logits) if self.pairs is None else self.pairs.T[labels]
        likelihood = torch.where(is_given, self._kept, wrong + self.at_random)
        return (logits / self.temperature + likelihood.log()).softmax(1)

    def wrong_shares(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each label, the share of the examples with it that belong to another class.

        It follows from the classes' sizes, so a class is not blamed for being hard to predict.
        """
        sizes = self.true_labels(logits, labels).sum(0) + 1
        wrong = self.at_random * (sizes.sum() - sizes)
        wrong = wrong + (0 if self.pairs is None else sizes @ self.pairs)
        return wrong / (wrong + sizes * self._kept)

    def pattern(self, logits: Tensor, labels: Tensor) -> tuple[float, dict[str, Tensor]]:
        """The share of wrong labels, and the arguments of ``NoisyLabels.follow``."""
        shares = self.wrong_shares(logits, labels)
        if not (share := shares[labels].mean().item()):
            return 0.0, {}
        pattern = {"by_class": shares / share}
        if self.pairs is not None:
            pattern["confused"] = (self.pairs.T + self.at_random).fill_diagonal_(0)
        return share, pattern

    @property
    def _kept(self) -> Tensor:
        """The probability that each class gets its own label."""
        kept = torch.tensor(1 - self.at_random * (self.classes - 1), dtype=torch.float32)
        return kept if self.pairs is None else (kept - self.pairs.sum(1)).clamp(min=1e-3)


def confusion_in(logits: Tensor, labels: Tensor) -> Confusion:
    """The model of these ``labels``, from ``logits`` that did not see them."""
    used, among_used = labels.unique(return_inverse=True)
    if len(used) < 2:
        return Confusion(1.0)
    found = _among_used(logits[:, used], among_used, len(labels) / logits.shape[1])
    if found.pairs is None:
        return found
    places = F.one_hot(used, logits.shape[1]).float()
    return replace(found, pairs=places.T @ found.pairs @ places)


def _among_used(logits: Tensor, labels: Tensor, per_class: float) -> Confusion:
    """A class that no label has, such as an ignored one, would speak against random errors."""
    table, classes = fits(logits, labels) + _one_more(logits, TEMPERATURES), logits.shape[1]
    profile, error = table.amax(1), (logits.argmax(1) != labels).float().mean().item()
    least = round(_SHARES[(profile > profile.max() - _NATS).int().argmax()].item(), 2)
    if per_class >= _FEWEST_PER_CLASS:
        each = (_with_pairs(logits, labels, some) for some in _in_groups(logits))
        fit, temperature, at_random, pairs = max(each, key=lambda found: found[0])
        paired = Confusion(temperature, 0.0, at_random, classes, pairs)
        share = paired.wrong_shares(logits, labels)[labels].mean().item()
        is_better = pairs.any() and fit > profile.max() + _PAIR_NATS * (1 + pairs.count_nonzero())
        if is_better and (beyond := round(share - _MISTAKEN[1] * error, 2)) > 0:
            return replace(paired, least_share=beyond)
    row = int(profile.argmax())
    row *= least > _MISTAKEN[0] * max(0, error - _SHARES[row].item())
    temperature, share = TEMPERATURES[table[row].argmax()].item(), _SHARES[row].item()
    return Confusion(temperature, least if row else 0.0, share / (classes - 1), classes)


def fits(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log likelihood if errors are random, for each share of them and temperature."""
    classes = logits.shape[1]
    shares = _SHARES[: int((1 - 1.2 / classes > _SHARES).sum())]  # Beyond, labels say nothing.
    losses = [F.cross_entropy(logits / t, labels, reduction="none") for t in TEMPERATURES]
    exact = torch.stack(losses).neg().exp()
    others = (1 - exact) / (classes - 1)
    return torch.stack([exact.lerp(others, x).clamp(min=1e-30).log().sum(1) for x in shares])


def best_temperature(logits: Tensor, labels: Tensor) -> float:
    """To predict labels such as these, wrong ones included."""
    return TEMPERATURES[(fits(logits, labels)[0] + _one_more(logits, TEMPERATURES)).argmax()].item()


def _one_more(logits: Tensor, temperatures: Tensor) -> Tensor:
    """The fit of an example of unknown class. If all labels are predicted, it sets a limit."""
    return ((logits.amin(1) - logits.amax(1)).median() / temperatures).clamp(min=-20) / 2


def _in_groups(logits: Tensor) -> tuple[Tensor, ...]:
    """A coarse grid of temperatures, in groups that are small enough to fit together."""
    return TEMPERATURES[::5].split(max(1, _NUMBERS_AT_ONCE // logits.numel()))


def _with_pairs(
    logits: Tensor, labels: Tensor, temperatures: Tensor
) -> tuple[float, float, float, Tensor]:
    """Expectation maximisation. It gives the best fit, its temperature, ``at_random`` and pairs."""
    classes = logits.shape[1]
    prior = (logits.T / temperatures[:, None, None]).softmax(1)
    same, at_random = torch.eye(classes).to(logits), logits.new_tensor(0.2 / classes)
    matrix = (0.8 * same + at_random).expand(len(prior), -1, -1)
    for turn in range(_ROUNDS):
        joint = prior * matrix[..., labels]
        seen = joint.sum(1, keepdim=True)
        counts = torch.zeros_like(matrix).index_add_(2, labels, joint / seen)
        sizes, wrong = counts.sum(2, keepdim=True) + 1e-6, counts * (1 - same)
        most = at_random * sizes + _PAIR_DEVIATIONS * (at_random * sizes + 1).sqrt()
        is_pair = (wrong > most).to(same) * (turn >= _FIRST_WITH_PAIRS)
        rest = (1 - same) * (1 - is_pair)
        at_random = (wrong * rest).sum((1, 2), True) / (sizes * rest).sum((1, 2), True)
        at_random = at_random.nan_to_num(0).clamp(min=1e-6)
        pairs = is_pair * (wrong / (sizes + 1) - at_random).clamp(min=0)
        matrix = (1 - same) * at_random + pairs
        matrix = matrix + same * (1 - matrix.sum(2, keepdim=True)).clamp(min=1e-3)
    fit, best = (seen.log().sum((1, 2)) + _one_more(logits, temperatures)).max(0)
    return fit.item(), temperatures[best].item(), at_random[best].item(), pairs[best]
