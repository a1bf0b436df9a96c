"""Which deployment a request gets, by its model's name and its tenant's rights."""

import random
from functools import cache

import pytest

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import RequestError
from llm_engine.weights_id import system_fingerprint, weights_id
from router.catalog import Catalog, Deployment
from router.settings import TenantSettings
from tests.support.adapters import QUERY_AND_VALUE, peft_adapter
from tests.support.checkpoints import tiny_checkpoint


@cache
def config(seed=0, **options):
    return plan_engine(EngineOptions(str(tiny_checkpoint(seed=seed)), num_blocks=64, **options), workers=1)


def catalog(**rights):
    tuned = config(lora=(f"tuned={peft_adapter(tiny_checkpoint(seed=0), **QUERY_AND_VALUE)}",))
    deployments = (
        Deployment("chat-2", ("chat", "assistant"), tuned),
        Deployment("code", ("code",), config(1)),
        Deployment("chat-1", ("chat",), config(2), is_current=False),
        Deployment("chat-0", ("chat",), config(2, dtype="bfloat16"), is_current=False),
        Deployment("gone", ("gone",), config(1), is_current=False),
    )
    return Catalog(deployments, {name: TenantSettings(models=models) for name, models in rights.items()})


def outcome(found_in, name, tenant=""):
    try:
        return found_in.find(name, tenant).id
    except RequestError as error:
        return error.code


@pytest.mark.parametrize(
    ("rights", "name", "expected"),
    [
        (None, None, "chat-2"),
        (None, "assistant", "chat-2"),
        (None, "tuned", "chat-2"),
        (None, "code", "code"),
        (None, "gone", "model_not_found"),
        (("code",), None, "code"),
        (("code",), "chat", "permission_denied"),
        (("code",), "tuned", "permission_denied"),
        (("assistant",), "chat", "chat-2"),
        (("chat",), "tuned", "chat-2"),
        (("tuned",), "tuned", "chat-2"),
        (("tuned",), "chat", "permission_denied"),
        (("tuned",), None, "permission_denied"),
        ((), None, "permission_denied"),
    ],
)
def test_a_name_and_the_tenants_rights_choose_the_deployment(rights, name, expected):
    assert outcome(catalog(team=rights), name, "team") == expected


def test_the_list_of_a_tenant_has_just_what_it_is_served_and_no_refusal_names_more():
    chance, names = random.Random(0), ["chat", "assistant", "tuned", "code", "gone"]
    for _ in range(50):
        found_in = catalog(team=tuple(chance.sample(names, chance.randint(0, 3))))
        usable = found_in.usable("team")
        assert list(usable) == [name for name in names if outcome(found_in, name, "team") in ("chat-2", "code")]
        with pytest.raises(RequestError) as refused:
            found_in.find("misspelt", "team")
        assert [name for name in names if repr(name) in str(refused.value)] == list(usable)


def test_a_resumed_answer_finds_the_weights_and_the_arithmetic_that_it_began_on():
    found_in = catalog(team=("code",))
    for began in found_in.deployments:
        identity = weights_id(began.config, ""), system_fingerprint(began.config, "")
        assert found_in.find_for_resume(began.name, "", *identity) is began
    retired = found_in.deployments[2].config
    with pytest.raises(RequestError, match="may not use"):
        found_in.find_for_resume("chat", "team", weights_id(retired, ""), system_fingerprint(retired, ""))
    assert found_in.find_for_resume("chat", "", "forgotten", "").id == "chat-2"
