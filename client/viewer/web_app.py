"""The viewer's HTTP routes. Every request needs the token, and a Host that names this machine."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from shoal.client.errors import ShoalError, UsageError, public_errors
from shoal.client.outputs.arrow_tables import escaped
from shoal.vision.images.inputs import BadImage
from shoal.vision.images.png import SIGNATURE as PNG_SIGNATURE

from .answers import NoSuchRow, PageQuery, ViewerAnswers, whole_number
from .downloads import csv_chunks, list_chunks

# With any port, since an ssh tunnel may have another at its near end.
OWN_HOSTS = "127.0.0.1", "localhost", "[::1]"
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        b"img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_STATUS_CODES = {UsageError: 400, NoSuchRow: 404, BadImage: 404, ShoalError: 500}
_DOWNLOADS = {"csv": (csv_chunks, "text/csv"), "txt": (list_chunks, "text/plain")}


class ViewerApp:
    """Images have threads of their own, so that slow ones never hold up a query."""

    def __init__(self, answers: ViewerAnswers, queries: Executor, images: Executor) -> None:
        self.token = secrets.token_urlsafe(24)
        # For starting a browser: other users can read its command line, so this works only once.
        self.launch_code: str | None = secrets.token_urlsafe(24)
        self._answers, self._queries, self._images = answers, queries, images
        self._files = {file.name: file for file in (files(__package__) / "page").iterdir()}
        handlers: dict[str, Callable[[Request], Awaitable[Response]]] = {
            "/": self._file,
            "/page/{name}": self._file,
            "/api/{question}": self._question,
            "/image/{position}": self._image,
            "/selection.{suffix}": self._download,
        }
        self._routes = Starlette(
            routes=[Route(path, handler) for path, handler in handlers.items()],
            exception_handlers=dict.fromkeys(_STATUS_CODES, _as_response),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (self._refusal(Request(scope)) or self._routes)(scope, receive, with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").lower()
        name, colon, port = host.rpartition(":")
        if (name if colon and port.isdecimal() else host) not in OWN_HOSTS:
            return PlainTextResponse("This page is served only as 127.0.0.1 or localhost.", 403)
        if _is_equal(request.query_params.get("token"), self.token):
            return None
        if _is_equal(request.query_params.get("launch"), self.launch_code):
            self.launch_code = None
            return RedirectResponse(f"/?token={self.token}")
        return PlainTextResponse("Open the whole address that `shoal view` printed.", 403)

    async def _file(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        if not (media_type and name in self._files):
            return PlainTextResponse("Not Found", 404)
        text = self._files[name].read_text("utf-8").replace("{{token}}", self.token)
        return Response(text, media_type=media_type, headers={"cache-control": "no-store"})

    async def _question(self, request: Request) -> Response:
        answers, given = self._answers, request.query_params
        query = PageQuery.from_query(given.multi_items())

        def number(name: str) -> int:
            return whole_number(given.get(name, "0"))

        questions: dict[str, Callable[[], object]] = {
            "status": answers.status,
            "rows": lambda: answers.rows(query, number("offset"), number("limit")),
            "facets": lambda: answers.facets(query.selection, given.get("label_search", "")),
            "row": lambda: answers.details(number("id")),
            "confusion": lambda: answers.confusion(query.selection),
            "prepare": lambda: answers.prepare_search("words" in given),
        }
        if not (question := questions.get(request.path_params["question"])):
            return PlainTextResponse("Not Found", 404)
        return _json(await _on(self._queries, question))

    async def _image(self, request: Request) -> Response:
        position, given = whole_number(request.path_params["position"]), request.query_params
        read = partial(self._answers.image, position, "large" in given, "output" in given)
        content = await _on(self._images, read)
        media_type = "image/png" if content.startswith(PNG_SIGNATURE) else "image/jpeg"
        # The browser's cache would keep private photos on disk, outside the cache's limit.
        return Response(content, media_type=media_type, headers={"cache-control": "no-store"})

    async def _download(self, request: Request) -> Response:
        if (suffix := request.path_params["suffix"]) not in _DOWNLOADS:
            return PlainTextResponse("Not Found", 404)
        query = PageQuery.from_query(request.query_params.multi_items())
        positions = await _on(self._queries, partial(self._answers.positions, query))
        chunks, media_type = _DOWNLOADS[suffix]
        headers = {"content-disposition": f'attachment; filename="selection.{suffix}"'}
        return StreamingResponse(chunks(self._answers.results, positions), 200, headers, media_type)


async def _on(threads: Executor, function: Callable[[], Any]) -> Any:
    with public_errors():
        return await asyncio.get_running_loop().run_in_executor(threads, function)


def _is_equal(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and secrets.compare_digest(given.encode(), secret.encode()))


def _json(value: object, status_code: int = 200) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), status_code, headers, "application/json")


def _as_response(request: Request, error: Exception) -> Response:
    code = next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
    return _json({"error": escaped(str(error))}, code)
