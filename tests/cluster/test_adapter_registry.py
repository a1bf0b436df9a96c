"""An adapter that has lost its name stays for as long as a request or another cluster needs it, and no longer."""

import asyncio
from types import SimpleNamespace

import pytest

from cluster import adapters
from cluster.adapters import AdapterRegistry
from llm_engine import disk_cache_pruning
from llm_engine.checkpoint.lora.content import store_adapter
from llm_engine.checkpoint.lora.holds import AdapterHolds
from llm_engine.config import Adapter
from llm_engine.text.served_models import ServedModels
from tests.support.adapters import adapter_files

CONFIG = SimpleNamespace(name="base", adapters=(), all_adapters=(), default_adapter=None)


class Frontend:
    """A frontend's real names, without its process."""

    def __init__(self):
        self.models = ServedModels(CONFIG)

    async def set_adapters(self, served):
        self.models.set_adapters(served)

    async def adapters_in_use(self):
        return self.models.reachable_ids()


class Router:
    async def set_adapters(self, served_ids, needed_ids):
        self.served_ids, self.needed_ids = set(served_ids), set(needed_ids)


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
        frontend, router = Frontend(), Router()
        registry = AdapterRegistry(CONFIG, (), router, [Frontend(), frontend])
        with frontend.models.resolving():  # as while a request's prompt is tokenized
            used = await registry.add("x", "used", copy_nowhere)
            await registry.add("x", "last", copy_nowhere)
            await registry.drop_unused()
            assert adapter_files(used.id) and router.needed_ids - router.served_ids == {used.id}
        for source in [*map(str, range(80)), "last"]:
            last = await registry.add("x", source, copy_nowhere)
        await registry.add("alias", "last", copy_nowhere)
        await registry.remove("x")
        await registry.drop_unused()
        assert router.needed_ids == {last.id} and len(registry.needed()) == 1
        assert len(adapter_files("")) == 1 and adapter_files(last.id)
        await registry.remove("alias")
        await registry.drop_unused()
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
