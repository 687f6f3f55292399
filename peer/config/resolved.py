"""The form of a run spec that travels between peers, and the run id that is its hash."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from peer.config.architecture import without_local_defaults
from peer.config.model import ModelSpec
from peer.config.names import FOLDER, is_hub_id
from peer.config.problems import problems
from peer.config.spec import BYTES, SPEC_VERSION, RunSpec
from peer.errors import BadInput, Failure

_UPGRADE = "Upgrade diloco-peer on this machine to take part"


def resolve(spec: RunSpec, model_config: dict[str, Any]) -> RunSpec:
    """Sets every key, so that the run does not depend on the defaults of any release."""
    keys = spec.model_dump(mode="json")
    keys["model"]["config"] = without_local_defaults(model_config)
    keys["tokenizer"] = spec.tokenizer or BYTES
    if "lr" not in spec.inner.model_fields_set:
        keys["inner"]["lr"] = spec.model.safe_lr or spec.inner.lr
    keys["inner"]["decay_rounds"] = spec.inner.decay_rounds or spec.rounds
    try:
        return RunSpec.model_validate(keys)
    except ValidationError as error:
        raise BadInput(problems(error, RunSpec)[0][1]) from None


def to_wire(spec: RunSpec) -> dict[str, Any]:
    """Only the keys that are set, so that a later release's new keys leave old run ids alone."""
    return spec.model_dump(mode="json", exclude_unset=True)


def from_wire(data: object) -> RunSpec:
    if not isinstance(data, dict):
        raise Failure("the run's spec is damaged: it holds no keys. Ask the run's owner for another address")
    version = data.get("spec_version")
    if isinstance(version, int) and version > SPEC_VERSION:
        raise Failure(f"the run's spec is newer than version {SPEC_VERSION}, which is ours. {_UPGRADE}")
    try:
        spec = RunSpec.model_validate(data)
    except ValidationError as error:
        if unknown := next((each for each in error.errors() if each["type"] == "extra_forbidden"), None):
            key = ".".join(map(str, unknown["loc"]))
            raise Failure(f"the run's spec has the unknown key {key[:80]!r}. {_UPGRADE}") from None
        message = problems(error, RunSpec)[0][1]
        raise Failure(
            f"the run's spec is refused ({message}). "
            "Upgrade diloco-peer if the run uses a later release, or else tell the run's owner"
        ) from None
    if (spec.tokenizer in (None, BYTES)) != (spec.tokenizer_digest is None):
        raise Failure("the run's spec does not pin its tokenizer. Tell the run's owner")
    if spec.data.source == "hub" and not is_commit(spec.data.revision):
        raise Failure("the run's spec does not pin its data set to a commit. Tell the run's owner")
    if spec.model.pretrained and not _is_pinned(spec.model):
        raise Failure("the run's spec does not pin its pretrained model. Tell the run's owner")
    return spec


def _is_pinned(model: ModelSpec) -> bool:
    if model.revision is None:
        origin = model.pretrained == FOLDER and model.folder_digest is not None
    else:
        origin = is_hub_id(model.pretrained or "") and is_commit(model.revision)
    return origin and bool(model.config) and (model.lora is None or model.frozen_digest is not None)


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def run_id(spec: RunSpec) -> str:
    return wire_id(to_wire(spec))


def wire_id(data: object) -> str:
    canonical = json.dumps(data, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def differences(ours: RunSpec, theirs: RunSpec) -> list[str]:
    """Keys on one side only are ignored, because transformers releases differ in their config keys."""
    return list(_differences(to_wire(ours), to_wire(theirs), ""))


def _differences(ours: dict[str, Any], theirs: dict[str, Any], prefix: str) -> Iterator[str]:
    for key in sorted(ours.keys() & theirs.keys()):
        here, there = ours[key], theirs[key]
        if isinstance(here, dict) and isinstance(there, dict):
            yield from _differences(here, there, f"{prefix}{key}.")
        elif here != there:
            yield f"{prefix}{key}: {json.dumps(here):.200} here, {json.dumps(there):.200} in the run"
