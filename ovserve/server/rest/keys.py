"""What handlers find on aiohttp's application and request."""

from aiohttp import web

from ovserve.server.exchange import Exchange
from ovserve.server.front import Front

FRONT = web.AppKey("front", Front)
EXCHANGE = web.RequestKey("exchange", Exchange)
