"""Reading a file over HTTP, whole with one GET or in parts, through the environment's proxy.

The URL is sent as it was given, since a signed one fails if its query is encoded anew.
"""

import asyncio
import atexit
import os
import ssl
from contextlib import suppress
from functools import cache
from io import BytesIO
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from fsspec.asyn import get_loop, sync
from yarl import URL

from .inputs import MAX_DOWNLOAD_BYTES, TOO_LARGE, BadImage, ServerBusy, Unreadable

BUSY_STATUSES = 429, 502, 503, 504
# A busy server is asked again after each of these pauses, or after the one that it asks for.
RETRY_PAUSES_S = 0.25, 1.0, 2.0
MAX_PAUSE_S = 4.0
MAX_REDIRECTS = 10
# To go further forwards in a file than this, a new request is quicker than reading on.
MAX_SKIPPED_BYTES = 4 << 20
# An archive may take hours, so only silence is limited.
_STREAMING_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
# Only what cannot be in a URL at all is encoded, such as a space or an accent.
_UNCHANGED_CHARACTERS = "".join(map(chr, range(0x21, 0x7F)))


def download(url: str) -> BytesIO:
    """Download a URL, or raise `BadImage`.

    Connections are reused by later calls from any thread.
    """
    content: BytesIO = sync(get_loop(), _download, url)
    return content


class WebFile:
    """A file that is read in parts. One response serves for as long as the reads go forwards.

    Its methods block, and raise `BadImage`.
    """

    def __init__(self, url: str) -> None:
        self._url, self._position = url, 0
        self._response: aiohttp.ClientResponse = sync(get_loop(), self._request, 0)
        self.size_bytes = self._response.content_length
        self._has_ranges = self._response.headers.get("Accept-Ranges") == "bytes"

    def read(self, offset: int, size_bytes: int) -> bytes:
        content: bytes = sync(get_loop(), self._read, offset, size_bytes)
        return content

    def close(self) -> None:
        get_loop().call_soon_threadsafe(self._response.close)

    async def _request(self, offset: int) -> aiohttp.ClientResponse:
        headers = {"Accept-Encoding": "identity"} | (
            {"Range": f"bytes={offset}-"} if offset else {}
        )
        response = await _get(self._url, headers, _STREAMING_TIMEOUT, auto_decompress=False)
        self._position = offset if response.status == 206 else 0
        return response

    async def _read(self, offset: int, size_bytes: int) -> bytes:
        is_far = self._has_ranges and offset > self._position + MAX_SKIPPED_BYTES
        if offset >= self._position and not is_far:
            # A server may have closed the connection while the reader was waiting for workers.
            with suppress(aiohttp.ClientError, OSError):
                return await self._read_on(offset, size_bytes)
        self._response.close()
        self._response = await self._request(offset)
        try:
            return await self._read_on(offset, size_bytes)
        except (aiohttp.ClientError, OSError) as error:
            raise Unreadable(_describe(error)) from None

    async def _read_on(self, offset: int, size_bytes: int) -> bytes:
        while True:
            to_skip = offset - self._position
            chunk = await self._response.content.read(min(to_skip or size_bytes, MAX_SKIPPED_BYTES))
            self._position += len(chunk)
            if not (to_skip and chunk):
                return chunk


async def _download(url: str) -> BytesIO:
    try:
        async with await _get(url, {}, _session().timeout) as response:
            return await _read(response)
    except (aiohttp.ClientError, OSError) as error:
        raise Unreadable(_describe(error)) from None


async def _get(
    url: str, headers: dict[str, str], limits: aiohttp.ClientTimeout, auto_decompress: bool = True
) -> aiohttp.ClientResponse:
    """Return a successful response, whose content is yet to be read."""
    pauses_s, redirects = iter(RETRY_PAUSES_S), 0
    while True:
        try:
            # aiohttp would follow a redirect either encoded anew, or with its spaces as they are.
            response = await _session().get(
                _as_given(url),
                headers=headers,
                allow_redirects=False,
                timeout=limits,
                auto_decompress=auto_decompress,
            )
            if response.status < 300:
                return response
            response.release()
            if response.status < 400 and "Location" in response.headers:
                url, redirects = urljoin(url, response.headers["Location"]), redirects + 1
                if redirects > MAX_REDIRECTS:
                    raise Unreadable(f"its server redirects it over {MAX_REDIRECTS} times")
                continue
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Unreadable(_describe(error)) from None
        if response.status == 404:
            raise Unreadable("no such file")
        reason = f"its server answers with status {response.status}"
        if response.status not in BUSY_STATUSES:
            raise Unreadable(reason)
        if (pause_s := next(pauses_s, None)) is None:
            raise ServerBusy(reason)
        asked_s = response.headers.get("Retry-After", "")
        await asyncio.sleep(min(float(asked_s), MAX_PAUSE_S) if asked_s.isdecimal() else pause_s)


async def _read(response: aiohttp.ClientResponse) -> BytesIO:
    content = BytesIO()
    async for chunk in response.content.iter_any():
        content.write(chunk)
        if max(content.tell(), response.content_length or 0) > MAX_DOWNLOAD_BYTES:
            raise BadImage(TOO_LARGE)
    content.seek(0)
    return content


@cache
def _session() -> aiohttp.ClientSession:
    """Return the shared HTTP session. Call this on fsspec's event loop."""
    session = aiohttp.ClientSession(trust_env=True)
    atexit.register(sync, get_loop(), session.close)
    return session


def _as_given(url: str) -> URL:
    parts = urlsplit(url)
    server = f"{parts.scheme}://{parts.netloc}"
    rest = quote(os.fsencode(url[len(server) :]), safe=_UNCHANGED_CHARACTERS)
    return URL(f"{URL(server)}{rest}", encoded=True)


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
        why = cause.verify_message if isinstance(cause, ssl.SSLCertVerificationError) else cause
        return f"the certificate of {error.host} cannot be verified: {why}"
    if isinstance(error, aiohttp.ClientConnectorError):
        has_number = (error.errno or 0) > 0 and not isinstance(error, aiohttp.ClientSSLError)
        why = os.strerror(error.errno or 0) if has_number else error.strerror or str(error.os_error)
        proxy = "the proxy " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        return f"cannot connect to {proxy}{error.host}:{error.port}: {why}"
    return f"cannot download the file: {str(error) or type(error).__name__}"
