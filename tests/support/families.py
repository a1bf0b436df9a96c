"""Compares our decoders with Transformers on a checkpoint, such as `tiny_checkpoint(model_type, **settings)` makes."""

import numpy as np

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from tests.support import reference
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.rounding import RoundedModel
from tests.support.stepping import config_logprobs

SEQUENCES = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (7, 24, 90)]


def plan(folder, backend="cpu", **options):
    """The backend `cpu` gives the tuned path, and `reference` the torch decoder."""
    options = {"device": "cpu", "attention_backend": backend, "num_blocks": 200, "dtype": "float32"} | options
    return plan_engine(EngineOptions(str(folder), **options), max(1, options.get("prefill_tp", 1)))


def our_logprobs(config, chunk=13, threads=1):
    """[tokens, vocab] for all of `SEQUENCES`, which are computed together, `chunk` tokens at a time."""
    return config_logprobs(config, SEQUENCES, chunk, threads)


def their_logprobs(folder):
    return np.concatenate([reference.logprobs(folder, sequence) for sequence in SEQUENCES])


def worst_error(folder, backend="cpu", **options):
    """The largest difference between a logprob of our own decoder and that of Transformers in float32."""
    config = plan(folder, backend, **options)
    assert config.decoder is not None, config.notes
    return np.abs(our_logprobs(config) - their_logprobs(folder)).max()


def rounded_error(config, folder=None):
    """The same for a quantised engine, against Transformers with its roundings on the float checkpoint `folder`."""
    return RoundedModel(config, folder).sequences_error(our_logprobs(config), SEQUENCES)
