"""Runs several `peer.run` processes on loopback, and shows their progress from their metrics."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dht.addresses import split_invitation
from peer.config.spec import RunSpec, run_id
from peer.errors import BadInput, Failure
from peer.report.display import TRAINING, Display
from peer.report.metrics import MetricsTail, read_metrics
from peer.runtime.admin import RunOwner
from peer.storage.folder import AccessStore, PeerFolder
from peer.types import Adopted, Evaluated, Event, Notice, RoundApplied, SampleGenerated, Started, Stopped

LEAVE_SECONDS = 120


class LocalPeer:
    def __init__(self, folder: PeerFolder, flags: Sequence[str], stack: ExitStack) -> None:
        self.folder, self.tail = folder, MetricsTail(folder.metrics)
        self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [
            sys.executable,
            "-m",
            "peer.run",
            f"--dir={folder.path}",
            "--host-maddrs=/ip4/127.0.0.1/tcp/0",
        ]
        self.process = subprocess.Popen(
            [*command, *flags], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=self._errors
        )
        self.finished = self.lost = False

    def failure(self) -> Failure:
        self._errors.seek(0)
        said = os.fsdecode(self._errors.read()).strip().removeprefix("error: ")
        status = self.process.returncode
        if status == BadInput.exit_status:
            return BadInput(said)
        return Failure(f"{self.folder.path.name} ended early: {said or f'exit status {status}'}")


class LocalSwarm:
    def __init__(
        self, root: Path, size: int, spec: RunSpec, spec_flags: Sequence[str], flags: Sequence[str]
    ) -> None:
        self._folders = [PeerFolder(root / f"peer-{i}") for i in range(size)]
        self._min_peers, self._spec_flags = spec.swarm.min_peers, spec_flags
        self._max_epochs = spec.data.max_epochs
        self._flags = [*flags, f"--start-peers={size}"]
        self._peers: list[LocalPeer] = []
        self._last: RoundApplied | None = None
        self._round, self._round_began = 0, time.monotonic()

    def run(self, display: Display, leaving: threading.Event) -> PeerFolder | None:
        """Returns the folder of a peer that finished the run, or None if told to leave first."""
        with ExitStack() as stack:
            stack.callback(self._stop)
            # The founder goes first, so that bad input is reported once and the others have an address.
            self._peers.append(LocalPeer(self._folders[0], [*self._spec_flags, *self._flags], stack))
            running = list(self._peers)
            while running and not leaving.wait(0.1):
                for peer in list(running):
                    ended = peer.process.poll() is not None
                    for event in peer.tail.read():
                        peer.finished |= event == Stopped("finished")
                        if isinstance(event, Started) and peer is self._peers[0]:
                            # Any user can read a command line, so invitations go by file.
                            address, _ = split_invitation(event.addresses[0])
                            flags = [f"--initial-peers={address}", *self._flags]
                            self._peers += [self._join(folder, flags, stack) for folder in self._folders[1:]]
                            running += self._peers[1:]
                        self._show(display, peer, event, speaks=peer is running[0])
                    if ended:
                        running.remove(peer)
                        if not peer.finished and not leaving.wait(0.2):
                            self._lost(display, peer, len(running))
                self._update(display)
            if leaving.is_set():
                self._stop()
                self._require_all_saved()
        return next((peer.folder for peer in self._peers if peer.finished and not leaving.is_set()), None)

    def _join(self, folder: PeerFolder, flags: Sequence[str], stack: ExitStack) -> LocalPeer:
        founder, access_store = self._folders[0].path, AccessStore(folder.path)
        if AccessStore(founder).invitation():
            if access_store.invitation() is None:
                access_store.save_invitation(
                    RunOwner(founder, None, (), print).invite(folder.path.name, None, 1)
                )
            flags = [*flags, f"--invite={access_store.invitation_path}"]
        return LocalPeer(folder, flags, stack)

    def _lost(self, display: Display, peer: LocalPeer, others: int) -> None:
        if (self._last is None or others < self._min_peers) and not any(p.finished for p in self._peers):
            raise peer.failure()
        peer.lost = True
        display.say(f"{peer.failure()}. Going on without it.")

    def _show(self, display: Display, peer: LocalPeer, event: Event, *, speaks: bool) -> None:
        ordered = isinstance(event, Notice) and event.kind == "order"
        if (ordered or isinstance(event, Started)) and (spec := peer.folder.spec()):
            admin_log = AccessStore(peer.folder.path).admin_log(run_id(spec))
            display.rounds = int(admin_log.changes(len(admin_log)).get("rounds", spec.rounds))
        if isinstance(event, Notice):
            display.show(Notice(event.kind, f"{peer.folder.path.name}: {event.message}"))
        elif speaks and isinstance(event, RoundApplied | Evaluated | SampleGenerated | Adopted):
            display.show(event)
            if isinstance(event, RoundApplied):
                self._last, self._round_began = event, time.monotonic()
            self._round = event.round

    def _update(self, display: Display) -> None:
        last, limit = self._last, self._max_epochs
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
            # A gentler signal ends only a peer that is still starting, and has nothing to save.
            if not peer.lost and peer.process.returncode not in (0, -signal.SIGINT, -signal.SIGTERM):
                raise Failure(f"{peer.failure()}. The same command resumes from the last saved round")

    def losses(self) -> tuple[float, float]:
        """On validation text, at the first round evaluated and at the last."""
        records = [record for folder in self._folders for record in read_metrics(folder.metrics)]
        losses = {record["round"]: record["val_loss"] for record in records if record.get("event") == "eval"}
        return losses[min(losses)] or float("nan"), losses[max(losses)] or float("nan")
