"""Starts Jupyter's server on the loopback address, with the board and none of its own services."""

import os
import secrets
from pathlib import Path
from typing import Any

from jupyter_server.serverapp import ServerApp
from jupyter_server.services.contents.manager import AsyncContentsManager
from traitlets.config import Config

from workbench.board import handlers
from workbench.board.pages import Pages
from workbench.board.terminal import printable
from workbench.errors import WorkbenchError

FIRST_PORT = 8899  # Away from JupyterLab's 8888 and those that it goes on to.


class _Server(ServerApp):
    default_services = ("auth",)  # type: ignore[assignment]

    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """What was set for the user's JupyterLab may turn the token off, or open it to others."""


def serve(folder: Path, port: int | None, open_browser: bool) -> None:
    """Serve the board of the runs in `folder` until the process is interrupted."""
    token = os.environ.get("JUPYTER_TOKEN") or secrets.token_hex(24)
    config = Config(
        IdentityProvider={"token": token},
        PasswordIdentityProvider={"allow_password_change": False},
        ContentsManager={"files_handler_class": None},  # It would serve /files.
    )
    server = _Server.instance(
        config=config,
        ip="127.0.0.1",
        port=FIRST_PORT if port is None else port,
        port_retries=50 if port is None else 0,
        open_browser=open_browser,
        allow_root=True,  # As in a container.
        allow_unauthenticated_access=False,
        answer_yes=True,  # No kernel ends with it, so Ctrl-C needs no second thought.
        log_level="ERROR",
        contents_manager_class=AsyncContentsManager,
        jpserver_extensions={handlers.__name__: True},
        reraise_server_extension_failures=True,
        tornado_settings={"pages": Pages(folder)},
    )
    try:
        server.initialize(argv=[], find_extensions=False)
    except SystemExit:
        raise WorkbenchError(
            f"Cannot listen on port {server.port}. Give another with --port, or 0 for any free one."
        ) from None
    announcement = (
        f"The board of {printable(str(folder))} is at\n"
        f"  http://127.0.0.1:{server.port}/?token={token}\n"
        "Ctrl-C ends the board, and the runs go on."
    )
    server.io_loop.add_callback(print, announcement, flush=True)  # Once it listens.
    server.start()
