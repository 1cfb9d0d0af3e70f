"""Whom the board answers, and with what."""

import json
import re
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

from tests.board.serving import board
from tests.widgets.elsewhere import stored, supervisor
from workbench.records.store import supervision


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("board")
    # A user's settings for JupyterLab must not open the board.
    (home / "CONFIG").mkdir()
    settings = {"ServerApp": {"disable_check_xsrf": True, "allow_remote_access": True}}
    (home / "CONFIG" / "jupyter_server_config.json").write_text(json.dumps(settings))
    run, outside = stored(home / "runs", "night", "running"), stored(home, "outside")
    with supervisor(home / "own", run), board(home / "runs", home) as server:
        server.run, server.outside, server.end = run.name, outside, home / "own" / supervision.END
        server.token = {"Authorization": f"token {server.address.split('=')[1]}"}
        yield server


def ask(server, path, headers=(), body=None, **query):
    connection = HTTPConnection(urlsplit(server.address).netloc)
    method = "GET" if body is None else "POST"
    connection.request(method, f"{path}?{urlencode(query)}", body, dict(headers))
    with connection.getresponse() as response:
        response.text = response.read().decode(errors="replace")
    connection.close()
    return response


def test_it_listens_on_the_loopback_address_and_answers_only_with_the_token(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
    for path in ("/board/table", "/board/run", "/board/samples", "/board/plotly"):
        assert ask(server, path, run=server.run).status == 403
        assert ask(server, path, run=server.run, token="wrong").status == 403
        assert ask(server, path, server.token, run=server.run).status == 200
    assert ask(server, "/").headers["Location"].startswith("/login")
    assert ask(server, "/login").status == 200
    assert ask(server, "/board/table", server.token | {"Host": "board.example"}).status == 403


def test_a_command_needs_the_login_and_the_pages_own_xsrf_token(server):
    page = ask(server, "/", server.token)
    cookies = "; ".join(line.split(";")[0] for line in page.headers.get_all("Set-Cookie"))
    login, xsrf = {"Cookie": cookies}, {"X-XSRFToken": re.search('xsrf="(.*?)"', page.text)[1]}
    stop = json.dumps({"action": "stop"})
    for headers in ({}, login, xsrf):
        assert ask(server, "/board/run", headers, stop, run=server.run).status == 403
    assert ask(server, "/board/run", login | xsrf, "[1]", run=server.run).status == 400
    assert not server.end.exists()
    assert ask(server, "/board/run", login | xsrf, stop, run=server.run).status == 200
    assert server.end.exists()


def test_it_has_no_kernels_terminals_or_files(server):
    services = ("kernels", "terminals", "contents", "sessions", "kernelspecs", "config/tree")
    for path in (*(f"/api/{name}" for name in services), "/files/README.md", "/lab"):
        assert ask(server, path, server.token).status == 404, path
    for name in (f"../{server.outside.name}", str(server.outside), ""):
        response = ask(server, "/board/run", server.token, run=name)
        assert (response.status, "no run called" in response.text) == (404, True)


def test_a_page_is_sent_only_what_has_changed(server):
    def read(**since):
        return json.loads(ask(server, "/board/run", server.token, run=server.run, **since).text)

    first = read()
    assert first["sections"]["progress"]["name"] == "night"
    assert read(edition=first["edition"], version=first["version"])["sections"] == {}
    assert read(edition="of an earlier board", version=10**6)["sections"] == first["sections"]
