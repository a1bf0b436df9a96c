"""An adapter that has lost its name stays for as long as a request or another cluster needs it, and no longer."""

import asyncio
from types import SimpleNamespace

import pytest

from cluster.deployments import adapters
from cluster.deployments.adapters import AdapterRegistry
from llm_engine import disk_cache_pruning
from llm_engine.checkpoint.lora.content import store_adapter
from llm_engine.checkpoint.lora.holds import AdapterHolds
from llm_engine.config import Adapter
from llm_engine.text.served_models import ServedModels
from tests.support.adapters import adapter_files

CONFIG = SimpleNamespace(name="base", adapters=(), all_adapters=(), default_adapter=None)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    async def resolve(call, source):
        return Adapter(call.name, source, store_adapter(source.encode()), 8)

    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    monkeypatch.setattr(adapters.ResolveAdapter, "run_in_child", resolve)


async def copy_nowhere(adapter):
    pass


def test_of_many_replacements_only_the_served_one_and_those_of_requests_are_left():
    async def replace_often():
        models, unnamed_ids = ServedModels(CONFIG), set()  # as a frontend and the router have them

        async def publish():
            models.set_adapters(registry.served)
            unnamed_ids.clear()
            unnamed_ids.update(registry.unnamed_ids)

        async def in_use():
            return models.reachable_ids()

        registry = AdapterRegistry(CONFIG, publish)
        with models.resolving():  # as while a request's prompt is tokenized
            used = await registry.add("x", "used", (), copy_nowhere)
            await registry.add("x", "last", (), copy_nowhere)
            await registry.drop_unused(in_use)
            assert adapter_files(used.id) and unnamed_ids == {used.id}
        for source in [*map(str, range(80)), "last"]:
            last = await registry.add("x", source, (), copy_nowhere)
        await registry.add("alias", "last", (), copy_nowhere)
        await registry.remove("x")
        await registry.drop_unused(in_use)
        assert not unnamed_ids and [each.id for each in registry.needed()] == [last.id]
        assert len(adapter_files("")) == 1 and adapter_files(last.id)
        await registry.remove("alias")
        await registry.drop_unused(in_use)
        assert not adapter_files("")

    asyncio.run(replace_often())


def test_neither_pruning_nor_another_clusters_removal_takes_a_held_adapter(monkeypatch):
    monkeypatch.setattr(disk_cache_pruning, "paths_in_use", set)  # as from another container
    ours, theirs, adapter_id = AdapterHolds(), AdapterHolds(), store_adapter(b"content")
    assert ours.hold(adapter_id) and theirs.hold(adapter_id)
    theirs.release([adapter_id])
    assert disk_cache_pruning.prune(0) == [] and adapter_files(adapter_id)
    ours.release([adapter_id])
    assert not adapter_files(adapter_id)
