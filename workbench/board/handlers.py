"""The board as an extension of Jupyter's server, whose handlers check the token and XSRF."""

import base64
import hashlib
import json
from html import escape
from typing import Any

from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.serverapp import ServerApp
from tornado import web

from workbench.board.pages import Pages, RunPage
from workbench.errors import WorkbenchError
from workbench.widgets import assets

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Runs</title>
<link rel="icon" href="data:,">
<style>{styles}</style>
</head>
<body>
<nav><a href="/">All runs</a><code>{folder}</code></nav>
<main data-xsrf="{xsrf}"><noscript>The board needs JavaScript.</noscript></main>
<script>{script}</script>
</body>
</html>
"""


def _script() -> str:
    return f"{assets.script('board.js')}.start();"


class _Page(JupyterHandler):
    @property
    def content_security_policy(self) -> str:
        """The page may run its own script and nothing else, and may fetch only from the board."""
        digest = base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()
        return (
            f"default-src 'none'; script-src 'sha256-{digest}' 'unsafe-eval'; connect-src 'self'; "
            "style-src 'unsafe-inline'; img-src data: blob:; media-src data:; "
            "frame-ancestors 'none'"
        )

    @web.authenticated
    def get(self) -> None:
        page = _PAGE.format(
            styles=assets.styles("page.css", "board.css"),
            folder=escape(str(self.settings["pages"].folder)),
            xsrf=escape(self.xsrf_token.decode()),
            script=_script(),
        )
        self.finish(page.encode(errors="replace"))


class _Plotly(APIHandler):
    @web.authenticated
    def get(self) -> None:
        self.finish(assets.plotly_gzip(), set_content_type="application/gzip")


class _Data(APIHandler):
    @property
    def pages(self) -> Pages:
        return self.settings["pages"]

    def reply(self, content: object) -> None:
        self.finish(json.dumps(content, allow_nan=False))

    def run_page(self) -> RunPage:
        try:
            return self.pages.run(self.get_query_argument("run", strip=False))
        except WorkbenchError as error:
            self.set_status(404)
            raise web.Finish(json.dumps({"message": str(error)})) from None

    def whole(self, name: str) -> int:
        text = self.get_query_argument(name, "0")
        if not (text.isdecimal() and len(text) < 20):
            raise web.HTTPError(400, f"The {name} must be a whole number.")
        return int(text)


class _Table(_Data):
    @web.authenticated
    def get(self) -> None:
        self.reply(self.pages.table(self.get_query_arguments("draw", strip=False)))


class _Run(_Data):
    @web.authenticated
    def get(self) -> None:
        edition = self.get_query_argument("edition", "")
        self.reply(self.run_page().changes(edition, self.whole("version")))

    @web.authenticated
    def post(self) -> None:
        command = self.get_json_body()
        if not isinstance(command, dict) or not isinstance(command.get("action"), str):
            raise web.HTTPError(400, "A command is a JSON object with an action.")
        self.run_page().send(command)
        self.reply({})


class _Samples(_Data):
    @web.authenticated
    def get(self) -> None:
        self.reply(self.run_page().samples_at(self.whole("moment")))


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    routes: list[Any] = [
        ("/", _Page),
        ("/board/plotly", _Plotly),
        ("/board/table", _Table),
        ("/board/run", _Run),
        ("/board/samples", _Samples),
    ]
    server.web_app.add_handlers(".*$", routes)
