"""Objects behind fsspec URLs, read in ranges. Nothing is copied to disk."""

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
from gradtool.storage.files import DumpFile, Version, reading
from gradtool.storage.urls import hide_secrets, with_secrets

READERS = 16  # requests under way at once
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each further try
_BLOCK_BYTES = 4 << 20
_OWN_REQUEST_BYTES = 2 << 20  # a read this large is worth one by itself
_MARKS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "Content-MD5", "Digest", "Last-Modified")
_TIMES = ("LastModified", "last_modified", "mtime", "created")
_VERSION_QUERY = re.compile(r"[?&](version_?id|generation)=", re.IGNORECASE)

Result = TypeVar("Result")
_systems: dict[str, Any] = {}
_statuses: dict[str, Status | OSError] = {}


class Status(NamedTuple):
    is_folder: bool
    version: Version


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _system(url: str) -> Any:
    scheme = url.partition("://")[0].lower()
    if scheme not in _systems:
        try:
            import fsspec

            _systems[scheme] = fsspec.filesystem(scheme)
        except ImportError as error:
            raise UsageError(
                f'{scheme}:// needs an extra ({error}). In your clone of gradtool: pip install ".[remote]"'
            ) from None
        except (ValueError, TypeError) as error:
            raise UsageError(f"{url}: {scheme}:// is no store that can be read ({error})") from None
    return _systems[scheme]


def _tried(request: Callable[[], Result]) -> Result:
    """Each store has exceptions of its own. Those that are no clear refusal may pass, and are tried again."""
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
    # fsspec calls any failure over HTTP a missing file, and gives the real one as its cause.
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        error = error.__cause__ or error
    code = _http_status(error)
    if isinstance(error, FileNotFoundError) or code == 404:
        return FileNotFoundError(errno.ENOENT, "no such object or folder")
    text = shortened(hide_secrets(str(error).partition("\n")[0])) or type(error).__name__
    is_about_login = "Credentials" in type(error).__name__ or type(error).__name__ == "RefreshError"
    if code in (401, 403) or isinstance(error, PermissionError) or is_about_login:
        return PermissionError(errno.EACCES, f"access was refused ({text}); check the store's credentials")
    if isinstance(error, ValueError):
        return OSError(errno.EINVAL, text)
    return OSError(errno.EIO, f"could not be read in {len(_PAUSES) + 1} tries ({text})")


def _http_status(error: BaseException) -> object:
    """Where aiohttp, gcsfs and huggingface_hub keep it. gcsfs gives a 403 only as text."""
    if str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    return (
        getattr(error, "status", None)
        or getattr(error, "code", None)
        or getattr(response, "status_code", None)
    )


def status(url: str, *, afresh: bool = False) -> Status:
    if not _is_web(url) and _VERSION_QUERY.search(with_secrets(url)):  # s3fs and gcsfs would read the newest
        raise OSError(
            errno.EINVAL,
            "a version of an object cannot be chosen this way; give a signed https:// link to it",
        )
    system = _system(url)
    if afresh:
        system.invalidate_cache()
    if afresh or url not in _statuses:
        try:
            _statuses[url] = _status_of(url, _tried(lambda: system.info(with_secrets(url))))
        except OSError as error:  # several questions about one path must not each wait for all the tries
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
        raise OSError(errno.EINVAL, "the server does not give its size; pipe it in with curl")
    moment = next((info[key] for key in _TIMES if isinstance(info.get(key), datetime | float)), 0)
    # A listing may give the time more finely than the object's own header does.
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    marks = [info[key] for key in _MARKS if info.get(key)]
    written = int(seconds) * 10**9 if marks else int(seconds * 1e9)
    identity = int.from_bytes(hashlib.sha256(ascii(marks).encode()).digest()[:7], "little")
    # With nothing to tell versions apart by, it always looks just written, and so is never cached.
    return Status(
        False, (identity, int(info["size"]), written, written if marks or written else time.time_ns())
    )


def listing(folder: str) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder's."""
    system, where = _system(folder), with_secrets(folder)
    where = where.rstrip("/") + "/" if _is_web(folder) else where
    inside = str(system._strip_protocol(where)).rstrip("/") + "/"
    found = {}
    for info in _tried(lambda: system.ls(where, detail=True)):
        name = info["name"].removeprefix(inside).rstrip("/")
        # A page links to other places too, and some tools store a folder as an empty object.
        if info["name"].startswith(inside) and name and "/" not in name and not urlsplit(name).query:
            is_plain = _is_web(folder) and {*"#?%"}.isdisjoint(unquote(name))
            found[unquote(name) if is_plain else name] = info["type"] == "directory"
    return list(found.items())


def forget() -> None:
    _statuses.clear()
    for system in _systems.values():
        system.invalidate_cache()


class RemoteFile(DumpFile):
    size: int
    version: Version
    readers = READERS
    gap_bytes = _BLOCK_BYTES

    _lock = threading.Lock()
    _blocks: OrderedDict[tuple[RemoteFile, int], Future[bytes]] = OrderedDict()  # noqa: RUF012 (shared by all)

    def __init__(self, url: str) -> None:
        super().__init__(url)
        is_folder, self.version = status(url)
        if is_folder:
            raise DumpError(url, "is a folder, where a file is needed")
        self.size, self._reached = self.version[1], threading.local()

    def _fetch(self, start: int, stop: int) -> bytes:
        system, url = _system(self.path), with_secrets(self.path)

        def request() -> bytes:
            # fsspec's own `cat_file`, which hf:// has, reads 5 MB ahead. That for HTTP would take the whole file
            # from a server that ignores ranges.
            if _is_web(url) or system.cat_file.__qualname__ == "AbstractFileSystem.cat_file":
                with system.open(url, "rb", cache_type="none", size=self.size) as file:
                    file.seek(start)
                    data: bytes = file.read(stop - start)
            else:
                data = system.cat_file(url, start=start, end=stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes came")
            return data

        try:
            return _tried(request) if start < stop else b""
        except OSError:
            self.verify()  # which is the better explanation
            raise

    def read_some(self, offset: int, buffer: memoryview) -> int:
        data = self._fetch(offset, min(offset + len(buffer), self.size))
        buffer[: len(data)] = data
        return len(data)

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if len(ranges) < 2:
            return super().read_many(ranges)
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(lambda one: self.read(*one), ranges))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Small reads that follow one another share large requests."""
        stop = offset + len(buffer)
        goes_on = 0 <= offset - getattr(self._reached, "offset", -_BLOCK_BYTES) < _BLOCK_BYTES // 64
        self._reached.offset = stop
        if (
            len(buffer) >= _OWN_REQUEST_BYTES
            or stop > self.size
            or not (goes_on or (self, offset // _BLOCK_BYTES) in self._blocks)
        ):
            super().read_into(offset, buffer)
            return
        while buffer:
            index, within = divmod(offset, _BLOCK_BYTES)
            with reading(self.path):
                part = memoryview(self._block(index))[within : within + len(buffer)]
            buffer[: len(part)] = part
            offset, buffer = offset + len(part), buffer[len(part) :]

    def _block(self, index: int) -> bytes:
        mine: Future[bytes] = Future()
        with self._lock:
            block = self._blocks.setdefault((self, index), mine)
            self._blocks.move_to_end((self, index))
            if len(self._blocks) > 2 * READERS:
                self._blocks.popitem(last=False)
        if block is mine:
            try:
                mine.set_result(self._fetch(index * _BLOCK_BYTES, min((index + 1) * _BLOCK_BYTES, self.size)))
            except BaseException as error:  # the other threads must not wait for ever
                mine.set_exception(error)
        return block.result()

    def ended_at(self, offset: int) -> DumpError:
        return DumpError(self.path, "ends before its data does")

    def verify(self) -> None:
        with reading(self.path):
            self.require_same(status(self.path, afresh=True).version)


class _Stream(io.RawIOBase):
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
            # Pieces of two versions must not pass for one file.
            if self._position and self._position + count == self._file.size:
                self._file.verify()
        self._position += count
        return count


def open_stream(url: str) -> BinaryIO:
    return io.BufferedReader(_Stream(RemoteFile(url)), 1 << 16)
