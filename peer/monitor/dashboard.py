"""What the page shows just now. The network thread fills it in, and the web server's threads read it.

Boils a stretch of the history down to as many points as a chart can show.

Serves the page, the plotting library that was installed with us, and two JSON documents.
"""

import errno
import importlib.util
import ipaddress
import json
import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain, groupby
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import parse_qs, urlsplit

from dht.addresses import short
from peer.errors import BadInput, Failure
from peer.monitor.overview import Overview, without_peers
from peer.monitor.text import duration, words_for
from peer.net.access import REFUSALS, Refusal
from peer.net.summary import sync_share, tokens_per_second
from peer.report.display import plain
from peer.storage.history import HistoryRow

MAX_COLUMNS = 250
MAX_LANES = 128


def charts_of(rows: Sequence[HistoryRow], names: Mapping[str, str], first: int, last: int) -> dict[str, Any]:
    """Each column stands for `width` rounds, and lies at the middle of those that have a row."""
    rows = [row for row in rows if first <= row.round <= last]
    trained = [row for row in rows if row.round]
    span = trained[-1].round - trained[0].round + 1 if trained else 1
    width = -(-span // MAX_COLUMNS)
    grouped = {at: list(group) for at, group in groupby(trained, lambda row: (row.round - 1) // width)}
    # In a thinned history, a column may have no row.
    places = range(min(grouped), max(grouped) + 1) if grouped else range(0)
    columns = [grouped.get(at, []) for at in places]
    return {
        "width": width,
        "first": places.start * width + 1,
        "rounds": [(column[0].round + column[-1].round) / 2 if column else None for column in columns],
        "train_loss": [_mean([row.figures.train_loss for row in column]) for column in columns],
        "tokens_per_second": [tokens_per_second(column) for column in columns],
        "sync_share": [sync_share(column) for column in columns],
        **_evaluations(rows, width),
        **_lanes(columns, names),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 5) if known else None


def _evaluations(rows: Sequence[HistoryRow], width: int) -> dict[str, Any]:
    """The last of each column, unchanged. Round 0 has a column to itself."""
    evaluated = {(row.round - 1) // width: row for row in rows if row.figures.val_loss is not None}.values()
    return {
        "val_rounds": [row.round for row in evaluated],
        "val_loss": [row.figures.val_loss for row in evaluated],
    }


def _lanes(columns: Sequence[Sequence[HistoryRow]], names: Mapping[str, str]) -> dict[str, Any]:
    """For each peer, in the order of `names`, the percentage of each column's rounds that it was in."""
    counts = [Counter(chain.from_iterable(row.members for row in column)) for column in columns]
    present: set[str] = set().union(*counts)
    peers = [peer for peer in names if peer in present] + sorted(present - names.keys())
    lanes = [
        {
            "name": plain(names.get(peer) or short(peer)),
            "percent": [
                -(-100 * count[peer] // len(column)) if column else None
                for count, column in zip(counts, columns, strict=True)
            ],
        }
        for peer in peers[:MAX_LANES]
    ]
    return {"lanes": lanes, "more_lanes": len(peers) - len(lanes)}


LOST_SECONDS = 5.0  # overdue, which leaves time to turn to another peer


@dataclass(frozen=True)
class _LastLook:
    run: Overview
    words: dict[str, Any]
    unanswered: dict[str, Any]  # those of the words that change once no peer answers
    seen_at: float
    next_in: float


class Dashboard:
    def __init__(self, run: Overview) -> None:
        self.saw(run, 0.0)
        self.refusal: Refusal | None = None  # why peers that are there do not answer us
        self._history: tuple[Sequence[HistoryRow], str] = (), ""

    def saw(self, run: Overview, next_in: float, branch_change: str = "") -> None:
        words, gone = asdict(words_for(run)), asdict(words_for(without_peers(run)))
        unanswered = {key: value for key, value in gone.items() if value != words[key]}
        words["branch_change"] = branch_change
        self._look = _LastLook(run, words, unanswered, time.monotonic(), next_in)

    def read(self, rows: Sequence[HistoryRow]) -> None:
        if rows is not self._history[0]:
            self._history = rows, str(time.monotonic_ns())

    @property
    def is_silent(self) -> bool:
        look = self._look
        return time.monotonic() - look.seen_at >= look.next_in + LOST_SECONDS

    def _why_lost(self, look: _LastLook) -> str | None:
        run = look.run
        if self.refusal:
            return f"The run refuses this page: {REFUSALS[self.refusal]}. This is how it was last seen."
        if run.doing == "finished":
            return None
        ending = (
            run.seconds_left is not None and run.seconds_left <= (run.round_seconds or 0) + 2 * look.next_in
        )
        return (
            f"Lost the swarm: no peer has answered for {duration(int(time.monotonic() - look.seen_at))}. "
            + "The run was about to end, so it may have finished. " * ending
            + "This is how it was last seen. Still looking."
        )

    def status(self) -> dict[str, Any]:
        """`unanswered` is for the page to put in place itself, should it lose us."""
        look, silent = self._look, self.is_silent
        return (
            look.words
            | (look.unanswered if silent else {})
            | {
                "unanswered": look.unanswered,
                "lost": self._why_lost(look) if silent else None,
                "progress": look.run.progress,
                "round": look.run.round,
                "history": self._history[1],
            }
        )

    def charts(self, first: int, last: int) -> dict[str, Any]:
        names = {each.peer_id: each.name for each in self._look.run.contributors}
        return charts_of(self._history[0], names, first, last)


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
