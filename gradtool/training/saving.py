"""Saves a model's gradients as safetensors, and loads them again."""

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
from gradtool.training.gradient_stats import combined, local_figures
from gradtool.training.gradients import named_gradients, named_parameters, with_loss_scale
from gradtool.training.rank_group import RankGroup, rank_group_of
from gradtool.training.ranks import rank_and_world
from gradtool.training.slices import is_held, is_same_replica, offsets_of, unstrided
from gradtool.training.store_all_gather import StoreAllGather

PathLike = str | os.PathLike[str]
_TIMEOUT = 1800  # seconds, as for torch's own collectives
# FSDP1, DeepSpeed and Megatron set these on parameters whose gradients they keep outside `.grad`.
_FLAT_GRADIENT_ATTRIBUTES = {"_fsdp_flattened", "_is_flat_param", "_hp_mapping", "ds_id", "main_grad"}


def rank_file(folder: str, rank_group: RankGroup) -> str:
    return os.path.join(folder, f"rank{rank_group.rank}.safetensors")


def shards_to_write(
    gradients: Mapping[str, Tensor], record: Provenance, rank_group: RankGroup, holders: Mapping[str, int]
) -> tuple[dict[str, Tensor], Provenance]:
    """The shards that this rank must write so that each element is stored once, and the metadata for their file.

    Every rank of the model must call it. `holders` maps each name, in the model's order, to the first rank of the
    replica to store.
    """
    shards = {
        name: unstrided(live.reduced(gradient)) for name, gradient in gradients.items() if is_held(gradient)
    }
    shapes = {name: stored_shape(gradient) for name, gradient in shards.items()}
    record = rank_group.shard_metadata(record, tuple(holders), shapes)
    rank = rank_group.rank or 0
    return {
        name: gradient for name, gradient in shards.items() if is_same_replica(gradient, rank, holders[name])
    }, record


def write_gradients(gradients: Mapping[str, Tensor], path: str, record: Provenance) -> None:
    """Writes this rank's values to one file. If `record` has global shapes, it marks them as slices, with offsets."""
    metadata = replace(record, order=record.order or tuple(gradients)).as_metadata()
    if record.shapes is not None and record.boxes is None:
        metadata |= offsets_metadata({name: offsets_of(gradient) for name, gradient in gradients.items()})
    tensors = []
    for name, gradient in gradients.items():
        if gradient.dtype not in STORED_TYPES:
            raise UsageError(f"the gradient of '{name}' is {gradient.dtype}, which safetensors cannot store")
        shard = live.local(gradient)
        tensors.append(
            NewTensor(name, STORED_TYPES[shard.dtype], stored_shape(shard), partial(byte_blocks, shard))
        )
    with writing(path):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    write_tensors(path, tensors, metadata, overwrite=True)


@eager
def save_grads(model: nn.Module, path: PathLike, step: int | None = None, scaler: Any = None) -> None:
    """Writes the model's gradients to a safetensors file, atomically. Call it after backward and before clipping.

    Values are stored unchanged. The parameter order, step, rank and loss scale go in the metadata. An existing file
    is replaced.

    If the gradients are DTensors, every rank must call it. Given a folder, or a different path on each rank, each
    rank writes only its shards. Given the same file on all ranks, they gather the gradients to the first rank's host
    memory. FSDP1, DeepSpeed and Megatron models raise ValueError; use a `Recorder` with `every=N` for them.

    Args:
        step: The training step, by which `timeline` and `diagnose` order the files.
        scaler: A GradScaler, or the loss scale as a number. The commands divide it out when they read the file.
    """
    path = os.fspath(path)
    parameters = named_parameters(model)
    if any(not _FLAT_GRADIENT_ATTRIBUTES.isdisjoint(vars(parameter)) for parameter in parameters.values()):
        raise UsageError(
            "save_grads cannot read the gradients of FSDP1, DeepSpeed or Megatron, which are not in `.grad`; "
            "use a Recorder with every=N"
        )
    gradients, scale = with_loss_scale(named_gradients(parameters), parameters, scaler)
    gradients = {name: live.reduced(gradient) for name, gradient in gradients.items()}
    if not gradients:
        warn("no parameter has a gradient; call save_grads after backward and before zero_grad")
    record = Provenance(step=None if step is None else int(step), loss_scale=scale)
    if (
        not any(map(live.is_distributed, gradients.values()))
        or not (rank_group := rank_group_of(model)).is_sharded
    ):
        rank, world = rank_and_world()
        held = {name: gradient for name, gradient in gradients.items() if is_held(gradient)}
        write_gradients(held, path, replace(record, rank=rank, world_size=world))
        return
    holders, is_same_path = _agree_on_holders(gradients, rank_group, os.path.abspath(path))
    is_folder = path.endswith(os.sep) or os.path.isdir(path)
    if is_folder or not is_same_path:
        slices, record = shards_to_write(gradients, record, rank_group, holders)
        write_gradients(slices, rank_file(path, rank_group) if is_folder else path, record)
    elif gathered := _gather(gradients, rank_group, holders):
        write_gradients(gathered, path, replace(record, rank=rank_group.label))


def _agree_on_holders(
    gradients: Mapping[str, Tensor], rank_group: RankGroup, path: str
) -> tuple[dict[str, int], bool]:
    """Returns, on every rank, the first rank of each tensor's replica to store, and whether all gave the same path."""
    store = StoreAllGather(f"save/{zlib.crc32(repr(rank_group.ranks).encode())}", rank_group.rank or 0)
    local = local_figures(gradients, rank_group.rank or 0), path
    if not rank_group.is_first:
        store.post("figures", local)
        posts = store.collect("agreed", [rank_group.first], _TIMEOUT)
        if not posts:
            raise UsageError(f"every rank must call save_grads, but rank {rank_group.first} did not")
        agreed: tuple[dict[str, int], bool] = posts[rank_group.first]
        return agreed
    parts, paths = zip(local, *store.collect("figures", rank_group.ranks, _TIMEOUT).values(), strict=True)
    whole = combined(parts)
    agreed = dict(zip(whole.layout.names, whole.holders, strict=True)), len(set(paths)) == 1
    store.post("agreed", agreed)
    return agreed


def _gather(
    gradients: Mapping[str, Tensor], rank_group: RankGroup, holders: Mapping[str, int]
) -> dict[str, Tensor]:
    """Gathers the whole gradients on the model's first rank. Returns {} on the other ranks."""
    gathered = {}
    for name, holder in holders.items():
        values: list[Any] = [None]
        if name in gradients and is_held(gradients[name]):
            whole = live.whole(unstrided(gradients[name]))
            values = [live.local(whole).cpu() if rank_group.rank == holder else None]
        if holder != rank_group.first and rank_group.rank == holder:
            dist.send_object_list(values, rank_group.first)
        elif holder != rank_group.first and rank_group.is_first:
            dist.recv_object_list(values, holder)
        if rank_group.is_first:
            gathered[name] = values[0]
    return gathered


@eager
def load_grads(path: PathLike) -> dict[str, Tensor]:
    """Loads a dump as a dict of CPU tensors, in the recorded parameter order.

    `path` is a file, a folder of shards, or a URL. Shards and slices are joined into whole tensors. Values are as
    stored: a loss scale is not divided out. Raises GradtoolError if the dump is missing or damaged.
    """
    dump = open_dump(discover_one(without_secrets(os.fspath(path))), warn, seekable=True)
    loaded = {}
    for tensor in dump.tensors:
        if not hasattr(torch, str(tensor.dtype.torch_name)):
            raise DumpError(
                dump.path, f"'{tensor.name}' is {tensor.dtype.name}, which this version of torch lacks"
            )
        data = bytearray(tensor.nbytes)
        if data:
            read_elements(tensor, 0, memoryview(data))
        loaded[tensor.name] = from_bytes(data, tensor.dtype, tensor.shape)
    dump.verify()
    return loaded
