"""Serves the page, the plotting library that was installed with us, and two JSON documents."""

import errno
import importlib.util
import ipaddress
import json
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

from peer.errors import BadInput, Failure

if TYPE_CHECKING:
    from peer.watch.dashboard import Dashboard

MAX_CONNECTIONS = 64
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The browser itself then refuses any other origin. Bokeh needs inline styles, and images of its own.
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def _files() -> dict[str, list[Path]]:
    """What each path is made of."""
    bokeh = importlib.util.find_spec("bokeh")  # Only its scripts are needed, and importing it is slow.
    if bokeh is None or bokeh.origin is None:
        raise Failure("the page needs bokeh, which is not installed. Install diloco-peer again")
    page, scripts = Path(__file__).with_name("page"), Path(bokeh.origin).parent / "server" / "static" / "js"
    return {f"/{path.name}": [path] for path in page.iterdir() if path.suffix in _TYPES} | {
        "/": [page / "index.html"],
        "/bokeh.js": [scripts / "bokeh.min.js", scripts / "bokeh-api.min.js"],
    }


class PageServer(socketserver.ThreadingTCPServer):
    """Takes its port at once, so that a mistake shows before the search for the run."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        self.files, self._host = _files(), host.lower()
        self._room = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._serving = False
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:
            code, cause = getattr(error, "errno", None), getattr(error, "strerror", error)
            fix = "port with --web" if code in (errno.EADDRINUSE, errno.EACCES) else "address with --web-host"
            raise BadInput(
                f"cannot serve the page on {host} port {port}: {cause}. Give another {fix}"
            ) from None
        self._address = ipaddress.ip_address(self.socket.getsockname()[0])

    @property
    def is_private(self) -> bool:
        return self._address.is_loopback

    @property
    def url(self) -> str:
        host = "localhost" if self._address.is_unspecified else self._host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}/"

    def start(self, dashboard: "Dashboard") -> None:
        self.dashboard, self._serving = dashboard, True
        threading.Thread(target=self.serve_forever, args=(0.1,), name="page", daemon=True).start()

    def server_close(self) -> None:
        if self._serving:
            self.shutdown()
        super().server_close()

    def answers_to(self, host: str) -> bool:
        """Any site can point a name of its own at us, and could then read the page in our user's browser."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in ("localhost", self._host):
                return True
            return ipaddress.ip_address(name).is_loopback or not self.is_private
        return False

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A browser may go away at any moment.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self.server.answers_to(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, "Open this page by its address, or by the name in --web-host.")
        elif files := self.server.files.get(path):
            self._send(HTTPStatus.OK, _TYPES[files[0].suffix], b"\n".join(map(Path.read_bytes, files)))
        elif path == "/status.json":
            self._send_json(self.server.dashboard.status())
        elif path == "/charts.json":
            self._send_charts(query)
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _send_charts(self, query: str) -> None:
        try:
            given = {key: int(values[0]) for key, values in parse_qs(query).items()}
        except ValueError:
            self._refuse(HTTPStatus.BAD_REQUEST, "Give first and last as whole numbers.")
        else:
            self._send_json(self.server.dashboard.charts(given.get("first", 0), given.get("last", 2**63)))

    def _send_json(self, value: object) -> None:
        self._send(HTTPStatus.OK, "application/json", json.dumps(value, separators=(",", ":")).encode())

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._send(status, "text/plain", why.encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
