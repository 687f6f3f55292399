"""A stand-in for the Hugging Face Hub on loopback, which the real client accepts as HF_ENDPOINT.

Like the Hub, it answers the API itself and redirects downloads to a store on another origin. A model is
added and served like a data set. It takes uploads as the Hub takes small files, inside the commit's request.
"""

import base64
import contextlib
import functools
import gzip
import hashlib
import io
import json
import random
import re
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

C4 = "allenai/c4"
FINEWEB = "HuggingFaceFW/fineweb-edu"
PAGE = 50  # entries in one page of a listing
WORDS = [f"{a}{b}{c}" for a in "bdfgklmnprst" for b in ("a", "ee", "i", "oo", "u") for c in "dlmnrst"]


@functools.lru_cache(20_000)
def document(file, row, words=40):
    return f"file {file} row {row}: " + " ".join(random.Random(f"{file}/{row}").choices(WORDS, k=words))


def card(configs):
    return f"---\n{yaml.safe_dump({'configs': configs})}---\n# A data set\n".encode()


def json_lines(texts):
    return "".join(json.dumps({"text": text, "url": "none"}) + "\n" for text in texts).encode()


class StandIn:
    def __init__(self):
        # "down" hangs up on every request. "cut" and "stall" break off each download half-way.
        # "403" is the store's answer alone, as when the Hub's CDN rejects an address that the Hub signed.
        self.fault = None
        self.retry_after = 1
        self.ranges = True
        self.xet = False  # whether weights are offered over Xet, whose service refuses every request
        self.xet_requests = 0
        self.gated, self.private, self.read_only = set(), set(), set()  # repositories
        self.expired = set()  # tokens
        self.redirects = {}  # from a name given to file_url, to any address
        self.bytes_by_file = Counter()  # by the path within the data set; cards are not counted
        self.bytes_by_client = Counter()  # by the name given to url_for, or else the bearer token
        self.served = defaultdict(Counter)  # served[client][path]
        self.tokens = {"hub": set(), "store": set()}  # the Authorization headers that each has seen
        self.requests = 0
        self.commits = {}  # (data set, commit) -> {path: bytes}
        self.main = {}
        self.files = {}
        self.lock = threading.Lock()
        self.closed = threading.Event()

    def __enter__(self):
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in self.tokens]
        for server, role in zip(self._servers, self.tokens, strict=True):
            server.hub, server.role = self, role
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.store = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        return self

    def __exit__(self, *_):
        self.closed.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def url_for(self, client):
        """An endpoint whose downloads are counted under this name."""
        return f"{self.url}/client/{client}"

    def environment(self, home, client="anyone"):
        """The variables that aim another process here, and keep it away from the user's own token."""
        return {"HF_ENDPOINT": self.url_for(client), "HF_HOME": str(home), "HF_TOKEN": f"hf_{client}"}

    def aim(self, monkeypatch):
        """Aim this process here. The library read HF_ENDPOINT when it was imported."""
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", self.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)

    def add(self, dataset, files):
        """Make a commit of exactly these files, move the main branch to it, and return it."""
        listing = sorted((path, hashlib.sha1(content).hexdigest()) for path, content in files.items())
        commit = hashlib.sha1(repr(listing).encode()).hexdigest()
        self.commits[dataset, commit], self.main[dataset] = files, commit
        return commit

    def add_c4(self, files, documents_a_file, words=40):
        def shard(file):
            texts = (document(file, row, words) for row in range(documents_a_file))
            return gzip.compress(json_lines(texts), 1, mtime=0)

        def config(name):
            splits = [{"split": s, "path": f"{name}/c4-{s}.*.json.gz"} for s in ("train", "validation")]
            return {"config_name": name, "data_files": splits}

        shards = {f"en/c4-train.{file:05}-of-{files:05}.json.gz": shard(file) for file in range(files)}
        shards["en/c4-validation.00000-of-00001.json.gz"] = shard("validation")
        for split in ("train", "validation"):
            shards[f"realnewslike/c4-{split}.00000-of-00001.json.gz"] = shard("news")
        return self.add(C4, shards | {"README.md": card([config("en"), config("realnewslike")])})

    def add_fineweb(self, files, documents_a_file, words=40, rows_a_group=100):
        """Half of each file is a column that nobody should download."""

        def shard(file):
            rows, out = range(documents_a_file), io.BytesIO()
            texts = [document(file, row, words) for row in rows]
            table = pa.table({"text": texts, "id": [text[::-1] for text in texts]})
            pq.write_table(table, out, row_group_size=rows_a_group)
            return out.getvalue()

        shards = {f"sample/10BT/{file:03}_00000.parquet": shard(file) for file in range(files)}
        shards["data/CC-MAIN-2024-10/000_00000.parquet"] = shard("crawl")
        configs = [
            {"config_name": name, "data_files": [{"split": "train", "path": path}]}
            for name, path in [("default", "data/*/*"), ("sample-10BT", "sample/10BT/*")]
        ]
        return self.add(FINEWEB, shards | {"README.md": card(configs)})

    def add_file(self, name, content):
        """Serve a file outside any data set, or replace it, and return its URL."""
        self.files[name] = content
        return self.file_url(name)

    def file_url(self, name):
        return f"{self.store}/files/{quote(name)}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub = self.hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization")
        hub.requests += 1
        hub.tokens[self.server.role].add(token)
        url = urlsplit(self.path)
        client, path = re.fullmatch(r"(?:/client/([^/]+))?(.*)", url.path).groups()
        self.client, self.query = client or (token or "anyone").removeprefix("Bearer "), parse_qs(url.query)
        if hub.fault == "down" or hub.closed.is_set():
            self.close_connection = True
        elif hub.fault in ("429", "502"):
            self.reply(int(hub.fault), headers={"Retry-After": hub.retry_after} if hub.fault == "429" else {})
        elif hub.fault == "403" and self.server.role == "store":
            self.reply(403)
        elif path.startswith("/xet/"):
            hub.xet_requests += 1
            self.reply(403)
        elif path == "/xet-token":
            access = {"Cas-Url": f"{hub.store}/xet", "Access-Token": "none", "Token-Expiration": 2**32}
            self.reply(200, headers={f"X-Xet-{name}": value for name, value in access.items()})
        elif token and token.removeprefix("Bearer ") in hub.expired:
            self.reply(401)
        elif path == "/api/repos/create":
            self.create(json.loads(self.body))
        elif path == "/api/validate-yaml":
            self.json({})
        elif match := re.fullmatch(r"/files/(.+)", path):
            self.loose_file(unquote(match[1]))
        elif match := re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path
        ):
            self.dataset(*map(unquote, match.groups()))
        else:
            self.missing("RepoNotFound")

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, asked):
        hub, name = self.hub, f"{asked['organization']}/{asked['name']}"
        if name in hub.main or name in hub.read_only:
            return self.reply(
                403 if name in hub.read_only else 409, json.dumps({"url": f"{hub.url}/{name}"}).encode()
            )
        hub.add(name, {".gitattributes": b""})
        self.set_visibility(name, asked)
        self.json({"url": f"{hub.url}/{name}"})

    def set_visibility(self, name, asked):
        is_private = asked.get("private") or asked.get("visibility") == "private"
        (self.hub.private.add if is_private else self.hub.private.discard)(name)

    def commit(self, name, files):
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.hub.add(name, files)
        self.json({"commitUrl": f"{self.hub.url}/{name}/commit/{commit}", "commitOid": commit})

    def loose_file(self, name):
        if name in self.hub.redirects:
            self.reply(302, headers={"Location": self.hub.redirects[name]})
        elif name in self.hub.files:
            self.download(name, self.hub.files[name])
        else:
            self.reply(404)

    def dataset(self, dataset, verb, revision, path):
        hub = self.hub
        if dataset not in hub.main:
            return self.missing("RepoNotFound", 401)
        commit = hub.main[dataset] if revision in ("", "main") else revision
        files = hub.commits.get((dataset, commit))
        if files is None:
            return self.missing("RevisionNotFound")
        if dataset in hub.gated and verb in ("auth-check", "resolve"):
            return self.missing("GatedRepo", 401)
        if verb == "preupload":
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.json({"files": [each | how for each in json.loads(self.body)["files"]]})
        if verb == "commit":
            return self.commit(dataset, dict(files))
        if verb == "settings":
            self.set_visibility(dataset, json.loads(self.body))
        if verb == "tree":
            return self.tree(files, path)
        if verb == "paths-info":
            text = self.body.decode()
            paths = (json.loads(text) if text.startswith("{") else parse_qs(text))["paths"]
            entries = _entries(files)
            return self.json([entries[path] for path in paths if path in entries])
        if verb not in ("resolve", "stored"):
            about = {"id": dataset, "sha": commit, "private": dataset in hub.private}
            return self.json(about | {"siblings": [{"rfilename": p} for p in files]})
        if path not in files:
            return self.missing("EntryNotFound")
        if verb == "stored" or path == "README.md":
            return self.download(path, files[path], {"X-Repo-Commit": commit})
        location = f"{hub.store}/client/{self.client}/datasets/{dataset}/stored/{commit}/{quote(path)}"
        linked = {"X-Linked-Size": len(files[path]), "X-Linked-Etag": _etag(files[path])}
        if hub.xet and path.endswith(".safetensors"):
            linked |= {"X-Xet-Hash": "1" * 64, "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
        self.reply(302, headers={"Location": location, "X-Repo-Commit": commit} | linked)

    def tree(self, files, folder):
        prefix = f"{folder}/" if folder else ""
        deep = self.query.get("recursive", [""])[0].lower() in ("true", "1")
        entries = [
            entry
            for path, entry in sorted(_entries(files).items())
            if path.startswith(prefix) and (deep or "/" not in path.removeprefix(prefix))
        ]
        if not entries:
            return self.missing("EntryNotFound")
        start = int(self.query.get("cursor", [0])[0])
        after = f"{self.hub.url}{urlsplit(self.path).path}?recursive={deep}&cursor={start + PAGE}"
        link = {"Link": f'<{after}>; rel="next"'} if start + PAGE < len(entries) else {}
        self.json(entries[start : start + PAGE], link)

    def download(self, path, content, headers=None):
        hub, size, status = self.hub, len(content), 200
        headers = {"ETag": _etag(content)} | (headers or {})
        if hub.ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, last = int(match[1]), min(int(match[2] or size), size - 1)
            if start >= size:
                return self.reply(416, headers={"Content-Range": f"bytes */{size}"})
            status, content = 206, content[start : last + 1]
            headers["Content-Range"] = f"bytes {start}-{last}/{size}"
        fault = hub.fault
        sent = content[: (len(content) + 1) // 2] if fault in ("cut", "stall") else content
        if self.command != "HEAD" and path != "README.md":
            with hub.lock:
                hub.bytes_by_file[path] += len(sent)
                hub.bytes_by_client[self.client] += len(sent)
                hub.served[self.client][path] += len(sent)
        self.reply(status, sent, headers | {"Content-Length": len(content)})
        self.close_connection = len(sent) < len(content)
        while self.close_connection and hub.fault == "stall" and not hub.closed.wait(0.02):
            pass

    def missing(self, code, status=404):
        self.reply(status, headers={"X-Error-Code": code})

    def json(self, value, headers=None):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"} | (headers or {}))

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _etag(content):
    return f'"{hash(content) % 2**64:040x}"'


def _entries(files):
    folders = {path[: match.start()] for path in files for match in re.finditer("/", path)}
    entries = {path: {"type": "directory", "path": path, "oid": "0" * 40} for path in folders}
    return entries | {
        path: {"type": "file", "path": path, "size": len(content), "oid": _etag(content).strip('"')}
        for path, content in files.items()
    }
