"""Gets a peer the tokenizer and the text that it needs before it can train. models.py gets it the model.

Each may come from the peer's own files, its folder, other peers or the web. The spec pins the tokenizer by
digest, so it is checked wherever it came from, and a name in a stranger's spec is never looked up on disk.
All of this runs on the main thread, before the peer joins any round.
"""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, run_id
from peer.data.bundle import MAX_BUNDLE_BYTES
from peer.data.corpus import Corpus, Use, open_corpus, open_packed
from peer.data.files import find_files
from peer.data.reader import BatchReader, LocalReader
from peer.data.stream_corpus import StreamCorpus, hub_corpus, url_corpus
from peer.data.stream_reader import StreamReader
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.model.files import (
    MAX_PACKED_BYTES,
    Files,
    Progress,
    pack,
    packed_digest,
    read_folder,
    read_hub,
    unpack,
)
from peer.net.file_transfer import FileFetch, FileServer, Kind, digest_of, fetch_file
from peer.protocol.invitations import Invitation
from peer.report.display import Display
from peer.runtime.launch import ResolvedRun
from peer.storage.files import replacing
from peer.storage.folder import corpus_cache

EVAL_DATA_TOKENS = 65_536  # the most that one evaluation reads, unless eval.tokens is more
NOT_HELD_OUT = (
    "The validation text is trained on too, so its loss cannot show when the model starts to learn by heart. "
    "For that, give --eval-data some text that is not in the data."
)
_FETCHING = {"corpus": "fetching the run's text", "frozen": "fetching the pretrained model"}


class Validation(NamedTuple):
    sequences: NDArray[np.int64]
    digest: str  # Losses can be compared as long as this stays.
    held_out: bool


@dataclass(frozen=True)
class FileClient:
    """Gets a run's files from the peers at these addresses, unless a sound copy is at hand."""

    spec: RunSpec
    contacts: Sequence[str] = ()
    invitation: Invitation | None = None

    def fetch(
        self, kind: Kind, folder: Path, max_bytes: int, digest: str | None, progress: Progress | None = None
    ) -> Path | None:
        """None if no peer offers it."""
        if not self.contacts:
            return None
        wanted = FileFetch(
            run_id(self.spec), kind, folder, self.spec.swarm.timeout_seconds, max_bytes, digest
        )
        if progress:
            wanted = replace(wanted, progress=partial(progress, _FETCHING[kind]))
        with NetworkThread() as network:
            return network.run(fetch_file(self.contacts, wanted, self.invitation))

    def _fetch_small(self, kind: Kind, max_bytes: int, digest: str | None) -> bytes | None:
        with tempfile.TemporaryDirectory() as scratch:
            fetched = self.fetch(kind, Path(scratch), max_bytes, digest) if digest else None
            return fetched.read_bytes() if fetched else None

    def tokenizer(self, kept: Path) -> Tokenizer:
        if (digest := self.spec.tokenizer_digest) is None:
            return Tokenizer(None)
        if holds(kept, digest):
            return Tokenizer(kept.read_bytes())
        if bundle := self._fetch_small("tokenizer", MAX_BUNDLE_BYTES, digest):
            return Tokenizer(bundle)
        where = "" if self.contacts else f"{kept} is missing or damaged, and "
        raise Failure(f"{where}no peer has sent the run's tokenizer. Give --initial-peers of a running peer")

    def base_files(self, kept: Path, origin: str | None = None) -> Files:
        """The small files of the pretrained model: those `kept` here, or else from peers, or from its source.

        `origin` is this user's own word for the model. A run from before `files_digest` has only that source.
        With no source at all the result is empty, since neither training nor a correct export depends on it.
        """
        model, digest = self.spec.model, self.spec.model.files_digest

        def from_folder() -> Files:
            return unpack(kept.read_bytes())

        def from_peers() -> Files:
            packed = self._fetch_small("base", MAX_PACKED_BYTES, digest)
            return unpack(packed) if packed else {}

        def from_origin() -> Files:
            if model.pretrained and model.revision:
                return read_hub(model.pretrained, model.revision)
            return read_folder(Path(origin).expanduser()) if origin else {}

        for source in (from_folder, from_peers, from_origin) if model.pretrained else ():
            with suppress(Failure, OSError):
                if (files := source()) and digest in (None, packed_digest(files)):
                    return files
        return {}


def holds(path: Path, digest: str | None) -> bool:
    return path.is_file() and digest_of(path) == digest


def _keep(path: Path, data: bytes) -> None:
    if not holds(path, hashlib.sha256(data).hexdigest()):
        with replacing(path) as draft:
            draft.write_bytes(data)


class RunAssets:
    """A peer's tokenizer and text. Nothing that a later start depends on is written until `save`."""

    def __init__(self, resolved: ResolvedRun, settings: MachineSettings, display: Display) -> None:
        self._origin, self._settings, self._display = resolved.origin, settings, display
        self._spec, self._folder = spec, folder = resolved.spec, resolved.folder
        memory = folder.memory()
        self.paths = tuple(map(os.path.abspath, settings.data)) or memory.data
        # Given anew, --data replaces the validation text too.
        self._eval_paths = tuple(map(os.path.abspath, settings.eval_data))
        self._eval_paths = self._eval_paths or (() if settings.data else memory.eval_data)
        given = settings.data or "encoding" in settings.model_fields_set
        self.encoding = settings.encoding if given else memory.encoding
        if settings.share_data and not (self.paths or spec.data.source == "local"):
            raise BadInput(
                "--share-data offers this peer's --data, and it has none. Give some, or drop the flag"
            )
        self._peers = FileClient(spec, resolved.contacts, resolved.invitation)
        self.tokenizer = (
            Tokenizer(resolved.tokenizer) if resolved.tokenizer else self._peers.tokenizer(folder.tokenizer)
        )
        self.corpus: Corpus | StreamCorpus | None = None

    def open_corpus(self, use: Use = "train") -> Corpus | StreamCorpus:
        self.corpus = self._find_corpus("train on all" if self._eval_paths and use == "train" else use)
        return self.corpus

    def validation(self) -> Validation:
        assert self.corpus is not None
        if not self._eval_paths:
            return Validation(self.corpus.validation(), self.corpus.digest, self.corpus.held_out)
        try:
            text = self._open_files(self._eval_paths, "sample")
        except BadInput as error:
            raise BadInput(str(error).replace("--data", "--eval-data")) from error
        sequences = text.sample(max(EVAL_DATA_TOKENS, self._spec.validation_tokens))
        if len(sequences) < text.trained:
            self._display.say(
                f"validating on {sequences.size:,} of the {text.tokens:,} tokens of --eval-data"
            )
        ours, theirs = (set(find_files(each).paths) for each in (self.paths, self._eval_paths))
        return Validation(sequences, text.digest, text.digest != self.corpus.digest and not ours & theirs)

    def _open_files(self, paths: Sequence[str], use: Use) -> Corpus:
        data = self._spec.data
        return open_corpus(
            paths, self.encoding, data.seq_len, corpus_cache(),
            text_field=data.text_field, chat_fields=data.chat_fields, tokenizer=self.tokenizer,
            packing=data.packing, progress=self._display.prepare, use=use,
            validation_tokens=self._spec.validation_tokens,
        )  # fmt: skip

    def _find_corpus(self, use: Use) -> Corpus | StreamCorpus:
        data, tokenizer, progress = self._spec.data, self.tokenizer, self._display.prepare
        if self.paths or data.source == "builtin":
            return self._open_files(self.paths, use)
        if data.source == "local":
            path = self._shared_text()
            return open_packed(
                path, path.name, data.seq_len, corpus_cache(),
                tokenizer=tokenizer, packing=data.packing, progress=progress, use=use,
                validation_tokens=self._spec.validation_tokens,
            )  # fmt: skip
        if data.dataset and data.revision:
            remote = partial(hub_corpus, data.dataset, data.subset, data.split, data.revision)
        else:
            remote = partial(url_corpus, data.urls, allow_private=self._settings.allow_private_urls)
        return remote(
            text_field=data.text_field,
            chat_fields=data.chat_fields,
            seq_len=data.seq_len,
            tokenizer=tokenizer,
            packing=data.packing,
            validation_tokens=self._spec.validation_tokens,
            cache=corpus_cache(),
            on_wait=self._display.say,
        )

    def _shared_text(self) -> Path:
        spec, folder = self._spec, self._folder.fetched
        for path in folder.glob("?" * 64):
            if digest_of(path) == path.name:
                return path
        if fetched := self._peers.fetch("corpus", folder, 2**62, None, self._display.prepare):
            return fetched
        raise BadInput(
            f"the run {spec.name} trains on its peers' own text, and none of them shares theirs. "
            "Give yours with --data PATH, or ask a peer to add --share-data"
        )

    def save(self) -> None:
        self._folder.remember(data=self.paths, eval_data=self._eval_paths, encoding=self.encoding)
        if self.tokenizer.bundle:
            _keep(self._folder.tokenizer, self.tokenizer.bundle)
        model, path = self._spec.model, self._folder.base_files
        # Where nothing pins them, the Hub's cache might give only some, so each export asks the Hub itself.
        if (model.files_digest or not model.revision) and (
            files := self._peers.base_files(path, self._origin)
        ):
            _keep(path, pack(files))

    def file_server(self) -> FileServer:
        """Text is on it only with --share-data."""
        files: dict[Kind, tuple[Path, str]] = {}
        if self.tokenizer.bundle:
            files["tokenizer"] = self._folder.tokenizer, self.tokenizer.digest
        if (digest := self._spec.model.frozen_digest) and self._spec.model.pretrained:
            files["frozen"] = self._folder.frozen, digest
        if (digest := self._spec.model.files_digest) and self._folder.base_files.exists():
            files["base"] = self._folder.base_files, digest
        if self._settings.share_data and isinstance(self.corpus, Corpus):
            files["corpus"] = self.corpus.text_path, self.corpus.digest
        return FileServer(files)

    def reader(self, peer_id: str) -> BatchReader:
        assert self.corpus is not None
        if isinstance(self.corpus, Corpus):
            return LocalReader(self.corpus, self._spec.seed, peer_id)
        return StreamReader(self.corpus, self._spec.seed, peer_id, self._folder.spool)

    def __str__(self) -> str:
        corpus = self.corpus
        if corpus is None:
            return "no text"
        if not isinstance(corpus, Corpus):
            return f"{corpus.files:,} files to stream"
        return f"{corpus.tokens:,} tokens of text" + f" with {corpus.chats:,} chats" * bool(corpus.chats)
