from dataclasses import replace
from pathlib import Path

import pytest

from cluster.hosts.tasks import prepare_host, read_logs
from cluster.runtime.placement import Placement, bound_stores
from kv_store import StoreSpec
from llm_engine.kernels import host
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.config import EngineOptions
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint


@pytest.mark.slow
def test_a_host_finds_a_hub_model_by_its_commit(tmp_path):
    config = plan_engine(EngineOptions(device="cpu"))
    elsewhere = replace(config, folder=str(tmp_path / "snapshots" / Path(config.folder).name))
    assert prepare_host(elsewhere, tmp_path / "run" / "cores") == config
    assert (tmp_path / "run" / "cores").exists()


def test_a_host_without_the_folder_the_weights_or_the_instructions_is_refused(tmp_path, monkeypatch):
    config, board = plan_engine(EngineOptions(str(tiny_checkpoint()), device="cpu")), tmp_path / "cores"
    with pytest.raises(StartError, match=r"no folder .*absent; copy or mount"):
        prepare_host(replace(config, folder=str(tmp_path / "absent")), board)
    with pytest.raises(StartError, match="holds other weights"):
        prepare_host(replace(config, folder=str(tiny_checkpoint(seed=1))), board)
    monkeypatch.setattr(host, "host_features", frozenset)
    with pytest.raises(StartError, match="cannot run the kernels cpu/avx2"):
        prepare_host(replace(config, arithmetic=f"cpu/avx2/{host.KERNEL_VERSION}"), board)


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
    assert Placement.parse("decode", ["CPU = 8"], ["zone=in(a,b)"], 1) == Placement({"CPU": 8}, {"zone": "in(a,b)"}, 1)
    for wrong in (["seat"], ["seat=many"], ["seat=nan"], ["seat=0"], ["GPU=2"], ["seat=1", "seat=2"]):
        with pytest.raises(StartError, match="--decode-resource"):
            Placement.parse("decode", wrong, [], 1)
