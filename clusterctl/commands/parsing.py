"""What every command adds to Typer's parsing and to its `--help`."""

import textwrap
from collections import defaultdict
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from clusterctl.launch.other_servers import BY_COMMAND, our_flag

_NAME_COLUMNS = 28


class FlagError(typer.TyperException):
    """The flags cannot be parsed. The message is one line, with the cause and the remedy."""

    exit_code = 2


class Command(TyperCommand):
    """A command that refuses two values for one flag, knows other servers' flags, and has help that cuts no name."""

    def make_parser(self, ctx: Any) -> Any:
        """Return a parser that keeps every value of a flag, and checks them. Typer's own takes the last in silence."""
        options = [each for each in self.params if isinstance(each, TyperOption) and not each.multiple]
        for option in options:
            option.multiple = True
        parser: Any = super().make_parser(ctx)
        for option in options:
            option.multiple = False
        parse = parser.parse_args

        def parse_and_check(args: list[str]) -> Any:
            try:
                values, rest, order = parse(list(args))
            except typer.TyperException as error:
                if type(error).__name__ == "NoSuchOption":
                    self._point_to_our_flag(ctx, args)
                raise
            for option in options:
                if option.name in values:
                    values[option.name] = self._only_value(option, values[option.name])
            return values, rest, order

        parser.parse_args = parse_and_check
        return parser

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the first sentence whole, for the list of commands."""
        return (self.help or "").partition(". ")[0].rstrip(".") + "."

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Print the flags in their groups. Lines break only at spaces, so that every name can be copied."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                if isinstance(parameter, TyperOption):
                    sections[parameter.rich_help_panel or "Options"].append(record)
                else:
                    sections["Arguments"].append((parameter.metavar or record[0], record[1]))
        indent = " " * _NAME_COLUMNS
        wrapper = textwrap.TextWrapper(formatter.width, indent, indent, break_long_words=False, break_on_hyphens=False)
        for title, records in sections.items():
            formatter.write(f"\n{title}:\n")
            for name, text in records:
                name, text = f"  {name}  ", wrapper.fill(text)
                fits = len(name) <= _NAME_COLUMNS
                formatter.write(f"{name}{text[len(name) :]}\n" if fits else f"{name.rstrip()}\n{text}\n")

    def _only_value(self, option: TyperOption, values: list[object]) -> object:
        flag = option.opts[0]
        first, *others = dict.fromkeys(values)
        if not others:
            return first
        if option.secondary_opts:
            raise FlagError(f"{flag} and {option.secondary_opts[0]} contradict each other; keep one")
        raise FlagError(f"{flag} takes one value, but was given {first!r} and {others[0]!r}; keep one")

    def _point_to_our_flag(self, ctx: Any, args: list[str]) -> None:
        known = {flag for option in self.get_params(ctx) for flag in (*option.opts, *option.secondary_opts)}
        for flag in (word.partition("=")[0] for word in args if word.startswith("-")):
            if flag not in known and (ours := our_flag(flag, BY_COMMAND.get(self.name or "", {}))):
                raise FlagError(f"there is no {flag} here; `{self.name}` has {ours}")


class CommandGroup(TyperGroup):
    """A group of commands that prints its help when it is given none of them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:
            typer.echo(ctx.get_help())
            raise typer.Exit(2)
        return super().parse_args(ctx, args)
