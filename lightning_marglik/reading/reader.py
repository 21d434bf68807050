"""Choose which of a step's losses the evidence is of, and keep to that choice."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_marglik.devices import normal_like
from lightning_marglik.errors import UnreadableError
from lightning_marglik.likelihoods import Bernoulli, Categorical, Likelihood
from lightning_marglik.reading.calls import Calls
from lightning_marglik.reading.parts import FoundTerm
from lightning_marglik.reading.route import Route, route_to
from lightning_marglik.reading.summands import summands
from lightning_marglik.reading.tape import OWN_STEP, Tape


@dataclass(frozen=True)
class Place:
    """A term that every batch is read for.

    Attributes:
        found: The likelihood of the first step's loss.
        maker: Where in the network its output came from.
        likelihood: The one that all batches share, or ``None`` if each has that of its own loss.
        is_declared: Whether that is the user's, which takes the place of the one found.
    """

    found: Likelihood
    maker: Hashable
    likelihood: Likelihood | None
    is_declared: bool = False


@dataclass(frozen=True)
class Reader:
    """Turns the tapes of one model into terms.

    Attributes:
        places: The terms, in order. A batch that lacks one gets an empty term.
        callable: The likelihoods that a step may call.
        checks: Whether to refuse a loss that is not the declared likelihood's.
        has_other_terms: Whether the first step's loss had parts that the evidence leaves out.
    """

    places: list[Place]
    callable: list[Likelihood]
    checks: bool
    has_other_terms: bool = False

    @classmethod
    def of(
        cls,
        model: nn.Module,
        tape: Tape,
        declared: Likelihood | None,
        *,
        is_only_named: bool,
        checks: bool,
    ) -> "Reader":
        """Learn from a first step. A likelihood that ``is_only_named`` takes the step's options."""
        held = [module for module in model.modules() if isinstance(module, Likelihood)]
        likelihoods = list(dict.fromkeys([*held, *filter(None, [declared])]))
        calls, found = _read(model, tape, likelihoods)
        if not found:
            raise UnreadableError(_why_none(calls))
        terms = _leading(found, declared)
        is_same = type(terms[0].likelihood) is type(declared)
        places = []
        for term in terms:
            if term.likelihood is declared or not declared or (is_only_named and is_same):
                shared = next(t.likelihood for t in terms if _is_alike(t, term.likelihood))
                keeps = term.is_called or any(shared.children())  # It has a scale to tune.
                places.append(Place(term.likelihood, term.maker, shared if keeps else None))
            elif term.is_called and term is not terms[0]:
                places.append(Place(term.likelihood, term.maker, term.likelihood))
            else:
                is_its = type(term.likelihood) is type(terms[0].likelihood)
                places.append(
                    Place(term.likelihood, term.maker, declared if is_its else None, is_its)
                )
        has_others = len(terms) < len(found) or _has_other_terms(calls, tape)
        reader = cls(places, likelihoods, checks, has_others)
        reader._placed(found)
        return reader

    @property
    def likelihood(self) -> Likelihood:
        """Of the first term."""
        return self.places[0].likelihood or self.places[0].found

    @property
    def outline(self) -> list[tuple[str, Hashable]]:
        """The terms in plain values, by which ranks can tell that they have read the same."""
        return [(type(place.found).__name__, place.maker) for place in self.places]

    def terms(self, model: nn.Module, tape: Tape) -> list[FoundTerm]:
        """Run the tape. The terms' weights are relative to the largest."""
        return self._placed(_read(model, tape, self.callable)[1])

    def route(self, model: nn.Module, tape: Tape) -> Route:
        """The way to the first term's output, for other inputs."""
        calls, found = _read(model, tape, self.callable)
        term = self._placed(found)[0]
        slots = {tensor: slot for slot, tensor in calls.values.items()}
        chains = [calls.origins(source) for source in term.sources]
        sources = [next((slots[x] for x in chain if x in slots), None) for chain in chains]
        return route_to(sources, term.link, tape, calls.values)

    def _placed(self, found: list[FoundTerm]) -> list[FoundTerm]:
        waiting = sorted(found, key=lambda term: -term.factor)
        matched: dict[int, FoundTerm] = {}
        for is_strict in True, False:  # A step may also use another head for each batch.
            for index, place in enumerate(self.places):
                fitting = (
                    t
                    for t in waiting
                    if _is_alike(t, place.found) and (t.maker == place.maker or not is_strict)
                )
                if index not in matched and (term := next(fitting, None)):
                    matched[index] = term
                    waiting = [other for other in waiting if other is not term]
        if found and not matched:
            raise UnreadableError("`training_step` now takes another kind of loss than at first.")
        terms = []
        for index, place in enumerate(self.places):
            term = matched.get(index) or _absent(place)
            if place.is_declared and place.likelihood:
                term = self._as_declared(term, place.likelihood)
            terms.append(replace(term, likelihood=place.likelihood or term.likelihood))
        factor = max(term.factor for term in terms)
        return [
            replace(t, weight=t.factor / factor if factor else 1.0, factor=factor) for t in terms
        ]

    def _as_declared(self, term: FoundTerm, declared: Likelihood) -> FoundTerm:
        """Compare the two losses' gradients, also away from the output, where more differ."""
        if not term.factor:
            return term
        found = term.likelihood.forward if term.is_called else term.likelihood.usual_loss
        output = term.output.detach()
        elsewhere = output + normal_like(output.shape, output, seed=0).abs()
        actual, expected = (_slope(f, elsewhere, term.target) for f in (found, declared.usual_loss))
        if self.checks and not torch.cosine_similarity(actual, expected, 0, 1e-30) > 1 - 1e-5:
            raise UnreadableError(
                f"The loss in `training_step` is {type(term.likelihood).__name__}'s, with its own "
                f"options, and not that of the declared {type(declared).__name__}."
            )
        if not self.checks:
            actual, expected = (
                _slope(f, output, term.target) for f in (found, declared.usual_loss)
            )
        ratio = (actual @ expected / (expected @ expected)).nan_to_num(1).abs().item()
        return replace(term, factor=term.factor * ratio, is_called=False)


def _read(
    model: nn.Module, tape: Tape, likelihoods: Sequence[Likelihood]
) -> tuple[Calls, list[FoundTerm]]:
    with torch.enable_grad():
        calls = Calls.of(tape, model, likelihoods)
        total = calls.values[tape.loss]
        found = summands(calls, total, tape.examples)
        untraced = [calls.values[slot] for slot in tape.untraced]
        outputs = [term.output for term in found if term.output.requires_grad]
        if untraced and _depends(outputs or [total], untraced):
            raise UnreadableError(
                "The loss's input does not come from the modules' outputs and torch functions "
                "alone, as after an `autograd.Function`, a `torch.func` transform, a forward hook, "
                "a change under `no_grad` or a state kept from the previous batch. "
                f"Move that part into `forward`, or: {OWN_STEP}"
            )
    return calls, found


def _depends(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    sums = [output.sum() for output in outputs if output.requires_grad]
    slopes = torch.autograd.grad(sums, inputs, retain_graph=True, allow_unused=True) if sums else ()
    return any(slope is not None for slope in slopes)


def _leading(found: list[FoundTerm], declared: Likelihood | None) -> list[FoundTerm]:
    """The terms that can stand together: those whose losses are in nats, or else of one kind.

    The one with the largest coefficient leads.
    A loss such as `F.mse_loss` leaves out the noise that would weigh it against other kinds.
    """
    found = sorted(found, key=lambda term: -term.factor)
    in_nats = [t for t in found if t.is_called or isinstance(t.likelihood, Categorical | Bernoulli)]
    first = next((t for t in found if type(t.likelihood) is type(declared)), (in_nats or found)[0])
    is_in_nats = any(term is first for term in in_nats)
    others = in_nats if is_in_nats else [t for t in found if _is_alike(t, first.likelihood)]
    return [first, *(term for term in others if term is not first)]


def _is_alike(term: FoundTerm, likelihood: Likelihood) -> bool:
    """A likelihood that is called is itself, and any other stands for its kind."""
    if term.is_called:
        return term.likelihood is likelihood
    return type(term.likelihood) is type(likelihood)


def _absent(place: Place) -> FoundTerm:
    return FoundTerm(torch.empty(0), torch.empty(0), place.found)


def _has_other_terms(calls: Calls, tape: Tape) -> bool:
    parts = [call for call in calls.known if call.slope.any()] or calls.by_hand
    known = sum((call.slope * call.result).sum().item() for call in parts)
    is_linear = not any(call.slope.requires_grad for call in parts)
    return is_linear and abs(calls.values[tape.loss].sum().item() - known) > 1e-4 * abs(known)


def _slope(loss: Callable[[Tensor, Tensor], Tensor], output: Tensor, target: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = output.clone().requires_grad_()
        return torch.autograd.grad(loss(leaf, target), leaf)[0].flatten().cpu().double()


def _why_none(calls: Calls) -> str:
    what = f"`{calls.unknown[0]}`" if calls.unknown else "The loss in `training_step`"
    return (
        f"{what} is not a likelihood that the tuner knows, which are cross-entropies and squared, "
        "absolute, Huber, Poisson and Gaussian losses against fixed targets. For another loss over "
        "classes, hold `self.loss = FromLoss(your_function)` and return "
        "`self.loss(logits, labels)`. For any other, do that with a subclass of `Likelihood`."
    )
