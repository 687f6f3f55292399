"""The swarm behind `peer.local`: several `peer.run` processes on this machine's loopback interface.

The peers are ordinary ones, each with a folder of its own. `LocalSwarm.run` starts the founder, then the rest
once the founder has an address. It learns all that it shows by following their metrics.jsonl files, on the
calling thread. However it ends, it first asks every peer to save and waits for it, so no process is left
behind.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL

from dht.addresses import split_invitation
from peer.config.machine import MachineSettings, flag_of
from peer.config.spec import BYTES, RunSpec, run_id
from peer.errors import BadInput, Failure
from peer.report.display import TRAINING, Display, open_display
from peer.report.metrics import MetricsTail, read_metrics
from peer.runtime.admin import RunOwner
from peer.runtime.launch import complete
from peer.storage.folder import AccessStore, PeerFolder, corpus_cache
from peer.types import Adopted, Evaluated, Event, Notice, RoundApplied, SampleGenerated, Started, Stopped

# The machine settings that `peer.local` takes, and passes on to every peer.
PEER_SETTINGS = [
    "data",
    "eval_data",
    "encoding",
    "allow_private_urls",
    "keep_checkpoints",
    "device",
    "precision",
    "threads",
    "micro_batch_size",
]
LEAVE_SECONDS = 120  # for a peer to save, before it is killed


def prepare_corpus(spec: RunSpec, settings: MachineSettings) -> None:
    """Tokenizes --data into the cache that the peers share. We do it, as they can show no progress bar."""
    from peer.data.bundle import bundle_of
    from peer.data.corpus import open_corpus  # Slow to load, so errors in the flags come first.
    from peer.data.tokenizer import Tokenizer

    if spec.model.pretrained:
        spec, bundle = complete(spec, own_data=True, text=settings)
        tokenizer = Tokenizer(bundle)
    else:
        tokenizer = Tokenizer(None if (name := spec.tokenizer or BYTES) == BYTES else bundle_of(name))
    with open_display(spec.rounds) as display:
        open_corpus(
            settings.data, settings.encoding, spec.data.seq_len, corpus_cache(),
            text_field=spec.data.text_field, chat_fields=spec.data.chat_fields,
            tokenizer=tokenizer, progress=display.prepare,
        )  # fmt: skip


def _peer_flags(settings: MachineSettings, size: int) -> Iterator[str]:
    """The flags that all peers get. Unless --threads is given, they divide the cores between them."""
    values = {"start_peers": size, "threads": max(1, (os.cpu_count() or 1) // size)}
    values |= settings.model_dump(include=set(PEER_SETTINGS), exclude_unset=True)
    for key, value in values.items():
        for each in value if isinstance(value, tuple) else [value]:
            yield flag_of(key) if each is True else f"{flag_of(key)}={each}"


class _PeerProcess:
    """One running `peer.run`. Its standard error is kept, in case it fails."""

    def __init__(self, folder: PeerFolder, flags: Sequence[str], stack: ExitStack) -> None:
        self.folder, self.tail = folder, MetricsTail(folder.metrics)
        self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        flags = [f"--dir={folder.path}", "--host-maddrs=/ip4/127.0.0.1/tcp/0", *flags]
        command = [sys.executable, "-m", "peer.run", *flags]
        self.process = subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=self._errors)
        self.finished = False  # It saw the run to its end.
        self.lost = False  # It ended early, and the others went on without it.

    def failure(self) -> Failure:
        self._errors.seek(0)
        said = os.fsdecode(self._errors.read()).strip().removeprefix("error: ")
        status = self.process.returncode
        if status == BadInput.exit_status:
            return BadInput(said)
        return Failure(f"{self.folder.path.name} ended early: {said or f'exit status {status}'}")


class LocalSwarm:
    """Runs `size` peers, in the folders peer-0, peer-1, ... of `root`. Only the first gets `spec_flags`."""

    def __init__(
        self, root: Path, size: int, spec: RunSpec, spec_flags: Sequence[str], settings: MachineSettings
    ) -> None:
        self._folders = [PeerFolder(root / f"peer-{i}") for i in range(size)]
        self._spec, self._spec_flags, self._flags = spec, spec_flags, list(_peer_flags(settings, size))
        self._peers: list[_PeerProcess] = []
        self._last: RoundApplied | None = None
        self._round, self._round_began = 0, time.monotonic()

    def run(self, display: Display, leaving: threading.Event) -> PeerFolder | None:
        """Returns the folder of a peer that finished the run, or None if told to leave first."""
        with ExitStack() as stack:
            stack.callback(self._stop)
            # The founder goes first, so that bad input is reported once and the others have an address.
            self._peers.append(_PeerProcess(self._folders[0], [*self._spec_flags, *self._flags], stack))
            running = list(self._peers)
            while running and not leaving.wait(0.1):
                for peer in list(running):
                    ended = peer.process.poll() is not None  # Asked first, so that we miss no last event.
                    for event in peer.tail.read():
                        peer.finished |= event == Stopped("finished")
                        if isinstance(event, Started) and peer is self._peers[0]:
                            self._peers += [self._join(folder, event, stack) for folder in self._folders[1:]]
                            running += self._peers[1:]
                        self._show(display, peer, event, is_first=peer is running[0])
                    if ended:
                        running.remove(peer)
                        if not peer.finished and not leaving.wait(0.2):
                            self._on_early_exit(display, peer, len(running))
                self._update(display)
            if leaving.is_set():
                self._stop()
                self._require_all_saved()
        return next((peer.folder for peer in self._peers if peer.finished and not leaving.is_set()), None)

    def _join(self, folder: PeerFolder, founder_started: Started, stack: ExitStack) -> _PeerProcess:
        """Starts one more peer. Any user can read a command line, so an invitation goes in a file."""
        address, _ = split_invitation(founder_started.addresses[0])
        flags = [f"--initial-peers={address}", *self._flags]
        founder, store = self._folders[0].path, AccessStore(folder.path)
        if AccessStore(founder).invitation():
            if store.invitation() is None:
                store.save_invitation(RunOwner(founder, None, (), print).invite(folder.path.name, None, 1))
            flags.append(f"--invite={store.invitation_path}")
        return _PeerProcess(folder, flags, stack)

    def _on_early_exit(self, display: Display, peer: _PeerProcess, others: int) -> None:
        """Fails if no round has been completed yet, or if too few peers are left to complete another."""
        if (self._last is None or others < self._spec.swarm.min_peers) and not any(
            p.finished for p in self._peers
        ):
            raise peer.failure()
        peer.lost = True
        display.say(f"{peer.failure()}. Going on without it.")

    def _show(self, display: Display, peer: _PeerProcess, event: Event, *, is_first: bool) -> None:
        """Shows every peer's notices. All peers report the same rounds, so only the first one's are shown."""
        ordered = isinstance(event, Notice) and event.kind == "order"
        if (ordered or isinstance(event, Started)) and (spec := peer.folder.spec()):
            # The owner may have changed the number of rounds.
            admin_log = AccessStore(peer.folder.path).admin_log(run_id(spec))
            display.rounds = int(admin_log.changes(len(admin_log)).get("rounds", spec.rounds))
        if isinstance(event, Notice):
            display.show(Notice(event.kind, f"{peer.folder.path.name}: {event.message}"))
        elif is_first and isinstance(event, RoundApplied | Evaluated | SampleGenerated | Adopted):
            display.show(event)
            if isinstance(event, RoundApplied):
                self._last, self._round_began = event, time.monotonic()
            self._round = event.round

    def _update(self, display: Display) -> None:
        """The peers do not report single steps, so we assume that a round takes as long as the last one."""
        last, limit = self._last, self._spec.data.max_epochs
        spent = limit and (last.epochs or 0.0 if last else 0.0) / limit
        if last is None:
            doing = "starting the peers, and training the first round"
            display.update(
                round=self._round, fraction=0, peers=len(self._peers), loss=None, doing=doing, spent=spent
            )
            return
        fraction = (time.monotonic() - self._round_began) / max(last.train_seconds + last.sync_seconds, 0.1)
        display.update(
            round=last.round,
            fraction=min(fraction, 0.99),
            peers=len(last.members),
            loss=last.train_loss,
            doing=TRAINING,
            spent=spent,
        )

    def _stop(self) -> None:
        for peer in self._peers:
            peer.process.terminate()
        for peer in self._peers:
            try:
                peer.process.wait(LEAVE_SECONDS)
            except subprocess.TimeoutExpired:
                peer.process.kill()
                peer.process.wait()

    def _require_all_saved(self) -> None:
        for peer in self._peers:
            # SIGINT and SIGTERM kill only a peer that is still starting, which has nothing to save.
            if not peer.lost and peer.process.returncode not in (0, -signal.SIGINT, -signal.SIGTERM):
                raise Failure(f"{peer.failure()}. The same command resumes from the last saved round")

    def losses(self) -> tuple[float, float]:
        """The validation loss at the first round that was evaluated, and at the last."""
        records = [record for folder in self._folders for record in read_metrics(folder.metrics)]
        losses = {record["round"]: record["val_loss"] for record in records if record.get("event") == "eval"}
        return losses[min(losses)] or float("nan"), losses[max(losses)] or float("nan")
