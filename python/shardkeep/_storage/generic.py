"""Any other store, through the calls that all of fsspec's file systems have."""

import concurrent.futures
import threading
import uuid
from typing import Any

import fsspec

from shardkeep._core import Completion, Window

_ABSENT = (FileNotFoundError, NotADirectoryError)
_WITH_BUCKETS = ("gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "cos", "swift")


def _is_absence(cause: BaseException | None) -> bool:
    """Some clients raise FileNotFoundError from any failure, be it a 403 or a timeout."""
    if cause is None or isinstance(cause, LookupError):
        return True
    statuses = (getattr(cause, key, None) for key in ("status", "status_code", "code"))
    if (status := next((s for s in statuses if isinstance(s, int)), None)) is not None:
        return status == 404
    if isinstance(cause, _ABSENT):
        return _is_absence(cause.__cause__)
    return type(cause) is OSError and "does not exist" in str(cause)  # As pyarrow says it.


class Generic:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._fs: Any = None
        self._lock = threading.Lock()
        self._streams: dict[str, Any] = {}

    def submit(self, request: str, url: str, *rest: Any) -> concurrent.futures.Future[Any]:
        """Runs a request on a thread of its own, which is left behind if the store hangs."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                self._connect(url)
                future.set_result(getattr(self, request)(url, *rest))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, name="shardkeep-fsspec", daemon=True).start()
        return future

    def _connect(self, url: str) -> None:
        with self._lock:
            if self._fs is None:
                options = self._options | {"skip_instance_cache": True}
                self._fs = fsspec.core.url_to_fs(url, **options)[0]
                self._fs.dircache.use_listings_cache = False  # Other processes write there too.

    def _confirm_absence(self, url: str, error: OSError) -> None:
        """Raises unless `error` shows that the store was reached, and has nothing at `url`."""
        if not _is_absence(cause := error.__cause__):
            raise OSError(f"{type(cause).__name__}: {cause}")
        scheme, _, rest = url.partition("://")
        if scheme in _WITH_BUCKETS:
            try:
                self._fs.info(f"{scheme}://{rest.partition('/')[0]}")
            except _ABSENT:
                raise OSError("its bucket does not exist") from None

    def _info(self, url: str) -> dict[str, Any]:
        """Unlike `exists` and `isdir`, it does not take every error for absence."""
        try:
            return dict(self._fs.info(url))
        except _ABSENT as error:
            self._confirm_absence(url, error)
            return {"type": None}

    def size_of(self, url: str) -> int | None:
        info = self._info(url)
        return None if info["type"] in (None, "directory") else int(info["size"])

    def is_folder(self, url: str) -> bool:
        return bool(self._info(url)["type"] == "directory")

    def names_in(self, url: str) -> list[str]:
        try:
            paths = [path.rstrip("/") for path in self._fs.ls(url, detail=False)]
        except _ABSENT as error:
            self._confirm_absence(url, error)
            return []
        own = self._fs._strip_protocol(url).strip("/")
        return [path.rpartition("/")[2] for path in paths if path.strip("/") != own]

    def get(self, url: str, offset: int, window: Window) -> tuple[int, str] | None:
        size = self.size_of(url)
        if size is None:
            return None
        try:
            if offset == 0 and size <= len(window):  # All of it, as it may have been replaced.
                data = self._fs.cat_file(url)
                size, data = len(data), data[: len(window)]
            else:
                end = max(offset, min(size, offset + len(window)))
                data = self._fs.cat_file(url, start=offset, end=end) if end > offset else b""
                if len(data) != end - offset:
                    raise OSError(f"the store sends {len(data)} bytes of {end - offset}")
        except _ABSENT as error:
            self._confirm_absence(url, error)
            return None
        window.write(0, bytes(data))
        return size, ""

    def put(self, url: str, replace: bool, window: Window) -> bool:
        if not replace and self.size_of(url) is not None:
            return False
        self._fs.pipe_file(url, window.read(0, len(window)))
        return True

    def copy(self, url: str, to: str) -> bool:
        try:
            self._fs.cp_file(url, to)
        except _ABSENT:
            if self._info(url)["type"] is not None:  # It is the destination that is not there.
                raise
            return False
        return True

    def move(self, url: str, to: str) -> bool:
        try:
            self._fs.mv(url, to, recursive=True)
        except _ABSENT:
            if self._info(url)["type"] is not None:  # It is the destination that is not there.
                raise
            return False
        return True

    def remove(self, url: str) -> None:
        try:
            self._fs.rm_file(url)
        except _ABSENT as error:
            self._confirm_absence(url, error)

    def make_folder(self, url: str) -> None:
        self._fs.makedirs(url, exist_ok=True)

    def remove_folder(self, url: str) -> None:
        try:
            self._fs.rmdir(url)
        except _ABSENT as error:
            self._confirm_absence(url, error)

    def begin_upload(self, url: str) -> str:
        upload = uuid.uuid4().hex
        self._streams[upload] = self._fs.open(url, "wb")
        return upload

    def put_part(self, url: str, upload: str, number: int, window: Window) -> str:
        self._streams[upload].write(window.read(0, len(window)))
        return ""

    def complete(self, url: str, upload: str, tags: list[str], replace: bool) -> Completion:
        self._streams[upload].close()
        del self._streams[upload]
        return Completion.DONE

    def abort(self, url: str, upload: str) -> None:
        stream = self._streams.pop(upload)
        if isinstance(stream, fsspec.spec.AbstractBufferedFile):
            stream.closed = True  # Otherwise its destructor would publish the partial file.
            stream.discard()
        else:
            stream.close()
            self.remove(url)
