"""Describes what programs can rely on. At a release, `python -m tests.stored.surface` writes it down."""

import contextlib
import csv
import inspect
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import typer

import gradtool
from gradtool.cli.main import build_app, run

RELEASED = Path(__file__).with_name("surface.json")
SAMPLES = Path(__file__).parents[2] / "sample_checkpoints"
# Sound, faulty and missing inputs, so that each exit code and each optional key turns up.
CALLS = [
    "norm {samples}/healthy_f32.safetensors -p 2 -p inf",
    "norm {samples}/healthy_f32.safetensors --group-depth 1",
    "norm {samples}/healthy_f32.safetensors --fail-above 1e-9",
    "norm {samples}/healthy_f32.safetensors {scratch}/missing",
    "check {samples}/healthy_bf16.safetensors",
    "check {samples}/nan_backward.safetensors",
    "info {samples}/healthy_f32.safetensors",
    "stats {samples}/healthy_f32.safetensors",
    "clip {samples}/healthy_f32.safetensors --max-norm 0.01 -o {scratch}/clipped --force",
    "clip {samples}/nan_backward.safetensors --max-norm 0.01 -o {scratch}/refused",
    "diff {samples}/healthy_f32.safetensors {samples}/healthy_f32.safetensors",
    "diff {samples}/healthy_f32.safetensors {samples}/nan_backward.safetensors",
    "combine {samples}/healthy_f32.safetensors {samples}/healthy_f32.safetensors --mean -o {scratch}/sum --force",
    "timeline {samples}/diverged_run --log {samples}/diverged_run/log.csv",
    "timeline {samples}/diverged_run {scratch}/missing -p 1",
    "diagnose {samples}/healthy_f32.safetensors",
    "diagnose {samples}/overflow_fp16.safetensors",
    "diagnose {samples}/nan_backward.safetensors",
    "diagnose {samples}/diverged_run --log {samples}/diverged_run/log.csv",
    "diagnose {samples}/diverged_run {scratch}/missing",
]
CALLS_WITH_NO_REPORT = ["convert {scratch}/array.npy -o {scratch}/converted", "recover {scratch}"]


def flags():
    def described(option):
        kind = getattr(option, "type_descriptor", None) or option.type  # by typer's version
        choices = sorted(getattr(choice, "value", choice) for choice in getattr(kind, "choices", None) or ())
        return {
            "takes_value": not getattr(option, "is_flag", False),
            "repeats": option.multiple,
            "choices": choices,
        }

    return {
        name: {
            flag: described(option)
            for option in command.params
            for flag in option.opts
            if flag.startswith("-")
        }
        for name, command in typer.main.get_command(build_app([])).commands.items()
    }


def _parameters(function):
    return [
        {
            "name": one.name,
            "kind": one.kind.name,
            "default": None if one.default is one.empty else repr(one.default),
        }
        for one in inspect.signature(function).parameters.values()
    ]


def _members(name, thing):
    """A signature for what can be called, and None for any other attribute."""
    if inspect.isfunction(thing) or (inspect.isclass(thing) and not issubclass(thing, Exception)):
        yield name, _parameters(thing)
    else:
        yield name, None
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("gradtool")]
        for member in sorted({key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}):
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                yield from _members(f"{name}.{member}", getattr(thing, member, None))


def signatures():
    names = [*gradtool.__all__, "LightningRecorder", "TrainerRecorder"]
    return dict(member for name in names for member in _members(name, getattr(gradtool, name)))


def inherited(name):
    """A released method may be left to a framework's base class, where a subclass's `super()` still finds it."""
    owner, _, member = name.partition(".")
    return dict(_members(name, getattr(getattr(gradtool, owner), member)))


def _key_paths(value, path=""):
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            yield from _key_paths(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from _key_paths(member, f"{path}[]")


def outputs(call):
    with tempfile.TemporaryDirectory() as scratch:
        np.save(f"{scratch}/array.npy", np.ones(2))
        arguments = [word.format(samples=SAMPLES, scratch=scratch) for word in call.split()]

        def printed(*more):
            with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as stream:
                code = run([*arguments, *more])
            stream.seek(0)
            return code, stream.read()

        described = {"exit_code": printed()[0]}
        if call in CALLS:
            rows = [json.loads(line) for line in printed("--format", "jsonl")[1].splitlines()]
            described["json"] = sorted(set(_key_paths(json.loads(printed("--format", "json")[1]))))
            described["jsonl"] = sorted(set(_key_paths(rows)))
            described["csv"] = next(csv.reader(printed("--format", "csv")[1].splitlines()))
        return described


if __name__ == "__main__":
    calls = {call: outputs(call) for call in (*CALLS, *CALLS_WITH_NO_REPORT)}
    sections = {"flags": flags(), "signatures": signatures(), "outputs": calls}
    # One line for each entry keeps the file short and its diffs readable.
    bodies = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in sections.items()
    )
    RELEASED.write_text("{" + "\n},\n".join(bodies) + "\n}}\n")
