"""Decides which run a command means, and which folder holds it. Nothing is overwritten here."""

import hashlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_data_path

from dht.addresses import none_answered, peer_id_of
from dht.thread import NetworkThread
from peer.config.loading import load_spec, override
from peer.config.machine import MachineSettings
from peer.config.resolved import differences, resolve, run_id
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.storage.folder import Folder, InUse

if TYPE_CHECKING:
    from peer.swarm.meeting import FoundRun, Survey

RUN_APPEARS_SECONDS = 15  # A founder that was started along with us may still be loading.
_SHORTEST_ID = 8


@dataclass
class Enrolment:
    spec: RunSpec
    folder: Folder  # claimed
    founds: bool = False
    contacts: list[str] = field(default_factory=list)


def runs_home() -> Path:
    return user_data_path("diloco-peer") / "runs"


def complete(spec: RunSpec, *, own_data: bool) -> RunSpec:
    """The spec as a founder sends it to others."""
    from peer.training.model import resolve_model_config  # Slow to load, so flag errors come first.

    # isort: split
    from peer.data.tokenizer import byte_tokenizer

    if own_data:
        spec = override(spec, ["data.source=local"])
    return resolve(spec, resolve_model_config(spec.model.config, byte_tokenizer(), spec.data.seq_len))


class Enroller:
    def __init__(
        self, config: str | None, sets: Sequence[str], settings: MachineSettings, say: Callable[[str], None]
    ) -> None:
        self._sets, self._settings, self._say = sets, settings, say
        self._configured = load_spec(config, sets) if config is not None else None
        self._default = self._configured or load_spec(None, sets)  # Also checks the keys of --set.
        self._wanted = settings.run or (self._configured.name if self._configured else None)
        if self._configured and settings.run and not _is_named(settings.run, self._configured.name, None):
            raise BadInput(
                f"--run {settings.run} contradicts --config, whose run is {self._configured.name}. Drop one"
            )

    def enrol(self) -> Enrolment:
        settings = self._settings
        folder = Folder(settings.dir).claim() if settings.dir else None
        try:
            if folder and (stored := folder.spec()):
                return self._resume(folder, stored)
            if settings.initial_peers:
                return self._join(folder)
            if settings.run:
                raise BadInput("--run picks among the runs at --initial-peers. Give those too, or drop --run")
            return self._found(folder)
        except BaseException:
            if folder:
                folder.release()
            raise

    def _found(self, folder: Folder | None) -> Enrolment:
        spec = complete(self._default, own_data=bool(self._settings.data))
        folder = folder or self._default_folder(spec)
        if self._settings.client_mode and folder.spec() is None:
            raise BadInput("a run needs a peer that accepts connections. Found it without --client-mode")
        return Enrolment(spec, folder, founds=True)

    def _resume(self, folder: Folder, stored: RunSpec) -> Enrolment:
        holds = f"{folder.path} holds the run {stored.name} ({run_id(stored)[:12]})"
        fix = "Give another --dir for the other run"
        if self._settings.run and not _is_named(self._settings.run, stored.name, run_id(stored)):
            raise BadInput(f"{holds}, not {self._settings.run}. {fix}")
        self._require_agreement(
            stored, f"{holds}, whose spec differs", f"{fix}, or drop --config and --set to resume"
        )
        # `founds` matters only to a peer that was stopped before its first checkpoint.
        if not self._settings.initial_peers:
            return Enrolment(stored, folder, founds=not folder.memory().initial_peers)
        found = survey_of(self._settings.initial_peers)
        for run in found.runs:
            if run.id == run_id(stored):
                run.spec()  # Says who must upgrade, if either side must.
                return Enrolment(stored, folder, contacts=run.addresses)
        if other := next((run for run in found.runs if run.direct), None):
            raise BadInput(f"{holds}, but the initial peers train {other.name} ({other.id[:12]}). {fix}")
        return Enrolment(stored, folder, founds=bool(found.answered and self._configured))

    def _join(self, folder: Folder | None) -> Enrolment:
        peers, deadline, told = self._settings.initial_peers, None, None
        if self._configured:  # Loaded now, so that little time passes between finding no run and founding it.
            complete(self._configured, own_data=False)
        while True:
            found = survey_of(peers)
            if run := choose_run(found, self._wanted):
                spec = run.spec()
                fix = "Drop --config and --set to join it as it is, or give your own run another name"
                self._require_agreement(spec, f"the run {spec.name} has another spec", fix)
                return Enrolment(spec, folder or self._default_folder(spec), contacts=run.addresses)
            if found.answered and self._configured:
                return self._found(folder)
            if folder is None and (earlier := self._folder_joined_through(peers)):
                return earlier
            deadline = deadline or time.monotonic() + RUN_APPEARS_SECONDS
            if not self._settings.wait and (not found.answered or time.monotonic() > deadline):
                raise no_run(found, peers, self._wanted, " With --wait, this peer keeps trying.")
            doing = (
                "waiting for a run to appear" if found.answered else "waiting for an initial peer to answer"
            )
            if doing != told:
                self._say(told := doing)
            time.sleep(0.5)

    def _require_agreement(self, theirs: RunSpec, problem: str, fix: str) -> None:
        if self._configured is None and not self._sets:
            return
        asked = self._configured or override(theirs, self._sets)
        # A peer with --data reads that, whatever the run's source.
        if self._settings.data or self._configured is None:
            asked = override(asked, [f"data.source={theirs.data.source}"])
        if keys := differences(complete(asked, own_data=False), theirs):
            raise BadInput(f"{problem}:\n  " + "\n  ".join(keys) + f"\n{fix}")

    def _default_folder(self, spec: RunSpec) -> Folder:
        """The first free one for this run and this text."""
        key = "\0".join([run_id(spec), *sorted(map(os.path.abspath, self._settings.data))])
        name = f"{spec.name}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"
        for slot in itertools.count(1):
            with suppress(InUse):
                return Folder(runs_home() / (name if slot == 1 else f"{name}-{slot}")).claim()
        raise AssertionError

    def _folder_joined_through(self, peers: Sequence[str]) -> Enrolment | None:
        """The same command finds its folder again, even when the peers that it names are gone."""
        ids = set(map(peer_id_of, peers))
        data = tuple(map(os.path.abspath, self._settings.data))
        for path in sorted(runs_home().glob("*/memory.json"), key=lambda p: -p.stat().st_mtime):
            folder = Folder(path.parent)
            memory = folder.memory()
            if not ids & set(map(peer_id_of, memory.initial_peers)) or memory.data != data:
                continue
            spec = folder.spec()
            if spec and (not self._wanted or _is_named(self._wanted, spec.name, run_id(spec))):
                self._require_agreement(
                    spec, f"{folder.path} holds a run whose spec differs", "Give another --dir"
                )
                with suppress(InUse):
                    folder.claim().release()
                    return Enrolment(spec, self._default_folder(spec))
        return None


def _is_named(wanted: str, name: str, id: str | None) -> bool:
    return wanted == name or (id is not None and len(wanted) >= _SHORTEST_ID and id.startswith(wanted))


def survey_of(initial_peers: Sequence[str]) -> "Survey":
    from peer.swarm.meeting import survey

    with NetworkThread() as network:
        return network.run(survey(initial_peers))


def choose_run(found: "Survey", wanted: str | None) -> "FoundRun | None":
    runs = [run for run in found.runs if not wanted or _is_named(wanted, run.name, run.id)]
    # The address of a peer that trains says which run is meant.
    runs = [run for run in runs if run.direct] or runs
    if len(runs) > 1:
        raise BadInput(
            f"there are several runs at these addresses:{_listed(runs)}\nPick one with --run NAME_OR_ID"
        )
    return runs[0] if runs else None


def no_run(found: "Survey", peers: Sequence[str], wanted: str | None, hint: str = "") -> Failure:
    if not found.answered:
        return Failure(none_answered(peers) + hint)
    if found.runs:
        return BadInput(f"no run here is called {wanted}. Pick one of these with --run:{_listed(found.runs)}")
    return Failure(f"no run is online at {', '.join(peers)}. Ask its owner to start it, or found one.{hint}")


def _listed(runs: Sequence["FoundRun"]) -> str:
    return "".join(f"\n  {run.name} ({run.id[:12]})" for run in sorted(runs, key=lambda run: run.name))
