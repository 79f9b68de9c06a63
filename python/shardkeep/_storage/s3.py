"""S3, through s3fs. Its botocore signs each request, and tries it again."""

import asyncio
import concurrent.futures
import functools
import io
import selectors
import threading
from typing import Any

import fsspec.config
import s3fs
from botocore import exceptions

from shardkeep._base.errors import NoAnswerError
from shardkeep._core import Completion, Window

_TRIES = 5
_CONNECTIONS = 128  # An agent has eight parts in flight for each of its ranks.
_ABSENT = ("NoSuchKey", "404")
_UNANSWERED = (exceptions.ConnectionError, exceptions.HTTPClientError)


class _RefusalError(OSError):
    def __init__(self, code: str, message: str) -> None:
        hint = "; check the credentials and their permissions" if code == "403" else ""
        super().__init__(f"the server answers {code}: {message}{hint}")
        self.code = code


class _Loop(asyncio.SelectorEventLoop):
    """An event loop with no pool of threads, which would end before a program's last saves do.

    It uses poll, whose state a forked child does not share as it would epoll's.
    """

    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class _Body(io.RawIOBase):
    """A request's body. It is sent a little at a time, so that no part is copied whole."""

    def __init__(self, window: Window) -> None:
        self._window, self._size, self._at = window, len(window), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._at
        data = self._window.read(self._at, left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data


def _split(url: str) -> dict[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def _pause(tries: int) -> Any:
    return asyncio.sleep(0.1 * 2**tries)


class S3:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._loop = _Loop()
        threading.Thread(target=self._serve, name="shardkeep-s3", daemon=True).start()

    def _serve(self) -> None:
        """Runs the loop. The thread keeps the client alive, so it logs no errors at exit."""
        self._loop.run_forever()

    def submit(self, request: str, url: str, *rest: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(getattr(self, request)(url, *rest), self._loop)

    @functools.cached_property
    def _fs(self) -> Any:
        options = fsspec.config.apply_config(s3fs.S3FileSystem, self._options)
        config = {"max_pool_connections": _CONNECTIONS} | (options.get("config_kwargs") or {})
        own = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        fs = s3fs.S3FileSystem(**options | own)
        # s3fs's retries, on top of botocore's, would send a body on from where it broke off.
        fs.retries = 1
        return fs

    async def _call(self, method: str, *expected: str, **arguments: Any) -> Any:
        """The answer, or None if it is one of the `expected` errors."""
        try:
            return await self._fs._call_s3(method, **arguments)
        except _UNANSWERED as error:
            raise NoAnswerError(str(error)) from None
        except OSError as error:
            if not isinstance(error.__cause__, exceptions.ClientError):
                raise
            refusal = error.__cause__.response["Error"]
            if refusal.get("Code") not in expected:
                raise _RefusalError(refusal.get("Code"), refusal.get("Message")) from None
        if refusal.get("Code") == "404":
            # An answer with no body may be about the bucket, or from a proxy. A listing tells.
            object_ = arguments.get("CopySource", arguments)
            await self._list(Bucket=object_["Bucket"], Prefix=object_["Key"] + "/", MaxKeys=1)
        return None

    async def _list(self, **arguments: Any) -> Any:
        page = await self._call("list_objects_v2", Delimiter="/", **arguments)
        if "IsTruncated" not in page:  # Any other document with the status 200 parses as empty.
            raise OSError("the server's answer is not a listing")
        return page

    async def get(self, url: str, offset: int, window: Window) -> tuple[int, str] | None:
        span, tries = f"bytes={offset}-{offset + len(window) - 1}", 0
        while True:
            try:
                answer = await self._call("get_object", *_ABSENT, Range=span, **_split(url))
            except _RefusalError as refusal:
                if refusal.code not in ("InvalidRange", "416"):
                    raise
                return 0, ""  # It is empty, or else no longer what it was.
            if answer is None:
                return None
            try:
                return await self._receive(answer, offset, window), answer.get("ETag", "")
            except (*s3fs.core.S3_RETRYABLE_ERRORS, exceptions.IncompleteReadError):
                tries += 1
                if tries == _TRIES:
                    raise
            finally:
                answer["Body"].close()
            await _pause(tries)

    @staticmethod
    async def _receive(answer: Any, offset: int, window: Window) -> int:
        """Returns the object's size."""
        span = answer.get("ContentRange") or f"bytes 0-/{answer['ContentLength']}"
        if not span.startswith(f"bytes {offset}-"):
            raise OSError("the server sends another range than was asked for")
        size, done = int(span.rpartition("/")[2]), 0
        wanted = min(len(window), size - offset)
        while done < wanted:
            data = await answer["Body"].read(min(wanted - done, 1 << 20))
            if not data:
                raise exceptions.IncompleteReadError(actual_bytes=done, expected_bytes=wanted)
            window.write(done, data)
            done += len(data)
        return size

    async def size_of(self, url: str) -> int | None:
        if not _split(url)["Key"]:
            return None
        answer = await self._call("head_object", *_ABSENT, **_split(url))
        return None if answer is None else int(answer["ContentLength"])

    async def _page(self, url: str, **more: Any) -> tuple[list[str], str | None]:
        bucket, key = _split(url).values()
        prefix = key and key + "/"
        page = await self._list(Bucket=bucket, Prefix=prefix, **more)
        keys = [item["Key"] for item in page.get("Contents", ())]
        keys += [item["Prefix"][:-1] for item in page.get("CommonPrefixes", ())]
        token = page["NextContinuationToken"] if page.get("IsTruncated") else None
        return [key[len(prefix) :] for key in keys], token

    async def is_folder(self, url: str) -> bool:
        names, token = await self._page(url, MaxKeys=1)
        while token and not names:
            names, token = await self._page(url, MaxKeys=1, ContinuationToken=token)
        return bool(names) or not _split(url)["Key"]

    async def names_in(self, url: str) -> list[str]:
        names, token = await self._page(url)
        while token:
            more, token = await self._page(url, ContinuationToken=token)
            names += more
        return [name for name in names if name]

    async def _write(self, method: str, url: str, replace: bool, **arguments: Any) -> bool:
        condition = {} if replace else {"IfNoneMatch": "*"}
        try:
            taken = "PreconditionFailed", "412"
            answer = await self._call(method, *taken, **_split(url), **condition, **arguments)
        except _RefusalError as refusal:
            # Another write of that key was under way.
            for tries in range(_TRIES if refusal.code == "ConditionalRequestConflict" else 0):
                await _pause(tries)
                if await self.size_of(url) is not None:
                    return False
            raise
        return answer is not None

    async def put(self, url: str, replace: bool, window: Window) -> bool:
        return await self._write("put_object", url, replace, Body=_Body(window))

    async def copy(self, url: str, to: str) -> bool:
        answer = await self._call("copy_object", *_ABSENT, CopySource=_split(url), **_split(to))
        return answer is not None

    async def remove(self, url: str) -> None:
        await self._call("delete_object", *_ABSENT, **_split(url))

    async def begin_upload(self, url: str) -> str:
        return str((await self._call("create_multipart_upload", **_split(url)))["UploadId"])

    async def _add_part(self, method: str, url: str, upload: str, number: int, **more: Any) -> Any:
        return await self._call(
            method, "NoSuchUpload", UploadId=upload, PartNumber=number, **_split(url), **more
        )

    async def put_part(self, url: str, upload: str, number: int, window: Window) -> str | None:
        answer = await self._add_part("upload_part", url, upload, number, Body=_Body(window))
        return None if answer is None else str(answer["ETag"])

    async def copy_part(
        self, url: str, upload: str, number: int, source: str, offset: int, size: int
    ) -> str | None:
        span = {
            "CopySource": _split(source),
            "CopySourceRange": f"bytes={offset}-{offset + size - 1}",
        }
        answer = await self._add_part("upload_part_copy", url, upload, number, **span)
        return None if answer is None else str(answer["CopyPartResult"]["ETag"])

    async def complete(self, url: str, upload: str, tags: list[str], replace: bool) -> Completion:
        parts = {"Parts": [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(tags, 1)]}
        try:
            done = await self._write(
                "complete_multipart_upload", url, replace, UploadId=upload, MultipartUpload=parts
            )
        except _RefusalError as refusal:
            if refusal.code != "NoSuchUpload":
                raise
            return Completion.GONE
        return Completion.DONE if done else Completion.TAKEN

    async def abort(self, url: str, upload: str) -> None:
        await self._call("abort_multipart_upload", "NoSuchUpload", UploadId=upload, **_split(url))
