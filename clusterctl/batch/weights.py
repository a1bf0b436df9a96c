"""All results of one output must come from one model, and those of each adapter's name from one adapter."""

from pathlib import Path

from clusterctl.errors import UsageError
from llm_engine.spec.weights_id import model_part


class MixedWeightsError(UsageError):
    """A result comes from other weights than those before it. Running the same command again does not help."""


class OutputWeights:
    """The weights that gave an output's results."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._by_model: dict[str, str] = {}  # a weights id for each `model` that the lines name

    def add(self, model: str, weights_id: str | None, subject: str) -> None:
        """Note the weights of a result, if it names them. Raise MixedWeightsError about `subject` if they differ."""
        if not weights_id:
            return
        earlier = self._by_model.setdefault(model, weights_id)
        first = next(iter(self._by_model.values()))
        if model_part(first) != model_part(weights_id):
            earlier = first
        if earlier != weights_id:
            whose = f" for the model {model!r:.200}" if model else ""
            raise MixedWeightsError(
                f"{subject} has other weights{whose} ({weights_id!r:.80}) than the earlier results in {self._output} "
                f"({earlier!r:.80}); go on with those weights, or choose another --output"
            )
