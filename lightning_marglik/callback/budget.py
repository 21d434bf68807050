"""How much of training's work the default's updates may add. It is counted in examples."""

from dataclasses import dataclass

from lightning_marglik.estimators import Plan

_BEYOND_THE_FEWEST = 0.02  # The share of training that further updates may add.
_ALL_SAMPLES = 0.15  # The most that frugal updates see together, for each example trained on.
_SAMPLE = 1 / 60  # Of the run, for one update.
_SAMPLE_OF_AN_EPOCH = 1 / 6  # The residuals' noise grows with the data that they stand for.
_CURVATURE = 1 / 128  # Of the run, for one estimate.
_FEWEST_LABELS = 256
_FEWEST_EXAMPLES = 64


@dataclass(frozen=True)
class Budget:
    """For one run.

    Attributes:
        epochs: Its length, which may be infinite.
        n_data: The examples in an epoch.
        labels: Those of an example in the run's first batch. A resumed run keeps the number.
    """

    epochs: float
    n_data: int
    labels: float

    @property
    def sample(self) -> float:
        """The examples that a frugal update reads the residuals of."""
        fewest = max(_FEWEST_EXAMPLES, _FEWEST_LABELS / self.labels)
        return max(fewest, self.n_data * max(_SAMPLE_OF_AN_EPOCH, _SAMPLE * self.epochs))

    @property
    def curvature(self) -> float:
        """Those among them on which it measures the curvature."""
        return max(_FEWEST_EXAMPLES, _CURVATURE * self.n_data * self.epochs)

    def interval(self, plan: Plan, n_examples: int, needs_many: bool) -> float:
        """The epochs that pay for one update. A run that ``needs_many`` pays more for them."""
        cost = (plan.passes * n_examples + plan.overhead) / self.n_data
        return cost if needs_many else cost / _BEYOND_THE_FEWEST

    def frugal_interval(self, n_examples: int) -> float:
        """The fewest epochs between frugal updates on that many examples."""
        return n_examples / self.n_data / _ALL_SAMPLES
