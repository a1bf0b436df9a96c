import pytest
from ray._raylet import node_labels_match_selector

from cluster.hosts.tasks import plan_host, read_logs
from cluster.model_setup import _find_here
from cluster.runtime.placement import PlacementRule, bound_stores
from cluster.runtime.reservation import suits
from kv_store import StoreSpec
from llm_engine.backends.cpu import host
from llm_engine.checkpoint.source.find import fetch_checkpoint
from llm_engine.config import DEFAULT_MODEL, EngineOptions
from llm_engine.planning.host_memory import NO_OTHER_PARTS
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint


def test_the_router_finds_a_hub_models_tokenizer_by_the_commit_of_another_host(tmp_path):
    folder = fetch_checkpoint(DEFAULT_MODEL, None, print)
    assert _find_here(DEFAULT_MODEL, str(tmp_path / "snapshots" / folder.name), print) == str(folder.resolve())
    with pytest.raises(StartError, match=r"has no .*absent, whose tokenizer the router needs"):
        _find_here(str(tmp_path / "absent"), str(tmp_path / "absent"), print)


def test_a_late_host_computes_like_the_cluster_if_it_can_and_needs_the_models_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is restored

    def arithmetic(folder, preferred):
        return plan_host(EngineOptions(str(folder), device="cpu"), 1, NO_OTHER_PARTS, (), preferred, True).arithmetic

    monkeypatch.setattr(host, "host_features", lambda: frozenset(["avx2", "fma", "f16c"]))
    assert [arithmetic(tiny_checkpoint(), each).split("/")[1] for each in ("generic", "avx512")] == ["generic", "avx2"]
    with pytest.raises(StartError, match=r"no folder .*absent; copy or mount"):
        arithmetic(tmp_path / "absent", None)


def test_a_node_suits_a_worker_by_its_labels_its_resources_and_its_gpus():
    node = {"Resources": {"CPU": 8, "GPU": 2, "seat": 1}, "Labels": {"pool": "big"}}
    assert suits(node, PlacementRule({}, {"pool": "in(big,small)"}, 1), 2, "cuda")
    assert not suits(node, PlacementRule({}, {"pool": "!big"}, 1), 1, "cpu")
    assert not suits(node, PlacementRule({"seat": 1}, {}, 1), 2, "cpu")
    assert not suits(node, PlacementRule({}, {}, 1), 3, "cuda")


@pytest.mark.parametrize("selector", ["a", "!a", "in(a,b)", "!in(a,b)", "in(b, a)", "!in(b)", "index"])
@pytest.mark.parametrize("labels", [{}, {"pool": "a"}, {"pool": "b"}, {"pool": "index"}])
def test_labels_are_matched_as_ray_matches_them(selector, labels):
    node = {"Resources": {"CPU": 1}, "Labels": labels}
    rule = PlacementRule({}, {"pool": selector}, 1)
    assert suits(node, rule, 1, "cpu") == node_labels_match_selector(labels, rule.labels)


def test_logs_are_read_once_each_across_a_rotation(tmp_path):
    log, positions, copy = tmp_path / "decode-0.log", {}, bytearray()

    def catch_up():
        while added := read_logs(tmp_path, positions):
            positions[log.name], text = added[log.name]
            copy.extend(text)

    log.write_text("one\n")
    catch_up()
    with log.open("a") as file:
        file.write("two\n")
    log.rename(tmp_path / "decode-0.log.1")
    log.write_text("three\n")
    catch_up()
    assert copy == b"one\ntwo\nthree\n"


def test_folders_sockets_and_loopback_are_bound_to_their_host():
    bound = ["vineyard:///run/v", "file:///kv", "valkey:///run/v", "valkey://localhost:1", "valkey://[::1]:1"]
    specs = [StoreSpec(url, 1) for url in (*bound, "valkeys://192.0.2.1:1")]
    assert bound_stores(specs) == tuple(range(len(bound)))


def test_resources_and_labels_are_read_or_refused_by_name():
    assert PlacementRule.parse("decode", ["CPU = 8"], ["zone=in(a,b)"], 1) == PlacementRule(
        {"CPU": 8}, {"zone": "in(a,b)"}, 1
    )
    for wrong in (["seat"], ["seat=many"], ["seat=nan"], ["seat=0"], ["GPU=2"], ["seat=1", "seat=2"]):
        with pytest.raises(StartError, match="--decode-resource"):
            PlacementRule.parse("decode", wrong, [], 1)
