"""Reading requests' bodies and writing answers, within the limits for one and for all together."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .messages import MAX_IMAGE_BYTES as MAX_BODY_BYTES

# The most memory for all the requests that are being read or answered, and their answers.
MAX_HELD_BYTES = 512 << 20
BODY_TIMEOUT_S = 60.0
MAX_FORM_PARTS = 16
CHUNK_BYTES = 256 << 10
# How long a client has to read its refusal. Closing with unread bytes resets the connection, and
# the client would lose the refusal.
LINGER_S = 2.0
# With this, zlib takes both gzip and deflate.
_EITHER_HEADER = 32 + zlib.MAX_WBITS


def busy(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})


class Bodies:
    def __init__(self) -> None:
        self.held_bytes = 0

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[bytes]:
        size_bytes, chunks = 0, []
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in _inflated(request):
                    size_bytes += len(chunk)
                    self.held_bytes += len(chunk)
                    require_size(size_bytes)
                    if self.held_bytes > MAX_HELD_BYTES:
                        raise busy(
                            f"the requests and answers in hand take {MAX_HELD_BYTES >> 20} MiB"
                        )
                    chunks.append(chunk)
            body, chunks = b"".join(chunks), []
            yield body
        except TimeoutError:
            raise HTTPException(408, f"the body took over {BODY_TIMEOUT_S:g} s") from None
        finally:
            self.held_bytes -= size_bytes


class PacedResponse(Response):
    """A long answer, written as fast as its client reads, and counted as held until then."""

    def __init__(self, whole: Response, bodies: Bodies) -> None:
        super().__init__(whole.body, whole.status_code, whole.headers)
        self._bodies = bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, start = self.body, {"status": self.status_code, "headers": self.raw_headers}
        self._bodies.held_bytes += len(body)
        try:
            # uvicorn closes the connection of an answer that is left unfinished.
            with suppress(TimeoutError):
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    await send({"type": "http.response.start", **start})
                    for offset in range(0, len(body), CHUNK_BYTES):
                        chunk = body[offset : offset + CHUNK_BYTES]
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    await send({"type": "http.response.body"})
        finally:
            self._bodies.held_bytes -= len(body)


def require_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


async def image_in(request: Request, body: bytes) -> bytes:
    """The body itself, or the one file of a form."""

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return body
    parser = MultiPartParser(
        request.headers, whole(), max_files=MAX_FORM_PARTS, max_fields=MAX_FORM_PARTS
    )
    parser.spool_max_size = MAX_BODY_BYTES
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise HTTPException(400, f"the form cannot be read: {error}") from None
    files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
    if len(files) != 1:
        raise HTTPException(
            400, f"the form has {len(files)} files; send one, as in -F data=@cat.jpg"
        )
    return await files[0].read()


class LastResponse(JSONResponse):
    """A response that closes the connection, for a request whose body will not all be read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_S):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


async def _inflated(request: Request) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate")
    inflater, sent_bytes = zlib.decompressobj(_EITHER_HEADER), 0
    is_plain = encoding == "identity"
    async for chunk in request.stream():
        sent_bytes = sent_bytes + len(chunk)
        require_size(sent_bytes)
        try:
            yield chunk if is_plain else inflater.decompress(chunk, MAX_BODY_BYTES + 1)
        except zlib.error:
            raise HTTPException(400, f"the body is not in {encoding}") from None
