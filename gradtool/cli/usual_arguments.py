"""Parses a plain, valid command line from a command's typer annotations, without building typer's parser.

From 0.29, building it imports pydantic, which doubles gradtool's start-up time. Help, shell completion, unusual
spellings and every mistake are left to typer.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, get_args, get_origin

import typer
from typer.models import ArgumentInfo, ParameterInfo


def parse_usual(command: Callable[..., object], words: Sequence[str]) -> dict[str, Any] | None:
    """The arguments that typer would call `command` with, or None if typer has to decide."""
    with suppress(ValueError, KeyError, StopIteration, typer.BadParameter):
        return _parse(
            [_Parameter(declared) for declared in inspect.signature(command).parameters.values()], words
        )
    return None


class _Parameter:
    def __init__(self, declared: inspect.Parameter) -> None:
        self.name, self.default = declared.name, declared.default
        kind, info = get_args(declared.annotation)
        self.info: ParameterInfo = info
        self.kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
        self.is_list = get_origin(self.kind) is list
        self.texts: list[str] = []

    @property
    def flags(self) -> list[str]:
        # Within Annotated, typer keeps an option's first flag in `default`.
        named = [
            flag for flag in (self.info.default, *(self.info.param_decls or ())) if isinstance(flag, str)
        ]
        return [flag.partition("/")[0] for flag in named] or [f"--{self.name.replace('_', '-')}"]

    def value(self) -> Any:
        if self.texts:
            values = list(map(self._converted, self.texts))
            return values if self.is_list else values[-1]
        if self.default is inspect.Parameter.empty:
            raise ValueError(self.name)
        return self.default

    def _converted(self, text: str) -> Any:
        kind, info = get_args(self.kind)[0] if self.is_list else self.kind, self.info
        if info.parser:
            return info.parser(text)
        if kind is bool:
            return True
        if kind is str or text in get_args(kind):  # the choices of a Literal
            return text
        is_count = kind is int and text.isascii() and text.isdigit()
        if is_count and (info.min or 0) <= int(text) and (info.max is None or int(text) <= info.max):
            return int(text)
        raise ValueError(text)


def _parse(parameters: list[_Parameter], words: Sequence[str]) -> dict[str, Any]:
    arguments = [parameter for parameter in parameters if isinstance(parameter.info, ArgumentInfo)]
    options = {flag: option for option in parameters if option not in arguments for flag in option.flags}
    rest, waiting = iter(words), iter(arguments)
    argument = None
    for word in rest:
        if word.startswith("-") and word != "-":
            options[word].texts.append(word if options[word].kind is bool else next(rest))
        else:
            argument = argument if argument and argument.is_list else next(waiting)
            argument.texts.append(word)
    return {parameter.name: parameter.value() for parameter in parameters}
