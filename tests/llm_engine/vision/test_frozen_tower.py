import pytest
from safetensors.torch import load_file

from clusterctl import LLM
from clusterctl.errors import UsageError
from tests.support.vision_models import reference_model, vision_checkpoint


@pytest.mark.parametrize("name", ["gemma3", "idefics3"])
def test_an_update_may_hold_the_tower_under_any_names_but_not_change_it(name):
    folder = vision_checkpoint(name)
    with LLM(str(folder), device="cpu", dtype="float32", num_blocks=200) as llm:
        llm.update_weights(folder)
        for tensors in (load_file(folder / "model.safetensors"), reference_model(folder).state_dict()):
            llm.update_weights(tensors)
            llm.update_weights({name: tensor.bfloat16() for name, tensor in tensors.items()})
            changed = next(name for name in tensors if "post_layernorm" in name)
            with pytest.raises(UsageError, match=f"{changed} has changed, but the vision tower cannot be updated"):
                llm.update_weights(tensors | {changed: tensors[changed] * 1.001})
        with pytest.raises(UsageError, match="the vision tower cannot be updated"):
            llm.update_weights(vision_checkpoint(name, seed=1))
