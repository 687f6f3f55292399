"""The live page of `peer.status --web`: what it shows just now, and the web server that serves it.

`session.watch` fills in a `Dashboard` on the network thread. `PageServer` reads that on threads of its own,
and serves the files in page/, the Bokeh scripts that were installed with us, and three JSON documents that
the page asks for: `status.json` with the text, `charts.json` with the history in as many points as a chart
shows, and `round.json` with one round and its members.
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
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from dht.addresses import short
from peer.errors import BadInput, Failure
from peer.monitor.overview import Overview, without_peers
from peer.monitor.text import duration, overview_text
from peer.net.access import Refusal, explain_refusal
from peer.net.summary import MAX_CREDITS, Summary, sync_share, tokens_per_second
from peer.report.display import count_peers, plain
from peer.storage.history import HistoryRow

LOST_SECONDS = 5.0  # that an answer may be overdue, which leaves time to turn to another peer
MAX_COLUMNS = 250  # the points in a chart
MAX_LANES = 64  # the peers in the chart of who took part
MAX_CONNECTIONS = 64
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The browser itself then refuses any other origin. Bokeh needs inline styles, and images of its own.
_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@dataclass(frozen=True)
class _LastLook:
    run: Overview
    words: dict[str, Any]
    unanswered: dict[str, Any]  # those of the words that change once no peer answers
    seen_at: float
    next_in: float


class Dashboard:
    """One thread writes it, and any may read it. It needs no lock, since each value is replaced whole."""

    def __init__(self, run: Overview) -> None:
        self._samples: dict[str, Any] = {}  # the words for those that were seen last
        self.update(run, 0.0)
        self.refusal: Refusal | None = None  # why peers that are there do not answer us
        self._history: tuple[Sequence[HistoryRow], str] = (), ""  # the rows, and their version

    def update(self, run: Overview, next_in: float, branch_change: str = "") -> None:
        """`next_in` is the number of seconds until the next update is due."""
        words, gone = asdict(overview_text(run)), asdict(overview_text(without_peers(run)))
        unanswered = {key: value for key, value in gone.items() if value != words[key]}
        words["branch_change"] = branch_change
        if run.samples:
            title = f"{words['samples_title']}, before the run went back or changed its branch"
            self._samples = {"samples": words["samples"], "samples_title": title}
        elif branch_change:  # Peers drop the old branch's samples, and new ones take a while.
            words |= self._samples
        self._look = _LastLook(run, words, unanswered, time.monotonic(), next_in)

    def set_history(self, rows: Sequence[HistoryRow]) -> None:
        if rows is not self._history[0]:
            self._history = rows, str(time.monotonic_ns())

    @property
    def is_silent(self) -> bool:
        look = self._look
        return time.monotonic() - look.seen_at >= look.next_in + LOST_SECONDS

    def _why_lost(self, look: _LastLook) -> str | None:
        run = look.run
        if self.refusal:
            return (
                f"The run refuses this page: {explain_refusal(self.refusal)}. This is how it was last seen."
            )
        if run.doing == "finished":
            return None
        soon = (run.round_seconds or 0) + 2 * look.next_in
        ending = run.seconds_left is not None and run.seconds_left <= soon
        return (
            f"Lost the swarm: no peer has answered for {duration(int(time.monotonic() - look.seen_at))}. "
            + "The run was about to end, so it may have finished. " * ending
            + "This is how it was last seen. Still looking."
        )

    def status(self) -> dict[str, Any]:
        """The content of `status.json`. The page puts `unanswered` in place itself, should it lose us."""
        look, silent = self._look, self.is_silent
        words = look.words | look.unanswered if silent else look.words
        return words | {
            "unanswered": look.unanswered,
            "lost": self._why_lost(look) if silent else None,
            "progress": look.run.progress,
            "round": look.run.round,
            "history": self._history[1],
        }

    def charts(self, first: int, last: int, pinned: str = "") -> dict[str, Any]:
        return charts_of(self._history[0], self._names(), first, last, pinned)

    def round(self, number: int) -> dict[str, Any]:
        return round_of(self._history[0], self._names(), number)

    def _names(self) -> dict[str, str]:
        return {each.peer_id: each.name for each in self._look.run.contributors}


class BranchChanges:
    """Notices when the run is not a continuation of what the page showed before, and says why.

    The owner may have rolled the run back, another branch may have won a fork, or the only peers that answer
    may be behind. Each takes rounds and tokens off the page. We compare summaries, rather than ask a peer
    what happened to it, because the change may lie between two peers that we asked in turn.
    """

    def __init__(self, first: Summary) -> None:
        self._furthest = first  # of the branch that is shown
        self._change = ""  # The newest change stays on the page.

    def after(self, summary: Summary, now: float) -> str:
        """Takes the newest summary and the Unix time, and returns what the page should say, if anything."""
        before, head = self._furthest.head, summary.head
        when = time.strftime("At %H:%M on %d %b", time.localtime(now))
        if before and head:
            lost = _has_more_tokens(self._furthest, summary)
            if summary.rollback and summary.rollbacks > self._furthest.rollbacks:
                change = f"the owner rolled the run back to round {summary.rollback.round:,}"
                self._change = f"{when}, {change}. The later rounds and their tokens were dropped."
            elif _commits_differ(self._furthest, summary) or (
                lost and _has_more_tokens(summary, self._furthest)
            ):
                change = f"the run had split, and this page changed to another branch at round {head.round:,}"
                self._change = f"{when}, {change}. Rounds and tokens that only the old one had were dropped."
            elif lost:
                return (
                    f"The run had reached round {before.round:,}, but the peers that answer are at round "
                    f"{head.round:,}. The later rounds and their tokens are not shown."
                )
        if head:
            self._furthest = summary
        return self._change


def _commits_differ(one: Summary, other: Summary) -> bool:
    commits = {mark.round: mark.commit for mark in one.marks}
    return any(commits.get(mark.round, mark.commit) != mark.commit for mark in other.marks)


def _has_more_tokens(one: Summary, other: Summary) -> bool:
    """In all, or for any contributor. Along one branch, none of these ever shrinks."""
    if one.head and other.head and one.head.total_tokens > other.head.total_tokens:
        return True
    if max(len(one.credits), len(other.credits)) >= MAX_CREDITS:  # A full list drops its smallest.
        return False
    tokens = {each.peer: each.tokens for each in other.credits}
    return any(each.tokens > tokens.get(each.peer, 0) for each in one.credits)


# The history


def round_of(rows: Sequence[HistoryRow], names: Mapping[str, str], number: int) -> dict[str, Any]:
    """The content of `round.json`: a sentence about that round, and its members, sorted by name."""
    at = bisect_left(rows, number, key=attrgetter("round"))
    if at == len(rows):
        newest = f"The newest that this page has is {rows[-1].round:,}." if rows else "Try again in a moment."
        return {"text": f"There is no round {number:,} yet. {newest}", "members": []}
    row = rows[at]
    members = [{"name": plain(names.get(peer) or short(peer)), "peer_id": peer} for peer in row.members]
    losses = (row.figures.train_loss, "in training"), (row.figures.val_loss, "on validation text")
    text = f"Round {number:,} is not in the history, so this is the next that is. " * (row.round != number)
    text += (
        f"Round {row.round:,}: {row.tokens:,} tokens from {count_peers(len(members))}."
        if row.round
        else "Round 0 is the model that the run began with."
    )
    text += "".join(f" Loss {loss:.3f} {where}." for loss, where in losses if loss is not None)
    return {"text": text, "members": sorted(members, key=lambda each: each["name"].casefold())}


def charts_of(
    rows: Sequence[HistoryRow], names: Mapping[str, str], first: int, last: int, pinned: str = ""
) -> dict[str, Any]:
    """The content of `charts.json`, for the rounds from `first` to `last`.

    Each column stands for `width` rounds, and lies at the middle of those that have a row.
    """
    rows = [row for row in rows if first <= row.round <= last]
    trained = [row for row in rows if row.round]
    span = trained[-1].round - trained[0].round + 1 if trained else 1
    width = -(-span // MAX_COLUMNS)
    grouped = {at: list(group) for at, group in groupby(trained, lambda row: (row.round - 1) // width)}
    # In a thinned history, a column may have no row.
    places = range(min(grouped), max(grouped) + 1) if grouped else range(0)
    columns = [grouped.get(at, []) for at in places]
    # Of each column's evaluations the last is shown, unchanged. Round 0 has a column to itself.
    evaluated = {(row.round - 1) // width: row for row in rows if row.figures.val_loss is not None}.values()
    return {
        "width": width,
        "first": places.start * width + 1,
        "rounds": [(column[0].round + column[-1].round) / 2 if column else None for column in columns],
        "train_loss": [_mean([row.figures.train_loss for row in column]) for column in columns],
        "tokens_per_second": [tokens_per_second(column) for column in columns],
        "sync_share": [sync_share(column) for column in columns],
        "val_rounds": [row.round for row in evaluated],
        "val_loss": [row.figures.val_loss for row in evaluated],
        **_lanes(columns, names, pinned),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 5) if known else None


def _lanes(columns: Sequence[Sequence[HistoryRow]], names: Mapping[str, str], pinned: str) -> dict[str, Any]:
    """For each peer, the percentage of each column's rounds that it was in.

    The pinned peer comes first, and the others in the order of `names`. Namesakes get their short ids.
    """
    counts = [Counter(chain.from_iterable(row.members for row in column)) for column in columns]
    present: set[str] = set().union(*counts)
    peers = [peer for peer in names if peer in present] + sorted(present - names.keys())
    peers.sort(key=lambda peer: peer != pinned)
    bearers = Counter(names.values())

    def label(peer: str) -> str:
        name = names.get(peer) or short(peer)
        return plain(f"{name} ({short(peer)})" if bearers[name] > 1 else name)

    lanes = [
        {
            "name": label(peer),
            "pinned": peer == pinned,
            "percent": [
                -(-100 * count[peer] // len(column)) if column else None
                for count, column in zip(counts, columns, strict=True)
            ],
        }
        for peer in peers[:MAX_LANES]
    ]
    return {"lanes": lanes, "more_lanes": len(peers) - len(lanes)}


# The web server


class PageServer(socketserver.ThreadingTCPServer):
    """Serves the page once `start` is called, with a thread for each of at most MAX_CONNECTIONS requests.

    It takes its port at once, so that a mistake in that shows before the search for the run.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        self.files, self._host = _files(), host.lower()
        self._free_connections = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._serving = False
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _PageHandler)
        except (OSError, TypeError) as error:
            code, cause = getattr(error, "errno", None), getattr(error, "strerror", error)
            fix = "port with --web" if code in (errno.EADDRINUSE, errno.EACCES) else "address with --web-host"
            raise BadInput(
                f"cannot serve the page on {host} port {port}: {cause}. Give another {fix}"
            ) from None
        bound_host, port = self.socket.getsockname()[:2]
        address = ipaddress.ip_address(bound_host)
        host = "localhost" if address.is_unspecified else self._host
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        self.is_private = address.is_loopback

    def start(self, dashboard: Dashboard) -> None:
        self.dashboard, self._serving = dashboard, True
        threading.Thread(target=self.serve_forever, args=(0.1,), name="page", daemon=True).start()

    def server_close(self) -> None:
        if self._serving:
            self.shutdown()
        super().server_close()

    def answers_to(self, host: str) -> bool:
        """Guards against DNS rebinding.

        Any site can point a name of its own at us, and could then read the page in our user's browser.
        """
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in ("localhost", self._host):
                return True
            return ipaddress.ip_address(name).is_loopback or not self.is_private
        return False

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._free_connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._free_connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A browser may go away at any moment.
            super().handle_error(request, client_address)


def _files() -> dict[str, list[Path]]:
    """The files that are joined to answer for each path. Nothing else on the disk is ever served."""
    bokeh = importlib.util.find_spec("bokeh")  # Only its scripts are needed, and importing it is slow.
    if bokeh is None or bokeh.origin is None:
        raise Failure("the page needs bokeh, which is not installed. Install diloco-peer again")
    page, scripts = Path(__file__).with_name("page"), Path(bokeh.origin).parent / "server" / "static" / "js"
    return {f"/{path.name}": [path] for path in page.iterdir() if path.suffix in _CONTENT_TYPES} | {
        "/": [page / "index.html"],
        "/bokeh.js": [scripts / "bokeh.min.js", scripts / "bokeh-api.min.js"],
    }


class _PageHandler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self.server.answers_to(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, "Open this page by its address, or by the name in --web-host.")
        elif files := self.server.files.get(path):
            self._send(
                HTTPStatus.OK, _CONTENT_TYPES[files[0].suffix], b"\n".join(map(Path.read_bytes, files))
            )
        elif path == "/status.json":
            self._send_json(self.server.dashboard.status())
        elif path in ("/charts.json", "/round.json"):
            self._send_history(path, dict(parse_qsl(query)))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _send_history(self, path: str, query: dict[str, str]) -> None:
        dashboard, pinned = self.server.dashboard, query.pop("pinned", "")
        try:
            given = {key: int(value) for key, value in query.items()}
        except ValueError:
            return self._refuse(HTTPStatus.BAD_REQUEST, "Give rounds as whole numbers.")
        if path == "/round.json":
            return self._send_json(dashboard.round(given.get("round", 0)))
        return self._send_json(dashboard.charts(given.get("first", 0), given.get("last", 2**63), pinned))

    def _send_json(self, value: object) -> None:
        self._send(HTTPStatus.OK, "application/json", json.dumps(value, separators=(",", ":")).encode())

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._send(status, "text/plain", why.encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", _SECURITY_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
