"""Remember what only Transformers can tell about a checkpoint, since importing it takes seconds."""

from importlib.metadata import version

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.disk_cache import cached_value, source_digest
from llm_engine.model_facts import ModelFacts

# A change to one of these files makes the remembered facts stale.
_READERS = ("planning/describe.py", "planning/probe.py", "families/*.py", "layers/*.py", "layers/*/spec.py")


def model_facts(checkpoint: Checkpoint) -> ModelFacts:
    """Return the checkpoint's facts, from the disk cache if it has seen these files."""

    def compute() -> ModelFacts:
        from llm_engine.planning.describe import describe

        return describe(checkpoint)

    readers = source_digest(*_READERS)
    head = checkpoint.pooling and checkpoint.pooling.head
    key = [checkpoint.weights_id, checkpoint.settings, repr(checkpoint.tensors), head, version("transformers"), readers]
    return cached_value("models", key, ModelFacts, compute)
