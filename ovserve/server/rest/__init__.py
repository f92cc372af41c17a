"""The HTTP transport, on aiohttp."""
