"""Parses a Hugging Face shard index (`*.index.json`), which says which file holds each tensor."""

from __future__ import annotations

import os
from typing import NamedTuple

from gradtool.errors import DumpError
from gradtool.formats import limits, strict_json
from gradtool.formats.sniff import SNIFF_BYTES, explain_wrong_format
from gradtool.formats.strict_json import JsonError, Members
from gradtool.names import shortened
from gradtool.storage.files import reading
from gradtool.storage.stores import open_stream


class Index(NamedTuple):
    shards: dict[str, list[str]]  # tensor names by the path of their shard
    total_size: float | None


def read_index(path: str) -> Index:
    with reading(path), open_stream(path) as file:
        raw = file.read(limits.INDEX_BYTES + 1)
    try:
        return parse_index(raw, os.path.dirname(path))
    except JsonError as error:
        # If the file is not JSON at all, say what it is instead.
        other = None if b"{" in raw[:8] else explain_wrong_format(raw[:SNIFF_BYTES], path)
        raise DumpError(path, other or f"the index {error}") from None


def parse_index(raw: bytes, folder: str) -> Index:
    if len(raw) > limits.INDEX_BYTES:
        raise JsonError(f"is over the limit of {limits.INDEX_BYTES:,} bytes")
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):  # saved again by a Windows editor
        raw = raw.decode("utf-16", "replace").encode()
    raw = raw.removeprefix(b"\xef\xbb\xbf")
    if raw.count(b'":') > limits.TENSORS + 1000:
        raise JsonError(f"holds more than {limits.TENSORS:,} tensors, which is the limit")
    document = strict_json.parse(raw)
    weight_map = _member(document, "weight_map")
    if type(weight_map) is not Members or not all(isinstance(shard, str) for _, shard in weight_map):
        raise JsonError("has no weight_map of tensors to files, so it is not a shard index")
    if (name := weight_map.repeated_key()) is not None:
        raise JsonError(f"lists '{shortened(name)}' twice, so it is unclear which shard holds it")
    paths = {shard: _shard_path(folder, shard) for shard in {shard for _, shard in weight_map}}
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map:
        shards.setdefault(paths[shard], []).append(name)
    return Index(shards, _total_size(_member(_member(document, "metadata"), "total_size")))


def _member(value: object, key: str) -> object:
    found = [member for name, member in value if name == key] if type(value) is Members else []
    if len(found) > 1:
        raise JsonError(f"has the key '{key}' twice")
    return found[0] if found else None


def _total_size(value: object) -> float | None:
    """Reads `total_size`, which may be an integer, a float, a string or absent."""
    try:
        return float(value) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def _shard_path(folder: str, shard: str) -> str:
    """The shard's path, which must be inside the folder. Symlinks may lead out, as in the Hugging Face cache."""
    relative = os.path.normpath(shard)
    if os.path.isabs(relative) or relative.split(os.sep)[0] in (os.pardir, os.curdir) or "\0" in shard:
        raise JsonError(f"names '{shortened(shard)}', which is not a file inside its folder")
    return os.path.join(folder, relative)
