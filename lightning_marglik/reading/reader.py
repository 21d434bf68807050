"""Choose which of a step's losses the evidence is of, and follow them as training changes them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_marglik.devices import normal_like
from lightning_marglik.errors import NonFiniteError, OutdatedError, UnreadableError
from lightning_marglik.likelihoods import Bernoulli, Categorical, Huber, Likelihood, Quantile
from lightning_marglik.likelihoods.general import GeneralLoss
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.calls import Calls
from lightning_marglik.reading.general import general_terms
from lightning_marglik.reading.modes import Modes
from lightning_marglik.reading.parts import FoundTerm
from lightning_marglik.reading.summands import summands
from lightning_marglik.reading.tape import OWN_STEP, Tape

_OTHER_TERMS = "The loss has other terms too. They train as before, outside the evidence."
_GENERAL = (
    "The loss is no known likelihood, so it takes the general route: a squared error with the "
    "same slopes stands for it. Its logged evidence says nothing about the model."
)


class Kind(NamedTuple):
    """What terms must share to take each other's place, in plain values.

    Attributes:
        name: Of the likelihood's class.
        made: The index of the object among the reader's ``callable``, if the user made it.
        setting: Huber's ``delta``, or the levels of quantiles.
        n_data: The size of its own loader, if there are several.
        is_called: Whether the step calls the likelihood itself.
    """

    name: str
    made: int | None
    setting: Hashable
    n_data: int | None
    is_called: bool

    @property
    def is_in_nats(self) -> bool:
        """Whether it can be weighed against other kinds. ``F.mse_loss`` leaves out its noise."""
        return self.is_called or self.name in (Categorical.__name__, Bernoulli.__name__)


class Place(NamedTuple):
    """A term that every batch of a sample is read for, and where its output comes from."""

    kind: Kind
    maker: Hashable


Found = list[tuple[Place, float]]
"""A step's terms, and their coefficients."""


@dataclass(frozen=True)
class Reader:
    """Turns the tapes of one model into terms.

    Attributes:
        callable: The likelihoods that the user made, which a step may call.
        declared: One of them, which takes the place of a loss that it matches.
        is_given: Whether the user gave it to the tuner, so that it must match a loss of its kind.
        is_only_named: Whether it has no options of the user's, and so takes the step's.
        checks: ``False`` lets it take the place of the leading loss, whatever that is.
        places: The terms, in order. A batch that lacks one gets an empty term.
        is_provisional: Whether they were read from other tapes. A tape that has other terms then
            raises an ``OutdatedError``.
        remark: If there are no places, why. Otherwise, whether the loss has other parts.
    """

    callable: list[Likelihood]
    declared: Likelihood | None
    is_given: bool
    is_only_named: bool
    checks: bool
    places: list[Place] = field(default_factory=list)
    is_provisional: bool = False
    remark: str = ""
    _shared: dict[Any, Likelihood] = field(default_factory=dict)

    def over(self, model: nn.Module, modes: Modes, tapes: Iterable[Tape], ranks: Ranks) -> "Reader":
        """The reader for these tapes, on all ranks. It costs a pass."""
        steps, made, remark = [], {}, ""
        for tape in tapes:
            calls, terms = self._read(model, modes, tape)
            steps.append(found := self._found(terms))
            for ((kind, _), _), term in zip(found, terms, strict=True):
                # A loss with a scale to tune keeps one object. Others need one only if absent.
                if kind.made is None and kind[:3] not in made:
                    has_scale = any(term.likelihood.children())
                    made[kind[:3]] = term.likelihood if has_scale else type(term.likelihood)()
                    made[kind[:3]].start_from(term.target.flatten().cpu())
            if len(steps) == 1:
                remark = _remark(calls, tape, terms, len(self._leading(steps)))
        shares = ranks.gather((steps, made, remark))
        places = self._leading([step for share in shares for step in share[0]])
        shared = {key: x for share in shares[::-1] for key, x in share[1].items()}
        shared = {key: x.to(next(model.parameters()).device) for key, x in shared.items()}
        remark = next((share[2] for share in shares if any(share[0]) == bool(places)), remark)
        return replace(self, places=places, is_provisional=False, remark=remark, _shared=shared)

    def require_terms(self, refusal: type[Exception]) -> None:
        """Raise ``refusal`` if it has found no term, unless the steps merely had no gradient."""
        if not self.places:
            raise (
                refusal(self.remark) if self.remark else NonFiniteError("The loss has no gradient.")
            )

    def likelihood(self, kind: Kind) -> Likelihood:
        """The one that stands for a kind of term."""
        return self._shared[kind[:3]] if kind.made is None else self.callable[kind.made]

    def terms(self, model: nn.Module, modes: Modes, tape: Tape) -> list[FoundTerm]:
        """Run the tape. The terms' weights are relative to the largest."""
        read = self._read(model, modes, tape)[1]
        found = self._found(read)
        if self.is_provisional and self._leading([found]) != self.places:
            raise OutdatedError("The step's terms have changed.")
        waiting = sorted(range(len(read)), key=lambda i: -read[i].factor)
        matched: dict[int, FoundTerm] = {}
        for width in 2, 1:  # First by kind and maker. A step may use another head for each batch.
            for index, place in enumerate(self.places):
                fitting = [i for i in waiting if found[i][0][:width] == place[:width]]
                if fitting and index not in matched:
                    matched[index] = read[fitting[0]]
                    waiting.remove(fitting[0])
        factor = max((term.factor for term in matched.values()), default=0.0)
        terms = []
        for index, (kind, _) in enumerate(self.places):
            likelihood, nothing = self.likelihood(kind), torch.empty(0)
            absent = FoundTerm(nothing, nothing, likelihood, kind.n_data)
            term = matched.get(index, absent)
            if any(likelihood.children()):
                term = replace(term, likelihood=likelihood)
            terms.append(replace(term, weight=term.factor / (factor or 1), factor=factor))
        return terms

    def _read(self, model: nn.Module, modes: Modes, tape: Tape) -> tuple[Calls, list[FoundTerm]]:
        with torch.enable_grad():
            calls = Calls.of(tape, model, modes, self.callable)
            terms = summands(calls, tape)
            untraced = [calls.values[slot] for slot in tape.untraced]
            outputs = [term.output for term in terms if term.output.requires_grad]
            if untraced and _depends(outputs or [calls.values[tape.loss]], untraced):
                raise UnreadableError(
                    "The loss's input does not come from the modules' outputs and torch functions "
                    "alone, as after an `autograd.Function`, a `torch.func` transform, a forward "
                    "hook, a change under `no_grad` or a graph kept from the previous batch. "
                    f"Move that part into `forward`, or: {OWN_STEP}"
                )
            if not terms and (not self.declared or isinstance(self.declared, Quantile)):
                terms = general_terms(calls, tape, model, modes)
        if not (declared := self.declared) or not terms:
            return calls, terms
        kind = type(declared)
        if not (self.checks or any(type(term.likelihood) is kind for term in terms)):
            name = self._leading([self._found(terms)])[0].kind.name
            kind = next(type(t.likelihood) for t in terms if type(t.likelihood).__name__ == name)
        return calls, [
            self._as_declared(term, declared) if issubclass(kind, type(term.likelihood)) else term
            for term in terms
        ]

    def _found(self, terms: Sequence[FoundTerm]) -> Found:
        found = []
        for term in terms:
            loss = term.likelihood
            made = self.callable.index(loss) if loss in self.callable else None
            setting = loss.delta if isinstance(loss, Huber) else getattr(loss, "levels", None)
            kind = Kind(type(loss).__name__, made, setting, term.n_data, term.is_called)
            found.append((Place(kind, term.maker), float(f"{term.factor:.4g}")))
        return found

    def _leading(self, steps: Sequence[Found]) -> list[Place]:
        """The terms that can stand together: those whose losses are in nats, or else of one kind.

        The declared likelihood leads, or else the term with the largest coefficients.
        """
        totals: dict[Place, float] = defaultdict(float)
        room: Counter[Kind] = Counter()
        for step in steps:
            room |= Counter(place.kind for place, _ in step)
            for place, factor in step:
                totals[place] += factor
        places = sorted(totals, key=lambda place: -totals[place])
        if not places:
            return []
        name = type(self.declared).__name__
        first = min(places, key=lambda p: (p.kind.name != name, not p.kind.is_in_nats))
        chosen = []
        for place in dict.fromkeys([first, *places]):
            kind = place.kind
            fits = kind.is_in_nats if first.kind.is_in_nats else kind[:3] == first.kind[:3]
            if fits and room[kind]:
                room[kind] -= 1
                chosen.append(place)
        return chosen

    def _as_declared(self, term: FoundTerm, declared: Likelihood) -> FoundTerm:
        """Compare the two losses' gradients, also away from the output, where more differ."""
        is_same = type(term.likelihood) is type(declared)
        if term.likelihood is declared or (is_same and self.is_only_named):
            return term
        found = term.likelihood.forward if term.is_called else term.likelihood.usual_loss
        output = term.output.detach()
        if self.checks:
            output = output + normal_like(output.shape, output, seed=0).abs()
        actual, expected = (_slope(f, output, term.target) for f in (found, declared.usual_loss))
        if self.checks and not torch.cosine_similarity(actual, expected, 0, 1e-30) > 1 - 1e-5:
            if self.is_given and not term.is_called:
                raise not_as_declared(type(term.likelihood).__name__, declared)
            return term
        ratio = (actual @ expected / (expected @ expected)).nan_to_num(1).abs().item()
        return replace(term, likelihood=declared, factor=term.factor * ratio, is_called=False)


def not_as_declared(name: str, declared: Likelihood) -> UnreadableError:
    """The error for a step whose loss, of the likelihood with this ``name``, is another."""
    return UnreadableError(
        f"The loss in `training_step` is {name}'s, with its own options, and not that of the "
        f"declared {type(declared).__name__}. Leave out `likelihood=`."
    )


def _depends(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    sums = [output.sum() for output in outputs if output.requires_grad]
    slopes = torch.autograd.grad(sums, inputs, retain_graph=True, allow_unused=True) if sums else ()
    return any(slope is not None for slope in slopes)


def _remark(calls: Calls, tape: Tape, terms: Sequence[FoundTerm], chosen: int) -> str:
    """What to tell the user about a step, of whose ``terms`` so many were ``chosen``."""
    if not terms:
        return _why_none(calls)
    if isinstance(likelihood := terms[0].likelihood, GeneralLoss):
        return _GENERAL
    is_whole = isinstance(likelihood, Quantile) and not terms[0].is_called
    return _OTHER_TERMS * (not is_whole and (chosen < len(terms) or _has_others(calls, tape)))


def _has_others(calls: Calls, tape: Tape) -> bool:
    parts = [call for call in calls.known if call.slope.any()] or calls.by_hand
    known = sum((call.slope * call.result).sum().item() for call in parts)
    is_linear = not any(call.slope.requires_grad for call in parts)
    return is_linear and abs(calls.values[tape.loss].sum().item() - known) > 1e-4 * abs(known)


def _slope(loss: Callable[[Tensor, Tensor], Tensor], output: Tensor, target: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = output.clone().requires_grad_()
        return torch.autograd.grad(loss(leaf, target), leaf)[0].flatten().cpu().double()


def _why_none(calls: Calls) -> str:
    """Nothing, if the step has a known loss and only its coefficient is zero."""
    if calls.known and not any(call.slope.any() for call in calls.known):
        return ""
    what = f"`{calls.unknown[0]}`" if calls.unknown else "The loss in `training_step`"
    return (
        f"{what} is not a likelihood that the tuner knows. Any other loss must be taken outside "
        "the network, of outputs that have a row for each example and are not written to, against "
        "fixed targets. Or, for a loss over classes, hold `self.loss = FromLoss(your_function)` "
        "and return `self.loss(logits, labels)`. For any other, do that with a subclass of "
        "`Likelihood`."
    )
