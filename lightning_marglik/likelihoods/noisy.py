"""Cross-entropy for labels of which some are wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Hyperparameter, current, on_cpu
from lightning_marglik.likelihoods.base import LinearMap, at_least_float32, softmax_root
from lightning_marglik.likelihoods.categorical import Categorical
from lightning_marglik.likelihoods.labels import Labels

_MOST_RECENT = 4096
_FEWEST_RECENT = 512
_RECENT_PER_CLASS = 32
_CAUTION = 1.25
"""The power of the share of right labels that is kept. A wrong label does more harm than a right
one does good, and once it is learnt it looks credible."""
_MOST_WRONG = 0.85  # Of one class's labels.


class NoisyLabels(Categorical):
    """Cross-entropy that leaves out the labels which the network finds least credible.

    A network learns what many labels agree on before it memorises single ones. So in training mode
    each label is ranked among the recent ones of its class, and a little more than the lowest
    ``share`` count for nothing. In eval mode, and at a share of 0, the loss is cross-entropy.

    The evidence takes each label to be another class at random with the probability ``share``.

    Args:
        share: Of wrong labels. A number stays fixed. By default it starts at 0, and the tuner
            sets it once the network begins to memorise, from predictions that have not seen the
            labels. Those also show which classes have the wrong labels, and which are confused.
        weight: As for :class:`Categorical`, and likewise the other arguments.

    Example:
        >>> logits, labels = torch.tensor([[9.0, 0.0]] * 3 + [[0.0, 9.0]]), torch.zeros(4).long()
        >>> loss = NoisyLabels(share=0.25)
        >>> loss(logits, labels).round(decimals=2), loss.eval()(logits, labels).round(decimals=2)
        (tensor(0.), tensor(2.2500))
    """

    recent_scores: Tensor
    recent_labels: Tensor  # One more than the class, and 0 for none.

    def __init__(
        self,
        share: float | Hyperparameter | None = None,
        *,
        weight: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(
            weight=weight,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            class_dim=class_dim,
        )
        self.share = Hyperparameter(0.0, bounds=(0.0, 1.0)) if share is None else share
        if (value := on_cpu(self.share)).ndim or not 0 <= value < 1:
            raise SetupError(f"`share` must be one number from 0 to below 1, got {share}.")
        self.register_buffer("recent_scores", torch.zeros(_MOST_RECENT))
        self.register_buffer("recent_labels", torch.zeros(_MOST_RECENT, dtype=torch.long))
        self.follow()

    def follow(self, by_class: Tensor | None = None, confused: Tensor | None = None) -> None:
        """Take the pattern of the errors. Without one, they are alike in all classes.

        Args:
            by_class: For each label, its share of wrong ones over that of all labels.
            confused: For each label, a row of how often each other true class gets it.
        """
        self._by_class, self._confused = by_class, confused

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        logits, labels, _ = self.read(at_least_float32(output), target)
        log_p = logits.log_softmax(-1)
        losses = -self._counted(labels, logits).dot(log_p)
        if self.training and float(self.share):
            losses = losses * self._is_kept(log_p.detach(), labels.hardened()).view_as(losses)
        mass = labels.times(current(self.weight, logits)).total.sum()
        return losses.sum() / torch.where(mass > 0, mass, 1)

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        logits, labels, dim = self.read(output, target)
        log_p, kept = logits.log_softmax(-1), self._kept(logits)
        ratios = (log_p - self._log_probs(logits)).nan_to_num(0).div(2).exp()
        mass = self._counted(labels, logits).total[..., None]
        return softmax_root(log_p, dim, mass.sqrt() * kept * ratios)

    def _log_probs(self, logits: Tensor) -> Tensor:
        kept = self._kept(logits)
        return (logits.log_softmax(-1) + kept.log()).logaddexp(
            ((1 - kept) / logits.shape[-1]).log()
        )

    def _kept(self, logits: Tensor) -> Tensor:
        """The share of the labels that are not drawn evenly from all classes."""
        classes = logits.shape[-1]
        return (1 - current(self.share, logits).detach() * classes / (classes - 1)).clamp(min=1e-3)

    def _is_kept(self, log_p: Tensor, given: Labels) -> Tensor:
        """Rank the labels among the recent ones of their classes, and add them to those."""
        log_p, labels, classes = log_p.flatten(0, -2), given.classes.flatten(), log_p.shape[-1]
        shares, scores = current(self.share, log_p), log_p.gather(1, labels[:, None])[:, 0]
        if self._by_class is not None and len(self._by_class) == classes:
            shares = shares * self._by_class.to(log_p)[labels]
            if self._confused is not None:  # The odds that the label is right.
                scores = scores - (log_p + self._confused.to(log_p)[labels].log()).logsumexp(1)
        groups = torch.cat([(labels + 1) * given.is_observed.flatten(), self.recent_labels])
        scores = torch.cat([scores, self.recent_scores.to(scores)])
        self.recent_labels.copy_(groups[:_MOST_RECENT])
        self.recent_scores.copy_(scores[:_MOST_RECENT])
        window = max(_FEWEST_RECENT, _RECENT_PER_CLASS * classes, len(labels))
        ranks = ranks_within(groups[:window], scores[:window])[: len(labels)]
        return ranks > 1 - (1 - shares.clamp(max=_MOST_WRONG)) ** _CAUTION


def ranks_within(groups: Tensor, scores: Tensor) -> Tensor:
    """The share of its group that each score is above, counting itself as a half."""
    order = scores.argsort(stable=True)
    in_order, by_group = groups[order].sort(stable=True)
    starts, ends = (torch.searchsorted(in_order, in_order, right=x) for x in (False, True))
    ranks = (torch.arange(len(order), device=order.device) - starts + 0.5) / (ends - starts)
    return ranks.scatter(0, order[by_group], ranks)
