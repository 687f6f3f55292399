"""Turns the spec that a user wrote into the one that travels, and compares the two forms.

transformers takes seconds to load, so it is imported only when a function here is called.
"""

import os
from typing import TYPE_CHECKING, Any

from peer.config.model import ModelSpec
from peer.config.names import FOLDER
from peer.config.options import founded_spec
from peer.config.resolved import differences, is_commit, resolve
from peer.config.spec import BYTES, DataSpec, RunSpec
from peer.errors import BadInput

if TYPE_CHECKING:
    from peer.data.tokenizer import Tokenizer

_FILLED_IN = ("config", "folder_digest", "frozen_digest")
_SOURCE_KEYS = {"source", "dataset", "subset", "split", "revision", "branch", "urls"}
_FROM_TOKENIZER = (
    "model.config.vocab_size:",
    *(f"model.config.{t}_token_id:" for t in ("bos", "eos", "pad")),
)


def is_users_own(spec: RunSpec, *, own_data: bool) -> bool:
    """Whether the run trains on text, or from a model, that only its founder may have."""
    model = spec.model
    own_model = model.parameters or (
        model.pretrained and (model.folder_digest or _is_folder(model.pretrained))
    )
    return bool(own_data or spec.data.source == "local" or own_model)


def is_private_by_default(asked: RunSpec, *, own_data: bool) -> bool:
    return "access" not in asked.swarm.model_fields_set and is_users_own(asked, own_data=own_data)


def complete(spec: RunSpec, *, own_data: bool) -> tuple[RunSpec, bytes | None]:
    """The spec with all that could change pinned, and its tokenizer's bundle."""
    if is_private_by_default(spec, own_data=own_data):
        spec = _with_access(spec, "invite")
    if spec.model.parameters:
        return founded_spec(spec), None
    import peer.training  # noqa: F401  It must load before transformers does.
    from peer.data.remote.hub import pin_revision
    from peer.data.tokenizer import Tokenizer, bundle_of
    from peer.training.packing import choose_packing

    if own_data:
        spec = _with_source(spec, DataSpec(source="local"))
    if spec.data.dataset:
        asked = spec.data.revision or "main"
        branch = spec.data.branch if is_commit(asked) else asked
        spec = _with_data(spec, revision=pin_revision(spec.data.dataset, asked), branch=branch)
    name, model = _tokenizer_of(spec), spec.model
    if model.pretrained:
        from peer.trainer.origin import pin_pretrained

        model, bundle = pin_pretrained(spec)
    else:
        bundle = None if name == BYTES else bundle_of(name)
    tokenizer = Tokenizer(bundle)
    digest = tokenizer.digest if bundle else None
    if spec.tokenizer_digest not in (None, digest):
        raise BadInput(f"tokenizer_digest is not that of {name}. Remove it, and founding fills it in")
    label = FOLDER if bundle and _is_folder(name) else name
    spec = spec.model_copy(update={"model": model, "tokenizer": label, "tokenizer_digest": digest})
    spec = _resolved(spec, tokenizer)
    return _with_data(spec, packing=choose_packing(spec)), bundle


def disagreement(asked: RunSpec, theirs: RunSpec, *, own_data: bool) -> list[str]:
    """The keys in which a run is not what was asked for. It needs no Hub: what the run has pinned stands."""
    if "access" not in asked.swarm.model_fields_set:
        asked = _with_access(asked, theirs.swarm.access)
    if asked.model.parameters or theirs.model.parameters:
        return _script_disagreement(asked, theirs)
    import peer.training  # noqa: F401
    from peer.data.tokenizer import Tokenizer, bundle_of

    if own_data:  # A peer with --data reads that, whatever the run's source.
        asked = _with_source(asked, theirs.data)
    else:
        asked = _with_data(asked, **_as_pinned(asked.data, theirs.data))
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
    if (
        (ours := model.lora)
        and ours.trainable_tokens
        and theirs.model.lora
        and theirs.model.lora.trainable_tokens is None
    ):
        lines.append("model.lora.trainable_tokens: some here, and none in the run")
    return [line for line in lines if not line.startswith(_FROM_TOKENIZER)]


def _script_disagreement(asked: RunSpec, theirs: RunSpec) -> list[str]:
    from peer.storage.snapshot import first_difference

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
    from peer.training.model_files import in_folder

    keys: dict[str, Any] = dict(_as_pinned(asked, theirs))
    keys |= {key: getattr(asked, key) or getattr(theirs, key) for key in _FILLED_IN}
    if asked.pretrained and asked.pretrained != theirs.pretrained and _is_folder(asked.pretrained):
        keys |= {"pretrained": FOLDER, "folder_digest": in_folder(asked.pretrained).digest()}
    return asked.model_copy(update=keys)


def _tokenizer_of(spec: RunSpec) -> str:
    return spec.tokenizer or spec.model.pretrained or BYTES


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def _with_data(spec: RunSpec, **keys: Any) -> RunSpec:
    return spec.model_copy(update={"data": spec.data.model_copy(update=keys)})


def _with_access(spec: RunSpec, access: str) -> RunSpec:
    return spec.model_copy(update={"swarm": spec.swarm.model_copy(update={"access": access})})


def _with_source(spec: RunSpec, source: DataSpec) -> RunSpec:
    return _with_data(spec, **{key: getattr(source, key) for key in _SOURCE_KEYS})


def _resolved(spec: RunSpec, tokenizer: "Tokenizer") -> RunSpec:
    from peer.training.model import resolve_model_config

    if spec.model.pretrained:
        return resolve(spec, spec.model.config)
    return resolve(spec, resolve_model_config(spec.model.config, tokenizer.pretrained(), spec.data.seq_len))
