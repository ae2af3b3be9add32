"""What all commands share: option groups, help pages, and printing a result."""

import json
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple, NoReturn, cast

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from pinprick.cli.options import VALUE_PARSERS, OptionGroup, build_options
from pinprick.cli.process import (
    CommandExit,
    ExitStatus,
    check_outputs,
    exit_on_error,
    invalidate_outputs,
)
from pinprick.errors import InputError


class CommandResult(NamedTuple):
    output: str | dict[str, Any]
    """Text or a JSON object. Nothing else is written to stdout."""
    exit_status: ExitStatus = ExitStatus.SUCCESS


class CommandGroup(TyperGroup):
    """Replaces Typer's main loop, which exits 1 on a broken pipe or an uncaught exception."""

    def main(
        self, args: Sequence[str] | None = None, prog_name: str | None = None, *_: Any, **__: Any
    ) -> NoReturn:
        arguments = list(sys.argv[1:] if args is None else args)
        with exit_on_error(arguments):
            try:
                if not {"-h", "--help"} & set(arguments):
                    # Done first, because no handler runs after SIGKILL.
                    invalidate_outputs(arguments, "The command is still running, or was killed.")
                    check_outputs(arguments)
                with self.make_context(prog_name, arguments.copy()) as context:
                    self.invoke(context)
            except typer.Exit as request:
                raise CommandExit(request.exit_code) from None
            except typer.TyperException as error:
                from typer.rich_utils import rich_format_error

                # A usage error quotes the offending argument, which may be a credential.
                invalidate_outputs(arguments, "Error: the command line is invalid. See stderr.")
                rich_format_error(cast(Any, error))
        raise CommandExit(int(ExitStatus.INVALID_INPUT))


def register_command(
    app: typer.Typer,
    name: str,
    callback: Callable[..., CommandResult],
    *groups: OptionGroup,
    exclude: Collection[str] = (),
) -> None:
    """Add a command that takes `callback`'s parameters and the options of `groups`.

    `callback` finds the group options that the user passed in `context.obj`, as API keywords.
    `exclude` names group options that this command does not take.
    """

    class Command(_BaseCommand):
        def get_group_options(self) -> list[TyperOption]:
            options = (option for group in groups for option in build_options(group))
            return [option for option in options if option.name not in exclude]

    app.command(name, cls=Command, context_settings={"allow_extra_args": True})(callback)


class _BaseCommand(TyperCommand):
    """Prints a `CommandResult`, and shows `MODEL` in help, not `{MODEL} <str>`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group_options = self.get_group_options()
        self.params[:0] = self._group_options
        self._arguments = [param for param in self.params if isinstance(param, TyperArgument)]
        # Typer's argument panel always has a type column, so describe arguments in paragraphs.
        for argument in self._arguments:
            argument.hidden = True
            self.help = f"{self.help}\n\n[bold]{argument.metavar}[/bold]: {argument.help}"

    def get_group_options(self) -> list[TyperOption]:
        raise NotImplementedError

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = (f"{a.metavar}" if a.required else f"[{a.metavar}]" for a in self._arguments)
        return ["[OPTIONS]", *names]

    def get_help_option(self, ctx: Any) -> TyperOption | None:
        option = super().get_help_option(ctx)
        if option is not None:
            option.metavar = ""
        return option

    def invoke(self, ctx: Any) -> None:
        stdout = sys.stdout
        # Redirected so that a model or attack that prints cannot corrupt the JSON output.
        with redirect_stdout(sys.stderr):
            if ctx.args:
                # The message omits the arguments: an unquoted --header puts its token there.
                raise InputError(
                    "Too many arguments. Put quotes around a value with a space, and join a list "
                    "with commas. --json takes no file: redirect it with > FILE."
                )
            ctx.obj = {
                name: VALUE_PARSERS[name](value) if name in VALUE_PARSERS else value
                for name in (option.name for option in self._group_options)
                if (value := ctx.params.pop(name)) is not None
            }
            output, exit_status = super().invoke(ctx)
            text = output if isinstance(output, str) else json.dumps(output, indent=2)
            print(text, file=stdout, flush=True)
        raise typer.Exit(int(exit_status))
