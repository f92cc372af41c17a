"""Small clients for the server's tests."""

import json
import socket

from tests.serving import PATIENCE

CHAT = "/v3/chat/completions"


def chat_body(model="m", text="Hello", **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


def chat(server, *arguments, headers=None, **fields):
    return server.http.post(CHAT, json=chat_body(*arguments, **fields), headers=headers)


def events(lines):
    """The JSON of each server-sent event."""
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def content(response):
    """The answer's text, streamed or not."""
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["content-type"]:
        return response.json()["choices"][0]["message"]["content"]
    assert response.text.endswith("data: [DONE]\n\n"), response.text[-300:]
    return streamed_text(response.text.split("\n"))


def streamed_text(lines):
    chunks = events(lines)
    return "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"])


def connect(server):
    """A socket with a small window, so that a reader who stops is felt soon."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", server.rest_port))
    return connection


def send_raw(server, body, path=CHAT, declared_length=None):
    """Send a request and return its socket, unread."""
    data = json.dumps(body).encode()
    length = declared_length or len(data)
    connection = connect(server)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection
