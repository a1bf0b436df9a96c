import pytest

from tests.support.clusters import run_cli


@pytest.mark.parametrize(
    ("arguments", "hint"), [(["up", "--tensor-parallel-size", "2"], "--tp"), (["serve", "gpt2"], "up --model")]
)
def test_a_habit_from_vllm_is_answered_with_our_name_for_it(arguments, hint):
    done = run_cli(*arguments, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert hint in done.stderr


def test_the_version_is_printed():
    assert run_cli("--version").stdout.startswith("clusterctl 0.")
