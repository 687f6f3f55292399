"""Decides which run a command means, and which folder holds it. Nothing is overwritten here."""

import importlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from dht.addresses import peer_id_of
from peer.config.loading import load_spec, override
from peer.config.machine import MachineSettings
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.protocol.invitations import Invitation
from peer.report.metrics import read_metrics
from peer.storage.folder import Folder
from peer.storage.papers import Papers
from peer.trainer.admission import check_fit, folders_invitation, given_invitation
from peer.trainer.choosing import choose_run, is_named, no_run, survey_of
from peer.trainer.founding import complete, disagreement, is_private_by_default
from peer.trainer.homes import default_folder, earlier_folders

RUN_APPEARS_SECONDS = 15  # A founder that was started along with us may still be loading.


@dataclass
class Enrolment:
    spec: RunSpec
    folder: Folder  # claimed
    founds: bool = False
    contacts: list[str] = field(default_factory=list)
    tokenizer: bytes | None = None  # a founder's bundle
    origin: str | None = None  # model.pretrained as this command has it, which is never a stranger's word
    invitation: Invitation | None = None
    invites_by_address: bool = False  # It founds a run that is private by default.


def _has_had_a_model(folder: Folder) -> bool:
    from peer.storage.archive import Archive  # Slow to load.

    return Archive(folder.path).ever_used() or any(
        record.get("event") == "adopt" for record in read_metrics(folder.metrics)
    )


class Enroller:
    def __init__(
        self,
        config: str | RunSpec | None,
        sets: Sequence[str],
        settings: MachineSettings,
        say: Callable[[str], None],
    ) -> None:
        self._sets, self._settings, self._say = sets, settings, say
        self._own_data, self._invitation = bool(settings.data), given_invitation(settings.invite)
        self._configured = load_spec(config, sets) if config is not None else None
        self._default = self._configured or load_spec(None, sets)  # Also checks the keys of --set.
        self._wanted = settings.run or (self._configured.name if self._configured else None)
        if self._configured and settings.run and not is_named(settings.run, self._configured.name, None):
            raise BadInput(
                f"--run {settings.run} contradicts --config, whose run is {self._configured.name}. Drop one"
            )

    def enrol(self) -> Enrolment:
        found = self._enrol()
        spec, folder = found.spec, found.folder
        owner = Papers(folder.path).charter(run_id(spec)).owner
        try:
            check_fit(self._invitation, spec, owner)
            invitation = self._invitation_for(folder, spec)
        except Failure:
            folder.release()
            raise
        # A folder that knows the owner and never had a model is a restored backup, and must not begin again.
        founds = found.founds and (owner is None or _has_had_a_model(folder))
        return replace(found, founds=founds, origin=self._default.model.pretrained, invitation=invitation)

    def _invitation_for(self, folder: Folder, spec: RunSpec) -> Invitation | None:
        """Whoever has joined before need not give the invitation again, nor drop one that is now banned."""
        given, identity = self._invitation, self._settings.identity_path or folder.identity
        if given and given.permit.key not in Papers(folder.path).charter(run_id(spec)).banned:
            return given
        return folders_invitation(spec, folder.path, identity) or given

    def _enrol(self) -> Enrolment:
        settings = self._settings
        folder = Folder(settings.dir).claim() if settings.dir else None
        try:
            if folder and (stored := folder.spec()):
                return self._resume(folder, stored)
            if settings.initial_peers:
                return self._join(folder)
            if settings.run:
                raise BadInput("--run picks among the runs at --initial-peers. Give those too, or drop --run")
            return (folder is None and self._founded_before()) or self._found(folder)
        except BaseException:
            if folder:
                folder.release()
            raise

    def _found(self, folder: Folder | None) -> Enrolment:
        if self._invitation:
            raise BadInput("--invite is for joining. Give the --initial-peers of the run that it is for")
        if self._default.data.source == "local" and not (self._own_data or self._settings.no_train):
            raise BadInput("this run trains on your own text and chats. Give them with --data PATH")
        if not self._default.model.parameters:  # A script's processor is its own to set up.
            from peer.training.device import set_up_processor

            set_up_processor(self._settings.threads)  # Founding tries the model out.
        spec, tokenizer = complete(self._default, own_data=self._own_data)
        folder = folder or default_folder(spec, self._settings)
        if self._settings.client_mode and folder.spec() is None:
            raise BadInput("a run needs a peer that accepts connections. Found it without --client-mode")
        private = is_private_by_default(self._default, own_data=self._own_data)
        return Enrolment(spec, folder, founds=True, tokenizer=tokenizer, invites_by_address=private)

    def _resume(self, folder: Folder, stored: RunSpec) -> Enrolment:
        holds = f"{folder.path} holds the run {stored.name} ({run_id(stored)[:12]})"
        fix = "Give another --dir for the other run"
        if self._settings.run and not is_named(self._settings.run, stored.name, run_id(stored)):
            raise BadInput(f"{holds}, not {self._settings.run}. {fix}")
        self._require_agreement(
            stored, f"{holds}, whose spec differs", f"{fix}, or drop --config and --set to resume"
        )
        # `founds` matters only to a peer that was stopped before its first checkpoint.
        if not self._settings.initial_peers:
            return Enrolment(stored, folder, founds=not folder.memory().initial_peers)
        found = survey_of(self._settings.initial_peers, self._invitation_for(folder, stored))
        for run in found.runs:
            if run.id == run_id(stored):
                run.spec()  # Says who must upgrade, if either side must.
                return Enrolment(stored, folder, contacts=run.addresses)
        if other := next((run for run in found.runs if run.direct), None):
            raise BadInput(f"{holds}, but the initial peers train {other.name} ({other.id[:12]}). {fix}")
        return Enrolment(stored, folder, founds=bool(found.answered and self._configured))

    def _join(self, folder: Folder | None) -> Enrolment:
        peers, deadline, told = self._settings.initial_peers, None, None
        # Loaded now, so that little time passes between finding no run and founding it.
        if self._configured and not self._configured.model.parameters:
            importlib.import_module("peer.training.model")
        earlier = self._earlier_folder() if folder is None else None
        invitation = self._invitation_for(*earlier) if earlier else self._invitation
        while True:
            found = survey_of(peers, invitation)
            if run := choose_run(found, self._wanted):
                spec = run.spec()
                fix = "Drop --config and --set to join it as it is, or give your own run another name"
                self._require_agreement(spec, f"the run {spec.name} has another spec", fix)
                return Enrolment(spec, folder or default_folder(spec, self._settings), contacts=run.addresses)
            if earlier:
                return Enrolment(earlier[1], default_folder(earlier[1], self._settings))
            if found.answered and self._configured:
                return self._found(folder)
            deadline = deadline or time.monotonic() + RUN_APPEARS_SECONDS
            if not self._settings.wait and (not found.answered or time.monotonic() > deadline):
                raise no_run(found, peers, self._wanted, " With --wait, this peer keeps trying.")
            doing = (
                "waiting for a run to appear" if found.answered else "waiting for an initial peer to answer"
            )
            if doing != told:
                self._say(told := doing)
            time.sleep(0.5)

    def _disagreement(self, theirs: RunSpec) -> list[str]:
        if self._configured is None and not self._sets:
            return []
        return disagreement(self._configured or override(theirs, self._sets), theirs, own_data=self._own_data)

    def _require_agreement(self, theirs: RunSpec, problem: str, fix: str) -> None:
        if keys := self._disagreement(theirs):
            raise BadInput(f"{problem}:\n  " + "\n  ".join(keys) + f"\n{fix}")

    def _founded_before(self) -> Enrolment | None:
        """Found by what was asked, since a Hub branch may by now give another run id."""
        for _, spec in earlier_folders(self._settings):
            if spec.name == self._default.name and not disagreement(
                self._default, spec, own_data=self._own_data
            ):
                return Enrolment(spec, default_folder(spec, self._settings), founds=True)
        return None

    def _earlier_folder(self) -> tuple[Folder, RunSpec] | None:
        """The same command finds its folder again, even when the peers that it names are gone."""
        ids = set(map(peer_id_of, self._settings.initial_peers))
        for folder, spec in earlier_folders(self._settings):
            named = not self._wanted or is_named(self._wanted, spec.name, run_id(spec))
            if (
                named
                and ids & set(map(peer_id_of, folder.memory().initial_peers))
                and not self._disagreement(spec)
            ):
                return folder, spec
        return None
