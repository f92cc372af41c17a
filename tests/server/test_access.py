import ssl

import httpx2
import pytest
import trustme

from tests.scripted import write_scripted_graph
from tests.server.calls import CHAT, chat, chat_body, content
from tests.serving import serving

KEY = {"Authorization": "Bearer s3cret"}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def locked(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "key").write_bytes(b"\xef\xbb\xbf s3cret \r\nsecond line\r\n")
    graph = write_scripted_graph(folder / "m.pbtxt", tiny_model, text="Hi")
    flags = [
        "--api_key_file",
        folder / "key",
        "--allowed_origins",
        f" {FRIEND.upper()}/ , http://b",
    ]
    with serving("--config", graph, "--log_level", "debug", *flags) as server:
        yield server


@pytest.mark.parametrize("path", ["/v3/models", "/metrics", "/v1/config", "/v2", "/none"])
def test_the_key_guards_every_route(locked, path):
    assert locked.http.get(path).status_code == 401


@pytest.mark.parametrize("path", ["/v2/health/live", "/v2/health/ready"])
def test_health_checks_need_no_key(locked, path):
    assert locked.http.get(path).status_code == 200


@pytest.mark.parametrize("value", ["Bearer wrong", "Bearer", "s3cret", "Bearer \xff"])
def test_a_wrong_key_is_401(locked, value):
    response = chat(locked, headers={"Authorization": value.encode("latin-1")})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    "headers", [KEY, {"authorization": "bearer  s3cret"}, {"X-Api-Key": "s3cret"}]
)
def test_the_right_key_is_let_in_and_never_logged(locked, headers):
    assert content(chat(locked, headers=headers)) == "Hi"
    assert "s3cret" not in locked.log


def test_an_allowed_origin_gets_cors_headers(locked):
    asks = {
        "Origin": FRIEND,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = locked.http.options(CHAT, headers=asks)
    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    streamed = chat(locked, headers=KEY | {"Origin": FRIEND}, stream=True)
    assert streamed.headers["Access-Control-Allow-Origin"] == FRIEND


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
        {"Host": "rebound.example"},
        {"Host": "["},
    ],
)
def test_by_default_a_foreign_page_is_refused(scripted, headers):
    response = chat(scripted, headers=headers)
    assert response.status_code in (400, 403)
    assert "Access-Control-Allow-Origin" not in response.headers


def test_the_servers_own_page_is_let_in(scripted):
    assert content(chat(scripted, headers={"Origin": scripted.url}))


def test_tls_with_a_key_from_the_environment(graph, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    flags = ["--tls_certificate", tmp_path / "cert.pem", "--tls_key", tmp_path / "key.pem"]
    with (
        serving("--config", graph(text="Hi"), *flags, env={"API_KEY": "s3cret"}) as server,
        httpx2.Client(verify=trust, trust_env=False, timeout=60) as client,
    ):
        url = server.url.replace("http:", "https:") + CHAT
        assert client.post(url, json=chat_body()).status_code == 401
        assert content(client.post(url, json=chat_body(), headers=KEY)) == "Hi"
