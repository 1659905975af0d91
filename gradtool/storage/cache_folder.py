"""The location of gradtool's cache, and the eviction that bounds its size."""

from __future__ import annotations

import glob
import os
import shutil
import time
from contextlib import suppress

from gradtool.errors import UsageError

_DEFAULT_MEGABYTES = "1024"
_BLOCK_BYTES = 4096  # the smallest space that a file takes on disk
_IN_USE_SECONDS = 600  # the folders of running cluster jobs are marked as used much more often than this
_HEX = "[0-9a-f]"
# Only these are ever removed, since $GRADTOOL_CACHE may name a folder that holds other things.
_ENTRY_PATTERNS = (
    f"steps/{_HEX * 8}.bin",
    "steps/.*.gradtool-tmp",
    f"reports/{_HEX * 32}",
    f"cluster/results/{_HEX * 32}",
    f"cluster/logs-{'?' * 8}",
)


def cache_folder(purpose: str) -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.environ.get("GRADTOOL_CACHE") or os.path.join(base, "gradtool"), purpose)


def mark_used(entry: str) -> None:
    """Marks a cache entry as recently used. Sets the mtime, since many mounts keep no access times."""
    with suppress(OSError):
        os.utime(entry)


def trim_cache() -> None:
    """Removes the least recently used entries until the rest fit $GRADTOOL_CACHE_MB."""
    megabytes = os.environ.get("GRADTOOL_CACHE_MB") or _DEFAULT_MEGABYTES
    if not megabytes.isdecimal():
        raise UsageError(f"GRADTOOL_CACHE_MB must be a whole number of megabytes, not '{megabytes}'")
    entries = []
    for pattern in _ENTRY_PATTERNS:
        for path in glob.glob(glob.escape(cache_folder("")) + pattern):
            with suppress(OSError):  # another command may be trimming too
                entries.append((os.stat(path).st_mtime, _bytes_in(path), path))
    excess = sum(nbytes for _, nbytes, _ in entries) - (int(megabytes) << 20)
    for last_used, nbytes, path in sorted(entries):
        if excess <= 0:
            break
        with suppress(OSError):
            if not os.path.isdir(path):
                os.unlink(path)
            elif last_used < time.time() - _IN_USE_SECONDS:
                shutil.rmtree(path)
            else:
                continue
            excess -= nbytes


def _bytes_in(entry: str) -> int:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(entry) for name in names)
    return sum(max(os.path.getsize(path), _BLOCK_BYTES) for path in (entry, *inside))
