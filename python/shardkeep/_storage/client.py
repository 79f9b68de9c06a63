"""The client through which the core reaches URLs. See src/store/client.h for its requests."""

import concurrent.futures
import contextlib
import hashlib
import os
import pickle
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeAlias, cast

from shardkeep import _core
from shardkeep._base.errors import InvalidError, NoAnswerError, StorageError

StorageOptions: TypeAlias = Mapping[str, Any] | None

_SETTINGS = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_")
_SECRET = re.compile("key|secret|token|pass|credential|connection_string|sas", re.IGNORECASE)
_S3 = ("s3", "s3a")
_WITH_FOLDERS = ("hdfs", "arrow_hdfs", "webhdfs", "file", "local", "sftp", "ssh", "smb")
# After a request has got no answer, those of the next _BRIEF_SPELL seconds get a short timeout.
_BRIEF_SECONDS = 2.0
_BRIEF_SPELL = 20.0


class _Backend(Protocol):
    def submit(self, request: str, url: str, *rest: Any) -> concurrent.futures.Future[Any]: ...


# The key has the process's id, so that a forked child leaves its parent's connections alone.
_backends: dict[tuple[int, str, int], _Backend] = {}


def _digest_of(*things: Any) -> int:
    try:
        text = pickle.dumps(things)
    except (pickle.PicklingError, TypeError, AttributeError):
        text = repr(things).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little") or 1


def configuration() -> dict[str, Any]:
    """fsspec's own options for each protocol, which a program may have changed."""
    try:
        from fsspec.config import conf
    except ImportError:
        return {}  # The first request says what to install.
    return cast("dict[str, Any]", conf)


def _ambient_settings() -> dict[str, Any]:
    """What clients look at besides their options."""
    found: dict[str, Any] = {k: v for k, v in sorted(os.environ.items()) if k.startswith(_SETTINGS)}
    with contextlib.suppress(OSError):
        file = found.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        found["changed"] = os.stat(os.path.expanduser(file)).st_mtime_ns
    return found | {"configuration": configuration()}


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or bool(_SECRET.search(str(key))))
    elif is_secret and isinstance(value, str) and len(value) > 3:
        yield value


class Client:
    """Passes each request to the fsspec client for its URL, and waits at most `timeout` for it."""

    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        self.options, self.timeout = dict(options), timeout
        settings = _ambient_settings()
        self._secrets = sorted({*_secrets_in(self.options), *_secrets_in(settings)}, key=len)
        self._identity = _digest_of(self.options, settings)
        self.digest = _digest_of(self._identity, timeout)
        self._brief_until = 0.0

    def __call__(self, request: str, encoded_url: bytes, *rest: Any) -> Any:
        url = os.fsdecode(encoded_url)
        scheme = url.partition("://")[0]
        if request in ("has_parts", "has_folders"):
            return scheme in (_S3 if request == "has_parts" else _WITH_FOLDERS)
        is_brief = time.monotonic() < self._brief_until
        patience = min(self.timeout, _BRIEF_SECONDS) if is_brief else self.timeout
        future = self._backend_for(scheme, url).submit(request, url, *rest)
        try:
            problem = future.exception(patience)
        except concurrent.futures.TimeoutError:
            problem = NoAnswerError(f"no answer within {patience:g} s")
        finally:
            future.cancel()
        if not isinstance(problem, NoAnswerError):
            self._brief_until = 0.0
        elif not is_brief:
            self._brief_until = time.monotonic() + _BRIEF_SPELL
        if problem is None:
            return future.result()
        raise StorageError(
            f"cannot {_ACTIONS.get(request, 'write')} {url!r}: {self._cause_of(problem)}"
        )

    def _backend_for(self, scheme: str, url: str) -> _Backend:
        key = (os.getpid(), "/".join(url.split("/")[:3]), self._identity)
        if key in _backends:
            return _backends[key]
        try:
            if scheme in _S3:
                from .s3 import S3

                return _backends.setdefault(key, S3(self.options))
            from .generic import Generic

            return _backends.setdefault(key, Generic(self.options))
        except ImportError as error:
            cure = "'shardkeep[s3]'" if scheme in _S3 else "fsspec"
            raise StorageError(
                f"a {scheme}:// URL needs its client ({error}): pip install {cure}"
            ) from None

    def _cause_of(self, problem: BaseException) -> str:
        text = str(problem) if isinstance(problem, OSError) else ""
        text = text or f"{type(problem).__name__}: {problem}"
        for secret in reversed(self._secrets):
            text = text.replace(secret, "***")
        text = re.sub(r"://[^\s/@]*:[^\s/@]*@", "://***@", text)  # A URL may have a password.
        return re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", text)  # A query may have a signature.


_ACTIONS = {
    "get": "read",
    "size_of": "examine",
    "is_folder": "examine",
    "names_in": "list",
    "remove": "remove",
    "remove_folder": "remove",
    "abort": "abort the upload of",
    "copy": "copy",
    "move": "rename",
}


def client_for(
    path: bytes, options: StorageOptions, timeout: float, node_local: bool = False
) -> Client | None:
    """Returns the client for a URL, or None for any other path."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidError(f"storage_options must be a dict, not {type(options).__name__}")
    if not _core.is_url(path):
        if options:
            raise InvalidError(f"storage_options are for a URL, and {os.fsdecode(path)!r} is none")
        return None
    if node_local:
        raise InvalidError("node_local is for folders on the machines' own disks, not for a URL")
    return Client(options or {}, timeout)
