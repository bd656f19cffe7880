"""A running estimate that forgets old samples."""


class Ratio:
    """A ratio of two decaying sums. Unlike a mean of ratios, it weighs a sample by its size."""

    __slots__ = ("_denominator", "_numerator", "value")

    def __init__(self, prior: float = 0.0) -> None:
        self._numerator = self._denominator = 0.0
        self.value = prior

    def add(self, numerator: float, denominator: float, keep: float) -> None:
        """Add a sample, and keep the share `keep` of the earlier ones."""
        self._numerator = numerator = self._numerator * keep + numerator
        self._denominator = denominator = self._denominator * keep + denominator
        if denominator > 0:
            self.value = numerator / denominator
