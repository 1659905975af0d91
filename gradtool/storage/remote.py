"""Reads fsspec URLs (S3, GCS, HTTP, the Hub) with range requests. Nothing is copied to disk."""

from __future__ import annotations

import errno
import hashlib
import io
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from gradtool.errors import DumpError, UsageError
from gradtool.names import shortened
from gradtool.storage.files import DumpFile, Version, copy_into, reading
from gradtool.storage.urls import hide_secrets, with_secrets

READERS = 16  # concurrent requests
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each retry
_BLOCK_BYTES = 4 << 20
_DIRECT_READ_BYTES = 2 << 20  # a read this large bypasses the block cache
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "Content-MD5", "Digest", "Last-Modified")
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
_VERSION_QUERY = re.compile(r"[?&](version_?id|generation)=", re.IGNORECASE)

Result = TypeVar("Result")
_file_systems: dict[str, Any] = {}
_statuses: dict[str, Status | OSError] = {}


class Status(NamedTuple):
    is_folder: bool
    version: Version


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _file_system(url: str) -> Any:
    scheme = url.partition("://")[0].lower()
    if scheme not in _file_systems:
        try:
            import fsspec

            _file_systems[scheme] = fsspec.filesystem(scheme)
        except ImportError as error:
            raise UsageError(
                f'{scheme}:// needs an extra ({error}). In your clone of gradtool: pip install ".[remote]"'
            ) from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"{url}: {scheme}:// is not a protocol that fsspec can read ({error})") from None
    return _file_systems[scheme]


def _with_retries(request: Callable[[], Result]) -> Result:
    """Runs a request, and retries any failure that is not a clear refusal. Raises failures as OSErrors."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return request()
        except (UsageError, DumpError):
            raise
        except Exception as error:
            failure = _as_os_error(error)
            if failure.errno != errno.EIO or (pause := next(pauses, None)) is None:
                raise failure from None
            time.sleep(pause)


def _as_os_error(error: BaseException) -> OSError:
    # fsspec reports every HTTP failure as a missing file, with the real error as its cause.
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__ or error
    code = _http_status(error)
    if isinstance(error, FileNotFoundError) or code == 404:
        return FileNotFoundError(errno.ENOENT, "no such object or folder")
    text = shortened(hide_secrets(str(error).partition("\n")[0])) or type(error).__name__
    is_auth_error = "Credentials" in type(error).__name__ or type(error).__name__ == "RefreshError"
    if code in (401, 403) or isinstance(error, PermissionError) or is_auth_error:
        return PermissionError(errno.EACCES, f"access was refused ({text}); check the store's credentials")
    if isinstance(error, ValueError):
        return OSError(errno.EINVAL, text)
    return OSError(errno.EIO, f"could not be read in {len(_PAUSES) + 1} tries ({text})")


def _http_status(error: BaseException) -> object:
    """The HTTP status of an aiohttp, gcsfs or huggingface_hub error. gcsfs gives a 403 only as text."""
    if str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    return (
        getattr(error, "status", None)
        or getattr(error, "code", None)
        or getattr(response, "status_code", None)
    )


def status(url: str, *, refresh: bool = False) -> Status:
    """The URL's kind and version. The answer is cached, unless `refresh` is set."""
    if not _is_web(url) and _VERSION_QUERY.search(with_secrets(url)):  # s3fs and gcsfs would read the newest
        raise OSError(
            errno.EINVAL,
            "?versionId= and ?generation= are not supported; give a signed https:// link to that version",
        )
    system = _file_system(url)
    if refresh:
        system.invalidate_cache()
    if refresh or url not in _statuses:
        try:
            _statuses[url] = _status_of(url, _with_retries(lambda: system.info(with_secrets(url))))
        except OSError as error:  # cached too, so that later lookups do not repeat the retries
            _statuses[url] = error
    if isinstance(known := _statuses[url], OSError):
        raise known
    return known


def _status_of(url: str, info: dict[str, Any]) -> Status:
    if info["type"] == "directory" or (
        _is_web(url) and info.get("mimetype") == "text/html" and "?" not in with_secrets(url)
    ):
        return Status(True, (0, 0, 0, 0))
    if info.get("size") is None:
        raise OSError(errno.EINVAL, "the server does not report the file's size; pipe it in with curl")
    modified = next((info[key] for key in _TIME_KEYS if isinstance(info.get(key), datetime | float)), 0)
    # Whole seconds only if there is an ETag: a listing may give a finer time than the object's header does.
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    tags = [info[key] for key in _VERSION_KEYS if info.get(key)]
    written = int(seconds) * 10**9 if tags else int(seconds * 1e9)
    identity = int.from_bytes(hashlib.sha256(ascii(tags).encode()).digest()[:7], "little")
    # With no ETag and no time, the file is dated now, so that its results are never cached.
    return Status(
        False, (identity, int(info["size"]), written, written if tags or written else time.time_ns())
    )


def listing(folder: str) -> list[tuple[str, bool]]:
    """Lists a remote folder as (name, is_folder) pairs."""
    system, where = _file_system(folder), with_secrets(folder)
    where = where.rstrip("/") + "/" if _is_web(folder) else where
    prefix = str(system._strip_protocol(where)).rstrip("/") + "/"
    found = {}
    for info in _with_retries(lambda: system.ls(where, detail=True)):
        name = info["name"].removeprefix(prefix).rstrip("/")
        # Direct children only: a web page also links elsewhere, and some tools store a folder as an empty object.
        if info["name"].startswith(prefix) and name and "/" not in name and not urlsplit(name).query:
            is_plain = _is_web(folder) and {*"#?%"}.isdisjoint(unquote(name))
            found[unquote(name) if is_plain else name] = info["type"] == "directory"
    return list(found.items())


def forget() -> None:
    _statuses.clear()
    for system in _file_systems.values():
        system.invalidate_cache()


class RemoteFile(DumpFile):
    size: int
    version: Version
    readers = READERS
    gap_bytes = _BLOCK_BYTES

    _lock = threading.Lock()
    _blocks: OrderedDict[tuple[RemoteFile, int], Future[bytes]] = OrderedDict()  # noqa: RUF012 (shared by all files)

    def __init__(self, url: str) -> None:
        super().__init__(url)
        is_folder, self.version = status(url)
        if is_folder:
            raise DumpError(url, "is a folder, where a file is needed")
        self.size, self._last_read = self.version[1], threading.local()

    def _fetch(self, start: int, stop: int) -> bytes:
        system, url = _file_system(self.path), with_secrets(self.path)

        def request() -> bytes:
            # The default `cat_file`, which hf:// uses, reads 5 MB ahead. The HTTP one would download the whole
            # file from a server that ignores ranges.
            if _is_web(url) or system.cat_file.__qualname__ == "AbstractFileSystem.cat_file":
                with system.open(url, "rb", cache_type="none", size=self.size) as file:
                    file.seek(start)
                    data: bytes = file.read(stop - start)
            else:
                data = system.cat_file(url, start=start, end=stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes arrived")
            return data

        try:
            return _with_retries(request) if start < stop else b""
        except OSError:
            self.verify()  # if the object changed, report that instead
            raise

    def read_some(self, offset: int, buffer: memoryview) -> int:
        data = self._fetch(offset, min(offset + len(buffer), self.size))
        buffer[: len(data)] = data
        return len(data)

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if len(ranges) < 2:
            return super().read_many(ranges)
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(lambda extent: self.read(*extent), ranges))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer. Small sequential reads are served from cached blocks, to save requests."""
        stop = offset + len(buffer)
        is_sequential = 0 <= offset - getattr(self._last_read, "offset", -_BLOCK_BYTES) < _BLOCK_BYTES // 64
        self._last_read.offset = stop
        if (
            len(buffer) >= _DIRECT_READ_BYTES
            or stop > self.size
            or not (is_sequential or (self, offset // _BLOCK_BYTES) in self._blocks)
        ):
            super().read_into(offset, buffer)
            return
        while buffer:
            index, within = divmod(offset, _BLOCK_BYTES)
            with reading(self.path):
                count = copy_into(buffer, memoryview(self._block(index)), within)
            offset, buffer = offset + count, buffer[count:]

    def _block(self, index: int) -> bytes:
        pending: Future[bytes] = Future()
        with self._lock:
            block = self._blocks.setdefault((self, index), pending)
            self._blocks.move_to_end((self, index))
            if len(self._blocks) > 2 * READERS:
                self._blocks.popitem(last=False)
        if block is pending:
            try:
                pending.set_result(
                    self._fetch(index * _BLOCK_BYTES, min((index + 1) * _BLOCK_BYTES, self.size))
                )
            except BaseException as error:  # or the other threads would wait forever
                pending.set_exception(error)
        return block.result()

    def truncation_error(self, offset: int) -> DumpError:
        return DumpError(self.path, "is cut short: some tensor data is missing")

    def verify(self) -> None:
        with reading(self.path):
            self.require_unchanged(status(self.path, refresh=True).version)


class _Stream(io.RawIOBase):
    """A RemoteFile as a standard binary stream."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._file.size - self._position), 0)
        if count:
            self._file.read_into(self._position, memoryview(buffer)[:count])
            # At the end, check that all the reads saw the same version.
            if self._position and self._position + count == self._file.size:
                self._file.verify()
        self._position += count
        return count


def open_stream(url: str) -> BinaryIO:
    return io.BufferedReader(_Stream(RemoteFile(url)), 1 << 16)
