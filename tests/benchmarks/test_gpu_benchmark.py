"""The GPU benchmark runs whole on a tiny model, and notices a wrong answer."""

import pytest

from benchmarks import gpu

pytestmark = pytest.mark.slow


def test_the_tiny_mode_measures_everything_and_finds_the_answers_right(capsys, tmp_path):
    assert gpu.main(["--tiny", "--folder", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    for line in ("decode, batch 1, greedy", "decode, batch 4, top-p", "prefill, 128 tokens", "folder store to pool"):
        assert line in output
    assert output.count(": right") == 3

    assert not gpu.check_answers(tmp_path, "cpu", list(range(9)), gpu.np.full(8, -6.0), 4)
    assert "WRONG" in capsys.readouterr().out
