"""What this package raises. Each message names the cause and the way out."""


class MarglikError(RuntimeError):
    """The base of every error that this package raises."""


class SetupError(MarglikError, ValueError):
    """The model, the data or an argument is unsupported or ambiguous."""


class TooLargeError(MarglikError):
    """An estimator would need more memory than its ``max_memory``."""


class NonFiniteError(MarglikError):
    """The evidence or its gradient is NaN or infinite. The tuner skips such an update."""
