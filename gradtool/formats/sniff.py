"""Identifies a file by its first bytes, to pick a parser or to explain why it is not a dump.

Safetensors has no magic number, so other formats are considered only after its header has failed to parse.
"""

from __future__ import annotations

import re
import shlex

from gradtool.formats import limits
from gradtool.storage.stores import is_file

SNIFF_BYTES = 512
_LEGACY_TORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")  # of torch.save's format before zip
_DECOMPRESSORS = {
    b"\x1f\x8b": ("gzip", "zcat"),
    b"\x28\xb5\x2f\xfd": ("zstd", "zstdcat"),
    b"\xfd7zXZ": ("xz", "xzcat"),
    b"BZh": ("bzip2", "bzcat"),
    b"\x04\x22\x4d\x18": ("lz4", "lz4cat"),
}


def convertible_kind(start: bytes) -> str | None:
    """The file's format if `convert` can read it: `npy`, `npz` or `torch`. Else None."""
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"PK\x03\x04"):
        first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        is_torch = first_member.endswith((b"data.pkl", b"version", b"byteorder")) or b"/data/" in first_member
        is_torch |= first_member.endswith(b"/") and b"/data.pkl" in start  # packed again by zip
        if first_member.endswith(b".npy"):
            return "npz"
        return "torch" if is_torch else None
    if start.startswith(b"PK\x05\x06"):
        return "npz"  # with no arrays
    return "torch" if _is_pickle(start) and _LEGACY_TORCH_MAGIC in start[:32] else None


def _is_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def may_be_torch_save(prefix: bytes) -> bool:
    """Whether the first 8 bytes begin a zip or a pickle, and cannot be a safetensors header's length."""
    is_too_long = int.from_bytes(prefix, "little") > limits.HEADER_BYTES
    return is_too_long and (prefix.startswith(b"PK\x03\x04") or _is_pickle(prefix))


def _is_log_or_text(start: bytes) -> bool:
    return b"brain.Event" in start[:64] or (len(start) > 8 and not re.search(rb"[\x00-\x08]", start))


def _kind_of_text(start: bytes, text: bytes) -> str:
    if b"brain.Event" in start[:64]:
        return "a TensorBoard event file"
    return "JSON text" if text[:1] in (b"{", b"[") else "text"


def explain_wrong_format(start: bytes, path: str) -> str | None:
    """Says what kind of file this is and what to do with it, or None if its first bytes are not recognised."""
    quoted = "FILE" if path == "-" else shlex.quote(path)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start[4:9] == b"\0\0\0\0{":
        return None  # a damaged safetensors file, whose length only looks like a signature
    if (kind := convertible_kind(start)) == "torch":
        return "a torch.save file, where safetensors is needed"
    if kind:
        return f"a NumPy {kind} file, not safetensors; run `gradtool convert {quoted} -o OUT.safetensors`"
    if _is_pickle(start):
        return "a plain pickle, which torch.save did not write; save its tensors with torch.save or as safetensors"
    for magic, (name, tool) in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return f"{name}-compressed; pipe it in: `{tool} {quoted} | gradtool norm -`"
    if start.startswith(b"version "):
        return "a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start.startswith(b"GGUF"):
        return (
            "a GGUF model file, not safetensors; gradtool cannot read it, so save the tensors as safetensors"
        )
    if start[257:262] == b"ustar" or start.startswith(b"PK\x03\x04"):
        return f"a {'zip' if start.startswith(b'PK') else 'tar'} archive; unpack it first"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "a saved web page, not safetensors; if it was downloaded, download it again"
    if text[:1] == b"{" and (b'"weight_map"' in text or b'"total_size"' in text):
        return "a shard index; put it in the folder of its shards, under a name that ends in .index.json"
    if _is_log_or_text(start):
        kind = "a gradtool journal" if text.startswith(b'{"gradtool_journal"') else _kind_of_text(start, text)
        if not is_file(path):
            return f"{kind}, not safetensors; `gradtool diagnose --log -` reads a log from a pipe"
        return f"{kind}, not safetensors; `gradtool diagnose {quoted}` and `timeline` read logs and journals"
    if start and not any(start):
        return "starts with zeros where the header should be, as after a killed save; nothing can be read"
    return None
