"""Block Lanczos with full reorthogonalisation, for a positive semi-definite operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_marglik.estimators.base import require_finite

_MARGIN = 1e-9  # Radau's fixed node lies this far below zero, so that a singular T has an inverse.


class Krylov:
    """An orthonormal basis ``Q`` of ``span(V, S V, S² V, ...)``, and ``T = Q S Qᵀ``.

    The probes ``V`` share the basis, so a large eigenvalue that one has found is deflated for
    all. ``T`` is float64 and on the CPU.

    Attributes:
        steps: How many blocks have been multiplied.
    """

    def __init__(self, multiply: Callable[[Tensor], Tensor], probes: Tensor) -> None:
        self.steps = 0
        self._multiply = multiply
        self._store = probes.new_empty(0, probes.shape[1])
        self._projected = torch.zeros(0, 0, dtype=torch.float64)
        self._next = self._new_directions(probes, probes.norm())
        self._start = _small(self._next @ probes.T)
        self._coupling = torch.zeros(len(self._next), 0, dtype=torch.float64)

    @property
    def is_exhausted(self) -> bool:
        """Whether ``S`` maps the basis into itself, which makes every result exact."""
        return not len(self._next)

    def step(self) -> None:
        """Multiply the newest block, and find the next."""
        old = len(self._projected)
        new = len(self._projected) + len(self._next)
        if new > len(self._store):
            room = self._store.new_empty(max(new - len(self._store), old // 2), self._next.shape[1])
            self._store = torch.cat([self._store, room])
        self._store[old:new] = self._next
        image = self._multiply(self._next)
        require_finite(image)
        overlap = image @ self._store[:new].T
        residual = image - overlap @ self._store[:new]

        # Only neighbouring blocks overlap; the rest of `overlap` is rounding error.
        diagonal = _small(overlap[:, old:])
        self._projected = _bordered(self._projected, self._coupling, (diagonal + diagonal.T) / 2)
        self._next = self._new_directions(residual, image.norm())
        self._coupling = torch.nn.functional.pad(_small(self._next @ residual.T), (old, 0))
        self.steps += 1

    def gauss(self) -> tuple[Tensor, Tensor, Tensor]:
        """The eigenvalues and eigenvectors of ``T``, and the probes' coordinates in them."""
        return self._rule(self._projected)

    def radau(self, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same with one more block, filled in as low as any ``S ⪰ 0`` could make it.

        For an operator-concave ``f``, such as ``log(1 + x)`` and ``x / (1 + x)``, Gauss's rule is
        an upper bound on ``vᵀ f(S) v``, and this is a lower one (Golub and Meurant, 2010).
        """
        bridge = self._coupling @ vectors
        corner = (bridge / (values.clamp(min=0) + _MARGIN)) @ bridge.T - _MARGIN * torch.eye(
            len(bridge)
        )
        return self._rule(_bordered(self._projected, self._coupling, corner))

    def expand(self, coordinates: Tensor) -> Tensor:
        """The vectors that have these coordinates in the basis, one for each column."""
        return coordinates.T.to(self._store) @ self._store[: len(coordinates)]

    def residual_norm(self) -> float:
        """A bound on how far any eigenvalue of ``T`` is from one of ``S``."""
        return self._coupling.norm().item()

    def _rule(self, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(matrix)
        return values.clamp(min=-_MARGIN), vectors, vectors[: len(self._start)].T @ self._start

    def _new_directions(self, block: Tensor, scale: Tensor) -> Tensor:
        """Orthonormal rows for what ``block`` adds to the basis. At breakdown there are fewer."""
        basis = self._store[: len(self._projected)]
        directions = _span(block, torch.finfo(block.dtype).eps * scale)
        return _span(directions - (directions @ basis.T) @ basis, 0.1)


def _span(block: Tensor, threshold: Tensor | float) -> Tensor:
    directions, lengths, _ = torch.linalg.svd(block.T, full_matrices=False)
    return directions.T[lengths > threshold]


def _small(matrix: Tensor) -> Tensor:
    return matrix.cpu().double()


def _bordered(matrix: Tensor, edge: Tensor, corner: Tensor) -> Tensor:
    return torch.cat([torch.cat([matrix, edge.T], 1), torch.cat([edge, corner], 1)])
