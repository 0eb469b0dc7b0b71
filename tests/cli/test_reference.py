"""Check the help text, its examples and docs/cli.md against the commands."""

import shlex
from itertools import takewhile

import click
import pytest

from colibri.cli.app import cli
from colibri.cli.catalog import COMMANDS
from scripts import cli_reference


def test_generated_reference_is_current():
    page_text = cli_reference.PAGE_PATH.read_text(encoding="utf-8")
    assert page_text == cli_reference.render_page(), "run `python scripts/cli_reference.py`"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_has_examples_that_parse(name):
    for ctx in cli_reference.iter_contexts(click.Context(cli, info_name="colibri"), name):
        ctx.terminal_width = 78
        assert max(map(len, ctx.get_help().splitlines())) <= 80
        assert ctx.command.help
        assert ctx.command.examples
        assert all(p.help or p.hidden for p in ctx.command.params if isinstance(p, click.Option))
        for example in ctx.command.examples:
            _, separator, rest = example.partition(ctx.command_path)
            assert separator, example
            args = takewhile(lambda arg: arg[0] not in "<>|", shlex.split(rest, comments=True))
            values, extra, _ = ctx.command.make_parser(ctx).parse_args(list(args))
            assert not extra, example
            required = [param.name for param in ctx.command.params if param.required]
            assert all(isinstance(values.get(name), str | list | tuple) for name in required), (
                example
            )
