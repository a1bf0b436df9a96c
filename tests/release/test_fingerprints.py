"""Every family keeps the fingerprint under which a release stored its KV, and no setting of a layer escapes it."""

import json
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import msgspec
import pytest

from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.fingerprint import fingerprint
from llm_engine.planning.facts import model_facts
from llm_engine.spec.formats import WeightFormat
from tests.support.checkpoints import EXPERT_FAMILIES, TUNED_FAMILIES, tiny_checkpoint
from tests.support.dense_families import DENSE_FAMILIES, dense_checkpoint
from tests.support.mamba_families import MAMBA_FAMILIES, mamba_checkpoint
from tests.support.recurrent_families import RECURRENT_FAMILIES, recurrent_checkpoint

pytestmark = pytest.mark.slow
RELEASED = json.loads(Path(__file__).with_name("fingerprints.json").read_text())  # as the code of 2de7b14 gives them
CHECKPOINTS = {
    **dict.fromkeys(TUNED_FAMILIES | EXPERT_FAMILIES, tiny_checkpoint),
    **dict.fromkeys(DENSE_FAMILIES, dense_checkpoint),
    **dict.fromkeys(RECURRENT_FAMILIES, recurrent_checkpoint),
    **dict.fromkeys(MAMBA_FAMILIES, mamba_checkpoint),
}


def read(name):
    """The weights' id is left out, and the frequencies are rounded, since both vary with torch and the processor."""
    checkpoint = open_checkpoint(name, CHECKPOINTS[name](name))
    facts = model_facts(checkpoint)

    def rounded(rotary):
        return replace(rotary, inverse_frequencies=tuple(round(each, 3) for each in rotary.inverse_frequencies))

    long_rope = facts.decoder.long_rope
    long_rope = long_rope and replace(long_rope, rotary=rounded(long_rope.rotary))
    decoder = replace(facts.decoder, rotaries=tuple(map(rounded, facts.decoder.rotaries)), long_rope=long_rope)
    return replace(checkpoint, weights_id=""), replace(facts, decoder=decoder)


def fingerprint_of(checkpoint, facts):
    return fingerprint(checkpoint, facts, facts.layout, "float32", "any")


@pytest.mark.parametrize("name", RELEASED)
def test_a_family_has_its_released_fingerprint(name):
    assert fingerprint_of(*read(name)) == RELEASED[name]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_number_and_switch_of_a_layer_is_in_the_fingerprint_or_the_shapes_of_its_weights(name):
    checkpoint, facts = read(name)
    unchanged = fingerprint_of(checkpoint, facts), facts.decoder.shapes()
    for operation in {type(each): each for each in reversed(facts.decoder.operations)}.values():
        for field, value in msgspec.structs.asdict(operation).items():
            if not isinstance(value, int | float):
                continue
            changed = msgspec.structs.replace(operation, **{field: not value if type(value) is bool else value + 1})
            decoder = facts.decoder.with_branches(
                lambda branch, old=operation, new=changed: (
                    replace(branch, operation=new) if branch.operation is old else branch
                )
            )
            with suppress(ValueError):  # The fingerprint refuses layers that disagree.
                edited = replace(facts, decoder=decoder, caches=decoder.caches)
                assert (fingerprint_of(checkpoint, edited), decoder.shapes()) != unchanged, field


def test_each_field_of_a_weight_format_is_in_the_fingerprint():
    checkpoint, facts = read("llama")
    usual = WeightFormat(4, 32)
    formats = [usual, *(replace(usual, **{field.name: "other"}) for field in fields(usual))]
    found = {fingerprint_of(checkpoint, replace(facts, weight_formats={"lm_head": each})) for each in formats}
    assert len(found) == len(formats)
