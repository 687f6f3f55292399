"""Turns the spec that a user wrote into the one that travels, and compares the two forms.

transformers takes seconds to load, so it is imported only when a function here is called.
"""

import os
from typing import TYPE_CHECKING, Any

from peer.config.resolved import differences, is_commit, resolve
from peer.config.spec import BYTES, DataSpec, RunSpec
from peer.errors import BadInput

if TYPE_CHECKING:
    from peer.data.tokenizer import Tokenizer

# A founder's paths stay on the founder's machine.
_FOLDER = "folder"
_SOURCE_KEYS = {"source", "dataset", "subset", "split", "revision", "branch", "urls"}
_FROM_TOKENIZER = (
    "model.config.vocab_size:",
    *(f"model.config.{t}_token_id:" for t in ("bos", "eos", "pad")),
)


def complete(spec: RunSpec, *, own_data: bool) -> tuple[RunSpec, bytes | None]:
    """The spec with all that could change pinned, and its tokenizer's bundle."""
    import peer.training  # noqa: F401  It must load before transformers does.
    from peer.data.remote.hub import pin_revision
    from peer.data.tokenizer import Tokenizer, bundle_of

    if own_data:
        spec = _with_source(spec, DataSpec(source="local"))
    if spec.data.dataset:
        asked = spec.data.revision or "main"
        branch = spec.data.branch if is_commit(asked) else asked
        spec = _with_data(spec, revision=pin_revision(spec.data.dataset, asked), branch=branch)
    bundle = None if spec.tokenizer == BYTES else bundle_of(spec.tokenizer)
    tokenizer = Tokenizer(bundle)
    digest = tokenizer.digest if bundle else None
    if spec.tokenizer_digest not in (None, digest):
        raise BadInput(
            f"tokenizer_digest is not that of {spec.tokenizer}. Remove it, and founding fills it in"
        )
    label = _FOLDER if bundle and _is_folder(spec.tokenizer) else spec.tokenizer
    return _resolved(
        spec.model_copy(update={"tokenizer": label, "tokenizer_digest": digest}), tokenizer
    ), bundle


def disagreement(asked: RunSpec, theirs: RunSpec, *, own_data: bool) -> list[str]:
    """The keys in which a run is not what was asked for. It needs no Hub: what the run has pinned stands."""
    import peer.training  # noqa: F401
    from peer.data.tokenizer import Tokenizer, bundle_of

    if own_data:  # A peer with --data reads that, whatever the run's source.
        asked = _with_source(asked, theirs.data)
    elif is_commit(asked.data.revision):
        asked = _with_data(asked, branch=theirs.data.branch)
    else:
        asked = _with_data(
            asked, revision=theirs.data.revision, branch=asked.data.revision or theirs.data.branch
        )
    label, digest = asked.tokenizer, asked.tokenizer_digest or theirs.tokenizer_digest
    # The run's own word for its tokenizer came from the network, so it is never looked up on disk.
    if label not in (BYTES, theirs.tokenizer) and _is_folder(label):
        label, digest = theirs.tokenizer, Tokenizer(bundle_of(label)).digest
    asked = _resolved(
        asked.model_copy(update={"tokenizer": label, "tokenizer_digest": digest}), Tokenizer(None)
    )
    return [line for line in differences(asked, theirs) if not line.startswith(_FROM_TOKENIZER)]


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def _with_data(spec: RunSpec, **keys: Any) -> RunSpec:
    return spec.model_copy(update={"data": spec.data.model_copy(update=keys)})


def _with_source(spec: RunSpec, source: DataSpec) -> RunSpec:
    return _with_data(spec, **{key: getattr(source, key) for key in _SOURCE_KEYS})


def _resolved(spec: RunSpec, tokenizer: "Tokenizer") -> RunSpec:
    from peer.training.model import resolve_model_config

    return resolve(spec, resolve_model_config(spec.model.config, tokenizer.pretrained(), spec.data.seq_len))
