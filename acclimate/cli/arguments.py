"""Keeps a camera's address secret when it is typed in the wrong place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from acclimate.errors import InputError
from acclimate.redaction import looks_like_an_address, redacted

_TAKE_ADDRESSES = ("source", "sources", "ray")
# Typer exports no name for it, and has it from Click or from a copy of Click.
_UsageError: Any = typer.BadParameter.__base__


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:  # the help is raised as an error
            return super().parse_args(ctx, args)
        with _redacted_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _redacted_errors():
            return super().invoke(ctx)


class Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        """Errors quote the other arguments, and files are named after them."""
        for name, given in ctx.params.items():
            for text in map(str, given if isinstance(given, list | tuple) else [given]):
                if name not in _TAKE_ADDRESSES and _is_misplaced(text):
                    raise InputError(
                        f"{redacted(text)} is not a model, a file or a setting. "
                        "An address goes among the sources, after the model"
                    )
        return super().invoke(ctx)


def _is_misplaced(text: str) -> bool:
    return looks_like_an_address(text) and not os.path.lexists(text)


@contextmanager
def _redacted_errors() -> Iterator[None]:
    try:
        yield
    except _UsageError as error:
        error.message = redacted(error.message)
        raise
