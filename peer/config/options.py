"""The library's keyword arguments, and how they become a run spec and machine settings.

`DiLoCo` and `DiLoCoCallback` take one flat set of options. Some are keys of the run spec under other names,
and the rest are the flags of `peer.run`. `LIBRARY_SPELLING` leads back, so that messages use the script's own
words.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat, TypedDict

from pydantic import ValidationError

from peer.config.machine import MachineSettings, flag_of, load_machine
from peer.config.spec import ENDLESS, RunSpec
from peer.config.values import problems, unknown_key
from peer.errors import ANSWER_SOONER, BadInput


class Options(TypedDict, total=False):
    """docs/library.md describes them. None means the same as leaving one out."""

    inner_steps: int | None
    round_seconds: float | None
    rounds: int | None
    outer_lr: float | Literal["auto"] | None
    outer_momentum: float | Literal["auto"] | None
    outer_optimizer: str | None
    codec: str | None
    density: float | None
    overlap: bool | Literal["auto"] | None
    min_peers: int | None
    core_peers: int | None
    grace_seconds: float | None
    timeout_seconds: float | None
    max_sync_seconds: float | None
    access: Literal["open", "invite"] | None

    initial_peers: str | Sequence[str] | None
    invite: str | None
    dir: str | os.PathLike[str] | None
    host_maddrs: str | Sequence[str] | None
    announce_maddrs: str | Sequence[str] | None
    identity_path: str | os.PathLike[str] | None
    client_mode: bool
    nat_port_map: bool
    bandwidth_mbps: float | None
    wait: bool
    start_peers: int | None
    keep_checkpoints: int | None
    peer_name: str | None
    tensorboard: bool
    wandb: str | None

    quiet: bool
    on_round: Callable[[Any], object] | None  # takes a `peer.RoundResult`
    val_loss: Callable[[], SupportsFloat] | None


# Any other option is the machine setting of the same name.
_SPEC_KEYS = {
    "inner_steps": "inner.steps",
    "round_seconds": "inner.round_seconds",
    "rounds": "rounds",
    "outer_lr": "outer.lr",
    "outer_momentum": "outer.momentum",
    "outer_optimizer": "outer.optimizer",
    "codec": "outer.codec",
    "density": "outer.density",
    "overlap": "outer.overlap",
    "min_peers": "swarm.min_peers",
    "core_peers": "swarm.core_peers",
    "grace_seconds": "swarm.grace_seconds",
    "timeout_seconds": "swarm.timeout_seconds",
    "max_sync_seconds": "swarm.max_sync_seconds",
    "access": "swarm.access",
}
LIBRARY_SPELLING = {_SPEC_KEYS.get(name, flag_of(name)): name for name in Options.__annotations__} | {
    "--name": "peer_name",
    ANSWER_SOONER: "call step() at least every timeout_seconds, and evaluate just after diloco.round changes",
}


def settings_of(options: Mapping[str, Any]) -> MachineSettings:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise BadInput(unknown_key(min(unknown), Options.__annotations__))
    keys = {key: value for key, value in options.items() if value is not None and key not in _SPEC_KEYS}
    keys.pop("quiet", None)
    if not callable(keys.pop("on_round", print)):
        raise BadInput("on_round is not callable. Give a function that takes one RoundResult")
    if not callable(keys.pop("val_loss", print)):
        raise BadInput("val_loss is not callable. Give a function that returns the model's validation loss")
    keys["name"] = keys.pop("peer_name", None)
    return load_machine(None, keys)


def asked_spec(name: str, model: Mapping[str, object], options: Mapping[str, Any]) -> RunSpec:
    """Only what was given is set, so a joiner takes the rest from the run."""
    keys: dict[str, Any] = {"name": name, "model": model}
    for option, key in _SPEC_KEYS.items():
        if options.get(option) is not None:
            section, _, last = key.rpartition(".")
            (keys.setdefault(section, {}) if section else keys)[last] = options[option]
    try:
        return RunSpec.model_validate(keys)
    except ValidationError as error:
        raise BadInput("\n".join(message for _, message in problems(error, RunSpec))) from None


def founded_spec(asked: RunSpec) -> RunSpec:
    """Sets every key that bears on a script's run, and none that describes the command's own loop."""
    whole = dict.fromkeys(("spec_version", "name", "swarm"), True)
    outer = {"lr", "momentum", "codec", *asked.outer.model_fields_set}
    if asked.outer.is_sparse:
        outer.add("density")
    parts = {"model": {"parameters", "buffers", "frozen_digest"}, "inner": {"steps", "round_seconds"}}
    wanted: dict[str, Any] = whole | parts | {"outer": outer}
    rounds = asked.rounds if "rounds" in asked.model_fields_set else ENDLESS
    return RunSpec.model_validate(asked.model_dump(mode="json", include=wanted) | {"rounds": rounds})
