"""The routes of OpenAI's and Anthropic's APIs."""

from contextlib import aclosing

from aiohttp import web

from ovserve import api
from ovserve.server.rest.delivery import read_body, send_events, send_whole
from ovserve.server.rest.keys import EXCHANGE, FRONT
from ovserve.types import Payload

PREFIXES = ("/v3/v1/", "/v3/", "/v1/")


def routes() -> list[web.RouteDef]:
    return [
        route
        for prefix in PREFIXES
        for route in (
            *(web.post(prefix + operation, infer) for operation in api.OPERATIONS),
            web.get(prefix + "models", list_models),
            web.get(prefix + "models/{name:.+}", describe_model),
        )
    ]


async def infer(request: web.Request) -> web.StreamResponse:
    catalog, exchange = request.app[FRONT].catalog, request[EXCHANGE]
    body = await read_body(request)
    model, stream = api.peek(body)
    payload = Payload(
        operation=exchange.operation,
        model=model or catalog.only_name(),
        id=exchange.id,
        stream=stream and exchange.operation in api.STREAMED_OPERATIONS,
        body=body,
        headers=exchange.headers,
    )
    replies = catalog.run(payload, exchange)
    if payload.stream:
        return await send_events(request, replies)
    async with aclosing(replies):
        answer = b"".join([reply.body async for reply in replies])
    return await send_whole(request, web.json_response(body=answer))


async def list_models(request: web.Request) -> web.Response:
    catalog = request.app[FRONT].catalog
    return web.json_response(body=api.model_list(catalog.names(), catalog.created))


async def describe_model(request: web.Request) -> web.Response:
    catalog, name = request.app[FRONT].catalog, request.match_info["name"]
    catalog.find(name)
    return web.json_response(body=api.model_entry(name, catalog.created))
