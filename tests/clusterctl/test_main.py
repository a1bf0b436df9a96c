import re

import pytest
import typer

from clusterctl.__main__ import app
from clusterctl.commands.parsing import FlagError
from clusterctl.launch.other_servers import BY_COMMAND
from tests.support.clusters import run_cli

ROOT = typer.main.get_command(app)
GROUPS = {name: group for name, group in ROOT.commands.items() if hasattr(group, "commands")}
COMMANDS = {name: command for name, command in ROOT.commands.items() if name not in GROUPS}
COMMANDS |= {f"{name} {word}": command for name, group in GROUPS.items() for word, command in group.commands.items()}


def parse(name, *arguments):
    return COMMANDS[name].make_context(name, list(arguments)).params


def flags_of(name):
    return {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["up", "--tensor-parallel-size", "2"], "--tp"),
        (["serve", "gpt2"], "up --model"),
        (["up", "--decode", "1", "--decode=2"], "'1' and '2'"),
    ],
)
def test_a_habit_from_another_server_is_answered_in_one_line(arguments, hint):
    done = run_cli(*arguments, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert hint in done.stderr


@pytest.mark.parametrize(
    ("name", "arguments", "ours"),
    [
        ("up", ["-tp", "2"], "--tp"),
        ("up", ["--tp", "2", "--context-length=9"], "--max-model-len"),
        ("doctor", ["--max_num_batched_tokens", "9"], "--token-budget"),
        ("generate", ["hello", "--temp", "0"], "--temperature"),
        ("bench", ["--num-prompts", "9"], "--requests"),
    ],
)
def test_the_flags_of_vllm_sglang_and_llama_cpp_point_to_ours(name, arguments, ours):
    with pytest.raises(FlagError, match=f"`{name}` has {ours}$"):
        parse(name, *arguments)


def test_every_flag_that_is_pointed_to_exists():
    for name, table in BY_COMMAND.items():
        assert table.keys() <= flags_of(name)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_that_takes_one_value_refuses_two_that_differ(name):
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option" and not each.multiple]
    assert options
    for option in options:
        flag = option.opts[0]
        if option.secondary_opts:
            with pytest.raises(FlagError, match=f"{flag} and {option.secondary_opts[0]} contradict"):
                parse(name, option.secondary_opts[0], flag)
        elif not option.is_flag:
            with pytest.raises(FlagError, match=f"{flag} takes one value, but was given '2' and '3'"):
                parse(name, flag, "2", f"{flag}=3")


def test_a_flag_may_repeat_its_value_and_a_list_may_have_several():
    given = parse("up", "--decode=2", "--decode", "2", "--store=a", "--store=b", "--detach", "--detach")
    assert (given["decode"], list(given["store"]), given["detach"]) == ("2", ["a", "b"], True)


def test_times_take_units_and_a_bare_number_is_seconds():
    given = parse("bench", "--ttft-slo=2s", "--tpot-slo=80ms", "--timeout=5m")
    assert (given["ttft_slo"], given["tpot_slo"], given["timeout"], parse("bench")["timeout"]) == (2, 0.08, 300, 600)
    assert [parse("generate", "hello", f"--timeout={time}")["timeout"] for time in ("500ms", "30000")] == [0.5, 30000]


@pytest.mark.parametrize("flag", ["--ttft-slo", "--tpot-slo", "--itl-slo"])
def test_bench_refuses_an_objective_without_a_unit(flag):
    with pytest.raises(typer.BadParameter, match="give it a unit, as in 80ms or 80s") as refused:
        parse("bench", f"{flag}=80")
    assert flag in refused.value.format_message()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_with_every_name_whole_and_no_type(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = COMMANDS[name].get_help(typer.Context(COMMANDS[name], info_name=name))
    assert {flag for flag in flags_of(name) if flag.startswith("--")} <= set(re.findall(r"--[\w-]+", text))
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"<\w+>|…", text)


def test_no_command_prints_the_help():
    done = run_cli(check=False)
    assert (done.returncode, done.stderr) == (2, "")
    assert "Start a cluster." in done.stdout


def test_the_version_is_printed():
    assert run_cli("--version").stdout.startswith("clusterctl 0.")
