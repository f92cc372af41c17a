"""Puts the routes together, behind the checks and the error handling that they share."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from ovserve import api
from ovserve.server.front import Front
from ovserve.server.options import ServerOptions
from ovserve.server.rest import dialects, management
from ovserve.server.rest.delivery import end_events_with
from ovserve.server.rest.keys import EXCHANGE, FRONT
from ovserve.types import LoadError, RequestError, Status

RETRY_AFTER_SECONDS = 1
HEALTH_CHECKS = (management.live, management.ready)


@asynccontextmanager
async def listen(front: Front) -> AsyncIterator[None]:
    options = front.options
    app = web.Application(middlewares=[_guard], client_max_size=options.max_body_bytes)
    app[FRONT] = front
    app.add_routes([*dialects.routes(), *management.routes()])
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=options.client_timeout,  # also bounds the wait for headers
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        address, port = options.rest_bind_address, options.rest_port
        site = web.TCPSite(runner, address, port, ssl_context=_tls(options), backlog=1024)
        try:
            await site.start()
        except OSError as error:
            raise LoadError(
                f"Cannot listen on {address}:{port} ({error.strerror}). Choose another --rest_port."
            ) from error
        yield
    finally:
        await runner.cleanup()


def _tls(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.tls_certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_certificate, options.tls_key)
    except OSError as error:
        raise LoadError(f"Cannot use the TLS certificate and key: {error}") from error
    return context


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.match_info.handler in HEALTH_CHECKS:
        return await handler(request)
    front = request.app[FRONT]
    exchange = request[EXCHANGE] = front.exchange("REST", _operation(request), request.headers)
    try:
        with exchange:
            front.options.access.check_origin(request.headers.get("Origin"), request.host)
            if request.method == "OPTIONS":
                return web.Response(status=204)
            front.options.access.check_key(request.headers)
            _check_route(request)
            return await handler(request)
    except RequestError as error:
        return await _answer_error(request, exchange.operation, error)


def _operation(request: web.Request) -> str:
    prefix = next((each for each in dialects.PREFIXES if request.path.startswith(each)), "/")
    return request.path.removeprefix(prefix)[:200]


def _check_route(request: web.Request) -> None:
    miss = request.match_info.http_exception
    if isinstance(miss, web.HTTPMethodNotAllowed):
        methods = " or ".join(sorted(miss.allowed_methods))
        raise RequestError(f"This endpoint takes {methods}.", status=Status.WRONG_METHOD)
    if miss:
        paths = (resource.canonical for resource in request.app.router.resources())
        known = dict.fromkeys(path for path in paths if not path.startswith("/v3/"))
        raise RequestError(
            f"Unknown endpoint {request.path[:200]!r}. Known, with /v3/ or /v3/v1/ also standing "
            f"for /v1/ on the models' routes: {', '.join(known)}.",
            status=Status.NOT_FOUND,
            code="unknown_url",
        )


async def _answer_error(
    request: web.Request, operation: str, error: RequestError
) -> web.StreamResponse:
    if stream := await end_events_with(request, api.error_reply(operation, error, streaming=True)):
        return stream
    response = web.json_response(body=api.error_reply(operation, error).body, status=error.status)
    if error.status in (Status.OVERLOADED, Status.UNAVAILABLE):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    elif error.status is Status.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.status is Status.TIMEOUT:
        response.force_close()
    elif isinstance(miss := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = miss.headers["Allow"]
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "ovserve"
    response.headers.update(request.app[FRONT].options.access.cors_headers(request.headers))
    if exchange := request.get(EXCHANGE):
        response.headers["X-Request-Id"] = exchange.id
