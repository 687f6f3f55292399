"""Gets this peer its tokenizer and its text: from its own files, its folder, the swarm or the web."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.data.corpus import Corpus, Use, open_corpus, open_packed
from peer.data.files import find_files
from peer.data.reader import Batches, Reader
from peer.data.remote.corpus import RemoteCorpus, hub_corpus, url_corpus
from peer.data.remote.reader import StreamReader
from peer.data.tokenizer import MAX_BUNDLE_BYTES, Tokenizer
from peer.errors import BadInput, Failure
from peer.model.base_files import MAX_PACKED_BYTES, Files, pack, packed_digest, read_folder, read_hub, unpack
from peer.protocol.invitations import Invitation
from peer.report.display import Display
from peer.storage.files import replacing
from peer.swarm.sharing import Errand, Kind, Shelf, digest_of, fetch_file
from peer.trainer.enrolment import Enrolment
from peer.trainer.homes import corpus_cache

EVAL_DATA_TOKENS = 65_536  # the most that one evaluation reads
NOT_HELD_OUT = (
    "The validation text is trained on too, so its loss cannot show when the model starts to learn by heart. "
    "For that, give --eval-data some text that is not in the data."
)


class Validation(NamedTuple):
    sequences: NDArray[np.int64]
    digest: str  # Losses can be compared as long as this stays.
    held_out: bool


def obtain_tokenizer(
    spec: RunSpec,
    places: Sequence[Path],
    contacts: Sequence[str],
    scratch: Path,
    invitation: Invitation | None = None,
) -> Tokenizer:
    """From the first sound file among `places`, or else from peers. Never from where the spec names."""
    digest = spec.tokenizer_digest
    if digest is None:
        return Tokenizer(None)
    for path in places:
        if path.is_file() and digest_of(path) == digest:
            return Tokenizer(path.read_bytes())
    errand = Errand(run_id(spec), "tokenizer", scratch, spec.swarm.timeout_seconds, MAX_BUNDLE_BYTES, digest)
    if fetched := fetch(contacts, errand, invitation):
        bundle = fetched.read_bytes()
        fetched.unlink()
        return Tokenizer(bundle)
    where = f"{places[0]} is missing or damaged, and " if places else ""
    raise Failure(f"{where}no peer has sent the run's tokenizer. Give --initial-peers of a running peer")


def obtain_base_files(
    spec: RunSpec,
    kept: Path,
    contacts: Sequence[str],
    invitation: Invitation | None = None,
    origin: str | None = None,
) -> Files:
    """The small files of the pretrained model: those `kept` here, or else from peers, or from where it came.

    `origin` is this user's own word for the model. A run from before `files_digest` has only that source.
    With no source at all the result is empty, since neither training nor a correct export depends on it.
    """
    model, digest = spec.model, spec.model.files_digest

    def from_folder() -> Files:
        return unpack(kept.read_bytes())

    def from_peers() -> Files:
        if not (digest and contacts):
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            seconds = spec.swarm.timeout_seconds
            errand = Errand(run_id(spec), "base", Path(scratch), seconds, MAX_PACKED_BYTES, digest)
            fetched = fetch(contacts, errand, invitation)
            return unpack(fetched.read_bytes()) if fetched else {}

    def from_origin() -> Files:
        if model.pretrained and model.revision:
            return read_hub(model.pretrained, model.revision)
        return read_folder(Path(origin).expanduser()) if origin else {}

    if not model.pretrained:
        return {}
    for source in (from_folder, from_peers, from_origin):
        with suppress(Failure, OSError):
            if (files := source()) and digest in (None, packed_digest(files)):
                return files
    return {}


def fetch(contacts: Sequence[str], errand: Errand, invitation: Invitation | None) -> Path | None:
    if not contacts:
        return None
    with NetworkThread() as network:
        return network.run(fetch_file(contacts, errand, invitation))


class Supplies:
    def __init__(self, enrolment: Enrolment, settings: MachineSettings, display: Display) -> None:
        self._enrolment, self._settings, self._display = enrolment, settings, display
        self._spec, self._folder = spec, folder = enrolment.spec, enrolment.folder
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
        self.tokenizer = (
            Tokenizer(enrolment.tokenizer)
            if enrolment.tokenizer
            else obtain_tokenizer(
                spec, [folder.tokenizer], enrolment.contacts, folder.path, enrolment.invitation
            )
        )
        self.corpus: Corpus | RemoteCorpus | None = None

    def open_corpus(self, use: Use = "train") -> Corpus | RemoteCorpus:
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
        sequences = text.sample(EVAL_DATA_TOKENS)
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
        )  # fmt: skip

    def _find_corpus(self, use: Use) -> Corpus | RemoteCorpus:
        data, tokenizer, progress = self._spec.data, self.tokenizer, self._display.prepare
        if self.paths or data.source == "builtin":
            return self._open_files(self.paths, use)
        if data.source == "local":
            path = self._shared_text()
            return open_packed(
                path, path.name, data.seq_len, corpus_cache(),
                tokenizer=tokenizer, packing=data.packing, progress=progress, use=use,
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
            cache=corpus_cache(),
            on_wait=self._display.say,
        )

    def _shared_text(self) -> Path:
        spec, folder = self._spec, self._folder.fetched
        for path in folder.glob("?" * 64):
            if digest_of(path) == path.name:
                return path
        progress = partial(self._display.prepare, "fetching the run's text")
        errand = Errand(run_id(spec), "corpus", folder, spec.swarm.timeout_seconds, 2**62, progress=progress)
        if fetched := fetch(self._enrolment.contacts, errand, self._enrolment.invitation):
            return fetched
        raise BadInput(
            f"the run {spec.name} trains on its peers' own text, and none of them shares theirs. "
            "Give yours with --data PATH, or ask a peer to add --share-data"
        )

    def save(self) -> None:
        self._folder.remember(data=self.paths, eval_data=self._eval_paths, encoding=self.encoding)
        path = self._folder.tokenizer
        if self.tokenizer.bundle and not (path.exists() and digest_of(path) == self.tokenizer.digest):
            with replacing(path) as draft:
                draft.write_bytes(self.tokenizer.bundle)
        model, path, enrolment = self._spec.model, self._folder.base_files, self._enrolment
        # Where nothing pins them, the Hub's cache might give only some, so each export asks the Hub itself.
        if model.files_digest or not model.revision:
            files = obtain_base_files(
                self._spec, path, enrolment.contacts, enrolment.invitation, enrolment.origin
            )
            if files and not (path.exists() and digest_of(path) == packed_digest(files)):
                with replacing(path) as draft:
                    draft.write_bytes(pack(files))

    def shelf(self) -> Shelf:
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
        return Shelf(files)

    def reader(self, peer_id: str) -> Batches:
        assert self.corpus is not None
        if isinstance(self.corpus, Corpus):
            return Reader(self.corpus, self._spec.seed, peer_id)
        return StreamReader(self.corpus, self._spec.seed, peer_id, self._folder.spool)

    def __str__(self) -> str:
        corpus = self.corpus
        if corpus is None:
            return "no text"
        if not isinstance(corpus, Corpus):
            return f"{corpus.files:,} files to stream"
        return f"{corpus.tokens:,} tokens of text" + f" with {corpus.chats:,} chats" * bool(corpus.chats)
