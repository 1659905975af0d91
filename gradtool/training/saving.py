"""Gradients to and from safetensors files."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradtool.dumps.discovery import discover_one
from gradtool.dumps.gather import read_elements
from gradtool.dumps.opening import open_dump
from gradtool.errors import DumpError, UsageError
from gradtool.formats.new_file import NewTensor, write_tensors
from gradtool.formats.provenance import Provenance, offsets_metadata
from gradtool.formats.torch_tensors import STORED_TYPES, byte_blocks, from_bytes, stored_shape
from gradtool.messages import warn
from gradtool.storage.urls import without_secrets
from gradtool.storage.writer import writing
from gradtool.training import live
from gradtool.training.eager import eager
from gradtool.training.figures import combined, local_figures
from gradtool.training.gradients import named_gradients, named_parameters, with_scale
from gradtool.training.ranks import rank_and_world
from gradtool.training.slices import in_boxes, is_held, is_in_copy_of, offsets_of
from gradtool.training.store_all_gather import StoreAllGather
from gradtool.training.team import Team, team_of

PathLike = str | os.PathLike[str]
_PATIENCE = 1800  # seconds, as for torch's own collectives
_LIBRARY_MARKS = {"_fsdp_flattened", "_is_flat_param", "_hp_mapping", "ds_id", "main_grad"}


def rank_file(folder: str, team: Team) -> str:
    return os.path.join(folder, f"rank{team.rank}.safetensors")


def own_slices(
    gradients: Mapping[str, Tensor], record: Provenance, team: Team, holders: Mapping[str, int]
) -> tuple[dict[str, Tensor], Provenance]:
    """What this rank stores of a sharded model, so that each element is stored once. All of the team call it.

    `holders` has, in the model's order, the first rank of the copy of each tensor that is stored.
    """
    boxed = {
        name: in_boxes(live.reduced(gradient)) for name, gradient in gradients.items() if is_held(gradient)
    }
    shapes = {name: stored_shape(gradient) for name, gradient in boxed.items()}
    record = team.slices_record(record, tuple(holders), shapes)
    rank = team.rank or 0
    return {
        name: gradient for name, gradient in boxed.items() if is_in_copy_of(gradient, rank, holders[name])
    }, record


def write_gradients(gradients: Mapping[str, Tensor], path: str, record: Provenance) -> None:
    """As slices, if the record has the whole shapes."""
    metadata = replace(record, order=record.order or tuple(gradients)).as_metadata()
    if record.shapes is not None and record.boxes is None:
        metadata |= offsets_metadata({name: offsets_of(gradient) for name, gradient in gradients.items()})
    tensors = []
    for name, gradient in gradients.items():
        if gradient.dtype not in STORED_TYPES:
            raise UsageError(f"the gradient of '{name}' is {gradient.dtype}, which safetensors cannot hold")
        shard = live.local(gradient)
        tensors.append(
            NewTensor(name, STORED_TYPES[shard.dtype], stored_shape(shard), partial(byte_blocks, shard))
        )
    with writing(path):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    write_tensors(path, tensors, metadata, overwrite=True)


@eager
def save_grads(model: nn.Module, path: PathLike, step: int | None = None, scaler: Any = None) -> None:
    """Writes the model's gradients as an ordinary safetensors file, atomically. Call it before any clipping.

    Values are stored as they are; the parameter order, step, rank and loss scale go into the metadata.
    `scaler` is a GradScaler, or the scale as a number.

    If the gradients are DTensors, every rank calls it. Given a path of its own, or a folder, each writes just
    its slices. Given the same file's path, they gather the gradients to the first rank's host memory.
    """
    path = os.fspath(path)
    parameters = named_parameters(model)
    if any(not _LIBRARY_MARKS.isdisjoint(vars(parameter)) for parameter in parameters.values()):
        raise UsageError("FSDP1, DeepSpeed and Megatron keep no whole `.grad`; use a Recorder, with every=N")
    gradients, scale = with_scale(named_gradients(parameters), parameters, scaler)
    gradients = {name: live.reduced(gradient) for name, gradient in gradients.items()}
    if not gradients:
        warn("no parameter has a gradient; call save_grads after backward and before zero_grad")
    record = Provenance(step=None if step is None else int(step), loss_scale=scale)
    if not any(map(live.is_distributed, gradients.values())) or not (team := team_of(model)).is_sharded:
        rank, world = rank_and_world()
        held = {name: gradient for name, gradient in gradients.items() if is_held(gradient)}
        write_gradients(held, path, replace(record, rank=rank, world_size=world))
        return
    holders, is_one_path = _agreed(gradients, team, os.path.abspath(path))
    is_folder = path.endswith(os.sep) or os.path.isdir(path)
    if is_folder or not is_one_path:
        slices, record = own_slices(gradients, record, team, holders)
        write_gradients(slices, rank_file(path, team) if is_folder else path, record)
    elif gathered := _gathered(gradients, team, holders):
        write_gradients(gathered, path, replace(record, rank=team.label))


def _agreed(gradients: Mapping[str, Tensor], team: Team, path: str) -> tuple[dict[str, int], bool]:
    """Each tensor's holder, and whether all ranks gave the same path."""
    store = StoreAllGather(f"save/{zlib.crc32(repr(team.ranks).encode())}", team.rank or 0)
    own = local_figures(gradients, team.rank or 0), path
    if not team.is_first:
        store.post("figures", own)
        posts = store.collect("agreed", [team.first], _PATIENCE)
        if not posts:
            raise UsageError(f"every rank must call save_grads, but rank {team.first} did not")
        agreed: tuple[dict[str, int], bool] = posts[team.first]
        return agreed
    parts, paths = zip(own, *store.collect("figures", team.ranks, _PATIENCE).values(), strict=True)
    whole = combined(parts)
    agreed = dict(zip(whole.layout.names, whole.holders, strict=True)), len(set(paths)) == 1
    store.post("agreed", agreed)
    return agreed


def _gathered(gradients: Mapping[str, Tensor], team: Team, holders: Mapping[str, int]) -> dict[str, Tensor]:
    """On the team's first rank; empty on the others."""
    gathered = {}
    for name, holder in holders.items():
        values: list[Any] = [None]
        if name in gradients and is_held(gradients[name]):
            whole = live.whole(in_boxes(gradients[name]))
            values = [live.local(whole).cpu() if team.rank == holder else None]
        if holder != team.first and team.rank == holder:
            dist.send_object_list(values, team.first)
        elif holder != team.first and team.is_first:
            dist.recv_object_list(values, holder)
        if team.is_first:
            gathered[name] = values[0]
    return gathered


@eager
def load_grads(path: PathLike) -> dict[str, Tensor]:
    """A dump's tensors on the CPU, as stored and in the recorded order. Shards and slices are joined."""
    dump = open_dump(
        discover_one(without_secrets(os.fspath(path))),
        warn,
        seekable=True,
    )
    loaded = {}
    for tensor in dump.tensors:
        if not hasattr(torch, str(tensor.dtype.torch_name)):
            raise DumpError(
                dump.path, f"'{tensor.name}' is {tensor.dtype.name}, which this torch does not have"
            )
        data = bytearray(tensor.nbytes)
        if data:
            read_elements(tensor, 0, memoryview(data))
        loaded[tensor.name] = from_bytes(data, tensor.dtype, tensor.shape)
    dump.verify()
    return loaded
