"""Web pages and foreign hosts. The apps here are never started, so a request that is let in gets a 503."""

import asyncio

import httpx
import pytest

from predictor import PredictorArgument, PredictorError
from predictor.server.app import create_app
from predictor.server.arguments import ServerArgument

LET_IN = 503
FOREIGN = "https://evil.example"


def app_of(**options):
    return create_app(PredictorArgument(), ServerArgument(**options), lambda: None)


def send(headers, method="POST", **options):
    async def request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app_of(**options))) as client:
            url = "http://127.0.0.1:8080/v1/completions"
            return await client.request(method, url, headers=headers, content=b"{}")

    return asyncio.run(request())


@pytest.mark.parametrize(
    "name", ["localhost", "LOCALHOST:80", "localhost.", "app.localhost:3000", "127.0.0.2:1", "[::1]:8080"]
)
def test_local_hosts_and_origins_pass(name):
    response = send({"Host": name, "Origin": f"http://{name}"})
    assert response.status_code == LET_IN
    assert response.headers["Access-Control-Allow-Origin"] == f"http://{name}"


@pytest.mark.parametrize(
    "name",
    [
        *("evil.example", "evil.example:8080", "localhost.evil.example", "127.0.0.1.evil.example"),
        *("evillocalhost", "localhost@evil.example", "evil.example/.localhost", "203.0.113.5", "[::2]", ""),
    ],
)
def test_foreign_hosts_and_origins_are_refused(name):
    for headers, flag in (
        ({"Host": name}, "--allowed_hosts"),
        ({"Origin": f"http://{name}"}, "--allowed_origins"),
    ):
        response = send(headers)
        assert response.status_code == 403
        assert flag in response.json()["error"]["message"]
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize(
    ("headers", "options", "status"),
    [
        ({"Origin": "null"}, {}, 403),  # any page can get this one
        ({"Origin": "vscode-webview://1a2b"}, {}, LET_IN),
        ({"Origin": FOREIGN}, {"allowed_origins": ["https://a.example", f"{FOREIGN}/"]}, LET_IN),
        ({"Origin": f"{FOREIGN}:444"}, {"allowed_origins": FOREIGN}, 403),
        ({"Origin": FOREIGN}, {"allowed_origins": "*"}, LET_IN),
        ({"Host": "llm.example:443"}, {"allowed_hosts": "LLM.example"}, LET_IN),
        ({"Host": "evil.example"}, {"allowed_hosts": "llm.example"}, 403),
        ({"Host": "evil.example"}, {"allowed_hosts": "*"}, LET_IN),
        ({"Host": "evil.example"}, {"host": "localhost"}, 403),
        ({"Host": "llm"}, {"host": "0.0.0.0"}, LET_IN),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, {"host": "0.0.0.0"}, 403),
        ({"Host": "llm.example", "Origin": FOREIGN, "X-Api-Key": "b"}, {"api_key": ["a", "b"]}, LET_IN),
        ({"Origin": FOREIGN, "X-Api-Key": "ab"}, {"api_key": ["a", "b"]}, 401),
    ],
)
def test_who_is_let_in(headers, options, status):
    assert send(headers, **options).status_code == status


def test_a_preflight_needs_no_key_but_an_allowed_origin():
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    local = send(asked | {"Origin": "http://localhost:5173"}, "OPTIONS", api_key="k")
    assert (local.status_code, local.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    assert send(asked | {"Origin": FOREIGN}, "OPTIONS", api_key="k").status_code == 403


def test_a_real_server_refuses_a_page(server):
    body = {"prompt": "a", "n_predict": 1}
    for headers in {"Host": "evil.example"}, {"Origin": FOREIGN, "Content-Type": "text/plain"}:
        assert server.fetch("/completion", body, headers).status == 403
    response = server.fetch("/completion", body | {"stream": True}, {"Origin": "http://localhost:3000"})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (
        200,
        "http://localhost:3000",
    )


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": []},
        {"api_key": ["a", ""]},
        {"allowed_origins": "chat.example"},
        {"allowed_origins": "https://a.example,https://b.example"},
        {"allowed_origins": "https://*.example"},
        {"allowed_hosts": "https://llm.example"},
    ],
    ids=str,
)
def test_a_value_that_would_never_match_is_refused(options):
    with pytest.raises(PredictorError, match=next(iter(options))):
        ServerArgument(**options)


def test_each_key_and_salt_is_a_scope_that_hides_the_key():
    keys = ["secret", "secret2"]
    scope_of = app_of(api_key=keys).state.service.scope_of
    scopes = {scope_of(key, salt) for key in keys for salt in (None, "2", "null")}
    assert len(scopes) == 6
    assert all(scope and "secret" not in scope for scope in scopes)
    assert app_of().state.service.scope_of(None) is None
    assert app_of(api_key="secret").state.service.scope_of("secret") == ""  # the one that draft_memory stores
