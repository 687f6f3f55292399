"""Decides which run a command means, and which folder holds it: found a new run, join one, or resume.

`RunResolver` makes that choice before anything else starts, and overwrites nothing. A founder's spec is then
`complete`d: all that could change later, such as a Hub branch, is pinned, since the spec's hash is the run
id. A peer that joins or resumes with a config of its own is refused if the two have any `disagreement`.

transformers takes seconds to load, so it is imported only where it is needed.
"""

import importlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from dht.addresses import none_answered, peer_id_of
from dht.thread import NetworkThread
from peer.config.loading import earlier_specs, load_spec, override
from peer.config.machine import MachineSettings
from peer.config.model import ModelSpec
from peer.config.options import founded_spec
from peer.config.spec import BYTES, DataSpec, RunSpec, differences, is_commit, resolve, run_id
from peer.config.values import FOLDER
from peer.errors import BadInput, Failure, option
from peer.net.access import check_invitation, given_invitation, stored_invitation
from peer.protocol.invitations import Invitation
from peer.report.metrics import read_metrics
from peer.storage.folder import AccessStore, PeerFolder, default_folder, earlier_folders

if TYPE_CHECKING:
    from peer.data.tokenizer import Tokenizer
    from peer.net.handshake import FoundRun, RunSearch

RUN_APPEARS_SECONDS = 15  # A founder that was started along with us may still be loading.
_SHORTEST_ID = 8
_FILLED_IN = ("config", "folder_digest", "frozen_digest")
_SOURCE_KEYS = {"source", "dataset", "subset", "split", "revision", "branch", "urls"}
_FROM_TOKENIZER = (
    "model.config.vocab_size:",
    *(f"model.config.{t}_token_id:" for t in ("bos", "eos", "pad")),
)


@dataclass
class ResolvedRun:
    """Whoever gets one must release its folder."""

    spec: RunSpec
    folder: PeerFolder  # claimed
    founds: bool = False
    contacts: list[str] = field(default_factory=list)
    tokenizer: bytes | None = None  # a founder's bundle
    origin: str | None = None  # model.pretrained as this command has it, which is never a stranger's word
    invitation: Invitation | None = None
    invites_by_address: bool = False  # It founds a run that is private by default.
    owner: str | None = None  # of a public run that it joins


def _has_had_a_model(folder: PeerFolder) -> bool:
    from peer.storage.checkpoints import CheckpointStore  # Slow to load.

    return CheckpointStore(folder.path).ever_used() or any(
        record.get("event") == "adopt" for record in read_metrics(folder.metrics)
    )


class RunResolver:
    def __init__(
        self,
        config: str | RunSpec | None,
        sets: Sequence[str],
        settings: MachineSettings,
        say: Callable[[str], None],
    ) -> None:
        self._sets, self._settings, self._say = sets, settings, say
        self._own_data, self._invitation = bool(settings.data), given_invitation(settings.invite)
        self._configured = load_spec(config, sets, own_data=self._own_data) if config is not None else None
        self._default = self._configured or load_spec(None, sets)  # Also checks the keys of --set.
        # The command that made a run still means that run, even if its preset has changed since.
        self._meanings = [self._default, *earlier_specs(config, sets)]
        self._wanted = settings.run or (self._configured.name if self._configured else None)
        if self._configured and settings.run and not is_named(settings.run, self._configured.name, None):
            raise BadInput(
                f"--run {settings.run} contradicts --config, whose run is {self._configured.name}. Drop one"
            )

    def resolve_run(self) -> ResolvedRun:
        found = self._resolve_run()
        spec, folder = found.spec, found.folder
        owner = AccessStore(folder.path).admin_log(run_id(spec)).owner
        try:
            check_invitation(self._invitation, spec, owner)
            invitation = self._invitation_for(folder, spec)
            pinned = self._public_owner(found, owner)
        except Failure:
            folder.release()
            raise
        # A folder that knows the owner and never had a model is a restored backup, and must not begin again.
        founds = found.founds and ((owner or pinned) is None or _has_had_a_model(folder))
        return replace(
            found, founds=founds, origin=self._default.model.pretrained, invitation=invitation, owner=pinned
        )

    @property
    def _given_owner(self) -> str | None:
        is_public = self._invitation and self._invitation.permit.public
        return self._invitation.permit.owner if self._invitation and is_public else self._settings.owner

    def _public_owner(self, found: ResolvedRun, stored: str | None) -> str | None:
        """A peer of a public run must know its owner before it believes anybody."""
        name, given = found.spec.name, self._given_owner
        if found.spec.swarm.access != "public":
            return None
        if stored and given not in (None, stored):
            raise BadInput(
                f"{found.folder.path} holds the run {name} of the owner {stored}, and not of {given}. "
                f"Give another {option('--dir')} for the other run"
            )
        if stored or given or found.founds:
            return stored or given
        if found.owner is None:
            raise Failure(
                f"the run {name} is public, and no invited peer has answered to say who owns it. "
                "Give its whole address, which ends in /owner/ID"
            )
        self._say(
            f"note: the address names no owner, so this peer trusts the first that it has seen, "
            f"{found.owner}. To be sure of the run, give its whole address, which ends in /owner/ID."
        )
        return found.owner

    def _invitation_for(self, folder: PeerFolder, spec: RunSpec) -> Invitation | None:
        """Whoever has joined before need not give the invitation again, nor drop one that is now banned."""
        given, identity = self._invitation, self._settings.identity_path or folder.identity
        if given and given.permit.key not in AccessStore(folder.path).admin_log(run_id(spec)).banned:
            return given
        return stored_invitation(spec, folder.path, identity) or given

    def _resolve_run(self) -> ResolvedRun:
        settings = self._settings
        folder = PeerFolder(settings.dir).claim() if settings.dir else None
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

    def _found(self, folder: PeerFolder | None) -> ResolvedRun:
        if self._invitation:
            invite, peers = option("--invite"), option("--initial-peers")
            raise BadInput(f"{invite} is for joining. Give the {peers} of the run that it is for")
        if self._default.data.source == "local" and not (self._own_data or self._settings.no_train):
            raise BadInput("this run trains on your own text and chats. Give them with --data PATH")
        if not self._default.model.parameters:  # A script's processor is its own to set up.
            from peer.model.device import set_up_processor

            set_up_processor(self._settings.threads)  # Founding tries the model out.
        spec, tokenizer = complete(self._default, own_data=self._own_data, text=self._settings)
        folder = folder or default_folder(spec, self._settings)
        if self._settings.client_mode and folder.spec() is None:
            raise BadInput(
                f"a run needs a peer that accepts connections. Found it without {option('--client-mode')}"
            )
        private = is_private_by_default(self._default, own_data=self._own_data)
        return ResolvedRun(spec, folder, founds=True, tokenizer=tokenizer, invites_by_address=private)

    def _resume(self, folder: PeerFolder, stored: RunSpec) -> ResolvedRun:
        holds = f"{folder.path} holds the run {stored.name} ({run_id(stored)[:12]})"
        fix = f"Give another {option('--dir')} for the other run"
        if self._settings.run and not is_named(self._settings.run, stored.name, run_id(stored)):
            raise BadInput(f"{holds}, not {self._settings.run}. {fix}")
        self._require_agreement(
            stored, f"{holds}, whose spec differs", f"{fix}, or drop --config and --set to resume"
        )
        # `founds` matters only to a peer that was stopped before its first checkpoint.
        if not self._settings.initial_peers:
            return ResolvedRun(stored, folder, founds=not folder.memory().initial_peers)
        known = (
            AccessStore(folder.path).admin_log(run_id(stored)).owner
            if stored.swarm.access == "public"
            else None
        )
        owner = self._given_owner or known
        found = search_runs(self._settings.initial_peers, self._invitation_for(folder, stored), owner)
        for run in found.runs:
            if run.id == run_id(stored):
                run.spec()  # Says who must upgrade, if either side must.
                return ResolvedRun(stored, folder, contacts=run.addresses, owner=run.owner)
        if other := next((run for run in found.runs if run.direct), None):
            raise BadInput(f"{holds}, but the initial peers train {other.name} ({other.id[:12]}). {fix}")
        return ResolvedRun(stored, folder, founds=bool(found.answered and self._configured))

    def _join(self, folder: PeerFolder | None) -> ResolvedRun:
        peers, deadline, told = self._settings.initial_peers, None, None
        # Loaded now, so that little time passes between finding no run and founding it.
        if self._configured and not self._configured.model.parameters:
            importlib.import_module("peer.model.build")
        earlier = self._earlier_folder() if folder is None else None
        invitation = self._invitation_for(*earlier) if earlier else self._invitation
        while True:
            found = search_runs(peers, invitation, self._given_owner)
            if run := choose_run(found, self._wanted):
                spec = run.spec()
                if not earlier:  # One that was in the run may still hold a place, and its core peer decides.
                    run.require_room()
                fix = "Drop --config and --set to join it as it is, or give your own run another name"
                self._require_agreement(spec, f"the run {spec.name} has another spec", fix)
                return ResolvedRun(
                    spec,
                    folder or default_folder(spec, self._settings),
                    contacts=run.addresses,
                    owner=run.owner,
                )
            if earlier:
                return ResolvedRun(earlier[1], default_folder(earlier[1], self._settings))
            if found.answered and self._configured and not self._settings.owner:
                return self._found(folder)
            deadline = deadline or time.monotonic() + RUN_APPEARS_SECONDS
            if not self._settings.wait and (not found.answered or time.monotonic() > deadline):
                raise no_run(found, peers, self._wanted, f" With {option('--wait')}, this peer keeps trying.")
            doing = (
                "waiting for a run to appear" if found.answered else "waiting for an initial peer to answer"
            )
            if doing != told:
                self._say(told := doing)
            time.sleep(0.5)

    def _disagreement(self, theirs: RunSpec) -> list[str]:
        if self._configured is None and not self._sets:
            return []
        if self._configured is None:
            return disagreement(override(theirs, self._sets), theirs, own_data=self._own_data)
        return self._disagreement_as_founder(theirs)

    def _disagreement_as_founder(self, theirs: RunSpec) -> list[str]:
        return min((disagreement(each, theirs, own_data=self._own_data) for each in self._meanings), key=len)

    def _require_agreement(self, theirs: RunSpec, problem: str, fix: str) -> None:
        if self._default.model.parameters:  # A script has no --config to drop.
            fix = "Match the run, or give another name and dir for a run of your own"
        if keys := self._disagreement(theirs):
            raise BadInput(f"{problem}:\n  " + "\n  ".join(keys) + f"\n{fix}")

    def _founded_before(self) -> ResolvedRun | None:
        """Found by what was asked, since a Hub branch may by now give another run id."""
        for _, spec in earlier_folders(self._settings):
            if spec.name == self._default.name and not self._disagreement_as_founder(spec):
                return ResolvedRun(spec, default_folder(spec, self._settings), founds=True)
        return None

    def _earlier_folder(self) -> tuple[PeerFolder, RunSpec] | None:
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


# Finding a run at some addresses


def is_named(wanted: str, name: str, id: str | None) -> bool:
    return wanted == name or (id is not None and len(wanted) >= _SHORTEST_ID and id.startswith(wanted))


def search_runs(
    initial_peers: Sequence[str], invitation: Invitation | None = None, owner: str | None = None
) -> "RunSearch":
    from peer.net.handshake import survey

    with NetworkThread() as network:
        return network.run(survey(initial_peers, invitation, owner))


def choose_run(found: "RunSearch", wanted: str | None) -> "FoundRun | None":
    runs = [run for run in found.runs if not wanted or is_named(wanted, run.name, run.id)]
    # The address of a peer that trains says which run is meant.
    runs = [run for run in runs if run.direct] or runs
    if len(runs) > 1:
        raise BadInput(
            f"there are several runs at these addresses:{_listed(runs)}\nPick one with --run NAME_OR_ID"
        )
    return runs[0] if runs else None


def no_run(found: "RunSearch", peers: Sequence[str], wanted: str | None, hint: str = "") -> Failure:
    if not found.answered:
        return Failure(none_answered(peers) + hint)
    if found.runs:
        return BadInput(f"no run here is called {wanted}. Pick one of these with --run:{_listed(found.runs)}")
    return Failure(f"no run is online at {', '.join(peers)}. Ask its owner to start it, or found one.{hint}")


def _listed(runs: Sequence["FoundRun"]) -> str:
    return "".join(f"\n  {run.name} ({run.id[:12]})" for run in sorted(runs, key=lambda run: run.name))


# Pinning a founder's spec, and comparing specs


def is_users_own(spec: RunSpec, *, own_data: bool) -> bool:
    """Whether the run trains on text, or from a model, that only its founder may have."""
    model = spec.model
    own_model = model.parameters or (
        model.pretrained and (model.folder_digest or _is_folder(model.pretrained))
    )
    return bool(own_data or spec.data.source == "local" or own_model)


def is_private_by_default(asked: RunSpec, *, own_data: bool) -> bool:
    return "access" not in asked.swarm.model_fields_set and is_users_own(asked, own_data=own_data)


def complete(
    spec: RunSpec, *, own_data: bool, text: MachineSettings | None = None
) -> tuple[RunSpec, bytes | None]:
    """The spec with all that could change pinned, and its tokenizer's bundle. `text` names the founder's."""
    if is_private_by_default(spec, own_data=own_data):
        spec = _with(spec, "swarm", access="invite")
    if spec.swarm.access == "public" and (spec.data.max_epochs or "data.max_epochs" in spec.to_fit):
        raise BadInput(
            "data.max_epochs would let strangers end a public run, by what they claim to have read. "
            "Set it to null and give rounds, or choose another swarm.access"
        )
    if spec.model.parameters:
        return founded_spec(spec), None
    import peer.model  # noqa: F401  It must load before transformers does.
    from peer.data.bundle import bundle_of
    from peer.data.tokenizer import Tokenizer
    from peer.data.web import pin_revision
    from peer.model.build import context_of, skeleton
    from peer.model.forward import choose_packing
    from peer.runtime.sizing import fitted_values

    if own_data:
        spec = _with_source(spec, DataSpec(source="local"))
    if spec.data.dataset:
        asked = spec.data.revision or "main"
        branch = spec.data.branch if is_commit(asked) else asked
        spec = _with(spec, "data", revision=pin_revision(spec.data.dataset, asked), branch=branch)
    name, model, to_fit = _tokenizer_of(spec), spec.model, spec.to_fit
    if "data.seq_len" in to_fit:  # Any model has room for this much.
        spec = _with(spec, "data", seq_len=2)
    if model.pretrained:
        from peer.model.pretrained import pin_pretrained

        model, bundle = pin_pretrained(spec)
    else:
        bundle = None if name == BYTES else bundle_of(name)
    tokenizer = Tokenizer(bundle)
    digest = tokenizer.digest if bundle else None
    if spec.tokenizer_digest not in (None, digest):
        raise BadInput(f"tokenizer_digest is not that of {name}. Remove it, and founding fills it in")
    label = FOLDER if bundle and _is_folder(name) else name
    spec = spec.model_copy(update={"model": model, "tokenizer": label, "tokenizer_digest": digest})
    spec = _with(spec, "data", fit_to_text=tuple(to_fit) or False)
    if to_fit:
        drafted = _resolved(spec, tokenizer)
        context = context_of(skeleton(drafted.model.config, pretrained=bool(model.pretrained)).config)
        spec = _with_values(spec, fitted_values(drafted, to_fit, tokenizer, text, context and context[1]))
    spec = _resolved(spec, tokenizer)
    return _with(spec, "data", packing=choose_packing(spec)), bundle


def disagreement(asked: RunSpec, theirs: RunSpec, *, own_data: bool) -> list[str]:
    """The keys in which a run is not what was asked for. It needs no Hub: what the run has pinned stands."""
    if "access" not in asked.swarm.model_fields_set:
        asked = _with(asked, "swarm", access=theirs.swarm.access)
    if asked.model.parameters or theirs.model.parameters:
        return _script_disagreement(asked, theirs)
    import peer.model  # noqa: F401
    from peer.data.bundle import bundle_of
    from peer.data.tokenizer import Tokenizer
    from peer.runtime.sizing import USUAL

    # What was sized to the founder's text stands. A value that the founder gave must be given again.
    fitted = theirs.data.fit_to_text if isinstance(theirs.data.fit_to_text, tuple) else ()
    values = {key: attrgetter(key)(theirs) if key in fitted else USUAL[key] for key in asked.to_fit}
    asked = _with_values(asked, values | {"data.fit_to_text": theirs.data.fit_to_text})
    if own_data:  # A peer with --data reads that, whatever the run's source.
        asked = _with_source(asked, theirs.data)
    else:
        asked = _with(asked, "data", **_as_pinned(asked.data, theirs.data))
    label, digest = _tokenizer_of(asked), asked.tokenizer_digest or theirs.tokenizer_digest
    # The run's own word for its tokenizer came from the network, so it is never looked up on disk.
    if label not in (BYTES, theirs.tokenizer, theirs.model.pretrained) and _is_folder(label):
        size = theirs.model.config.get("vocab_size")
        rows = size if asked.model.pretrained and isinstance(size, int) else None
        bundle = bundle_of(label, pretrained=bool(asked.model.pretrained), rows=rows)
        label, digest = theirs.tokenizer or BYTES, Tokenizer(bundle).digest
    model = _model_as_pinned(asked.model, theirs.model) if asked.model.pretrained else asked.model
    asked = asked.model_copy(update={"model": model, "tokenizer": label, "tokenizer_digest": digest})
    lines = differences(_resolved(asked, Tokenizer(None)), theirs)
    # A run that was founded without these keys does not do what they ask for.
    if asked.data.packing in ("masked", "padded") and not theirs.data.packing:
        lines.append(f'data.packing: "{asked.data.packing}" here, and none in the run')
    if theirs.eval.tokens is None and asked.eval.tokens not in (None, theirs.validation_tokens):
        lines.append(f"eval.tokens: {asked.eval.tokens} here, {theirs.validation_tokens} in the run")
    if (
        model.lora
        and model.lora.trainable_tokens
        and (lora := theirs.model.lora)
        and lora.trainable_tokens is None
    ):
        lines.append("model.lora.trainable_tokens: some here, and none in the run")
    return [line for line in lines if not line.startswith(_FROM_TOKENIZER)]


def _script_disagreement(asked: RunSpec, theirs: RunSpec) -> list[str]:
    from peer.storage.checkpoints import first_difference

    if not (asked.model.parameters and theirs.model.parameters):
        kind = "a script's own, through the library" if theirs.model.parameters else "that of peer.run"
        return [f"model: the run trains {kind}"]
    # Buffers that the run does not share are each peer's own business.
    own = asked.model.buffers.keys() - theirs.model.buffers.keys()
    layout = tuple(each for each in asked.model.layout if each[0] not in own)
    if difference := first_difference(layout, theirs.model.layout):
        return [f"model: {difference}"]
    if asked.model.frozen_digest != theirs.model.frozen_digest:
        return ["model: its frozen parameters have other values. They do not travel, so load the same ones"]
    return differences(asked, theirs)


def _as_pinned(asked: DataSpec | ModelSpec, theirs: DataSpec | ModelSpec) -> dict[str, str | None]:
    """A branch that has moved since the founding is still the same branch."""
    if is_commit(asked.revision):
        return {"branch": theirs.branch}
    return {"revision": theirs.revision, "branch": asked.revision or theirs.branch}


def _model_as_pinned(asked: ModelSpec, theirs: ModelSpec) -> ModelSpec:
    from peer.model.files import in_folder

    keys: dict[str, Any] = dict(_as_pinned(asked, theirs))
    keys |= {key: getattr(asked, key) or getattr(theirs, key) for key in _FILLED_IN}
    if asked.pretrained and asked.pretrained != theirs.pretrained and _is_folder(asked.pretrained):
        keys |= {"pretrained": FOLDER, "folder_digest": in_folder(asked.pretrained).digest()}
    return asked.model_copy(update=keys)


def _tokenizer_of(spec: RunSpec) -> str:
    return spec.tokenizer or spec.model.pretrained or BYTES


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def _with(spec: RunSpec, section: str, **keys: Any) -> RunSpec:
    return spec.model_copy(update={section: getattr(spec, section).model_copy(update=keys)})


def _with_values(spec: RunSpec, values: Mapping[str, Any]) -> RunSpec:
    """By dotted key."""
    for key, value in values.items():
        section, _, last = key.partition(".")
        spec = _with(spec, section, **{last: value})
    return spec


def _with_source(spec: RunSpec, source: DataSpec) -> RunSpec:
    return _with(spec, "data", **{key: getattr(source, key) for key in _SOURCE_KEYS})


def _resolved(spec: RunSpec, tokenizer: "Tokenizer") -> RunSpec:
    from peer.model.build import resolve_model_config

    if spec.model.pretrained:
        return resolve(spec, spec.model.config)
    return resolve(spec, resolve_model_config(spec.model.config, tokenizer.pretrained(), spec.data.seq_len))
