import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def stubs(folder):
    return {path.name: path.read_text() for path in (folder / "clusterctl_api/v1").glob("*_pb2*")}


def test_the_committed_stubs_are_those_of_the_proto_files(tmp_path):
    subprocess.run([ROOT / "scripts/generate-stubs", tmp_path], env=os.environ | {"PYTHON": sys.executable}, check=True)
    assert len(stubs(tmp_path)) == 6
    assert stubs(ROOT / "proto") == stubs(tmp_path), "run scripts/generate-stubs"
