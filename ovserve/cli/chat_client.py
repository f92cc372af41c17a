"""The calls that `ovserve chat` makes to a server."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from msgspec import Struct

Message = dict[str, str]

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)


class ChatFailure(Exception):
    """Its text may hold anything that the server sent."""


class Delta(Struct, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    delta: Delta = Delta()
    finish_reason: str | None = None


class _Error(Struct):
    message: str


class _Model(Struct):
    id: str


class _Body(Struct):
    """A chunk, a list of models or an error."""

    choices: list[Choice] = []
    data: list[_Model] = []
    error: _Error | None = None


@dataclass(frozen=True)
class ChatClient:
    base_url: str
    api_key: str
    model: str
    """Empty for the server's only one."""
    fields: dict[str, object]

    async def check_model(self) -> str:
        """The model's name, once the server has shown that it has it."""
        async with self._call("GET", "models") as response:
            names = [model.id for model in _decode(await response.read()).data]
        if self.model in names or (len(names) == 1 and not self.model):
            return self.model or names[0]
        raise ChatFailure(f"Choose a --model. The server has: {', '.join(names) or 'none yet'}.")

    async def stream(self, messages: list[Message]) -> AsyncGenerator[Choice]:
        model = self.model or await self.check_model()
        body = {"model": model, "messages": messages, "stream": True, **self.fields}
        async with self._call("POST", "chat/completions", body) as response:
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                for choice in _decode(data).choices:
                    yield choice
        raise ChatFailure("The connection ended before the answer was complete.")

    @asynccontextmanager
    async def _call(
        self, method: str, route: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self.base_url}/{route}"
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            async with aiohttp.request(
                method, url, json=body, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                if response.status == 401:
                    raise ChatFailure(
                        "The API key is missing or wrong. Set API_KEY, or pass --api_key_file."
                    )
                if response.status != 200:
                    with suppress(msgspec.DecodeError):
                        _decode(await response.read())
                    raise ChatFailure(f"{url} answered {response.status}. Check --url.")
                yield response
        except aiohttp.ClientSSLError as error:
            raise ChatFailure(f"No secure connection to {self.base_url}: {error}") from error
        except (aiohttp.ClientConnectorError, TimeoutError) as error:
            raise ChatFailure(
                f"No server answers at {self.base_url}. "
                "Start one with `ovserve --config llm`, or pass --url."
            ) from error
        except aiohttp.ClientError as error:
            raise ChatFailure(f"The connection to {self.base_url} broke: {error}") from error
        except (msgspec.DecodeError, aiohttp.http.HttpProcessingError) as error:
            raise ChatFailure(f"{url} does not answer in OpenAI's format.") from error


def _decode(data: bytes) -> _Body:
    """Raises the error that the body holds, if it holds one."""
    body = msgspec.json.decode(data, type=_Body)
    if body.error:
        raise ChatFailure(body.error.message)
    return body
