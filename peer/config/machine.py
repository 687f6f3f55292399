"""Machine settings: what a volunteer chooses for their own peer, and the run need not agree on.

Each field of `MachineSettings` is also a flag (cli/flags.py) and a key of the `--machine` YAML file, and its
description is that flag's help. `load_machine` merges the two sources. `torchrun_launch` finds out whether
torchrun started this process as one rank of an island, which is several GPUs that act as one peer.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import webencodings
from pydantic import BeforeValidator, Field, StrictBool, StrictStr, ValidationError, model_validator

from dht.addresses import AnnounceAddress, HostAddress, PeerAddress, PeerId, owner_in, split_invitation
from peer.config.loading import read_document
from peer.config.values import Number, Section, Whole, problems, text_check
from peer.errors import BadInput, option
from peer.types import MAX_MEMBERS, is_name

# Settings that mean nothing to a peer that takes no steps.
_FOR_TRAINING = (
    "when_idle",
    "start_peers",
    "eval_data",
    "device",
    "precision",
    "frozen_dtype",
    "micro_batch_size",
    "compile",
    "gradient_checkpointing",
    "shard",
)
# In a file, these stay as they are written, even if they look like numbers or dates.
_TEXT_KEYS = (
    "dir",
    "run",
    "owner",
    "identity_path",
    "data",
    "eval_data",
    "encoding",
    "name",
    "invite",
    "hours",
)
_DEVICE = re.compile(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?")


def _expand(path: object) -> object:
    if not isinstance(path, str | Path):
        return path
    # An unset shell variable would otherwise mean the current folder.
    if path == "" or "\0" in str(path):
        raise ValueError(f"{path!r} is not a path. Name a file or folder")
    return os.path.expanduser(path)


def minutes_of(hours: str) -> tuple[int, int] | None:
    """Where a span such as 22:00-07:00 begins and ends, in minutes after midnight."""
    time = r"\s*([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])\s*"
    if not (found := re.fullmatch(time + "[-\N{EN DASH}]" + time, hours)):
        return None
    start, stop = (int(found[at]) % 24 * 60 + int(found[at + 1]) for at in (1, 3))
    return (start, stop) if start != stop else None


def _listed(value: object) -> object:
    return () if value is None else (value,) if isinstance(value, str) else value


_LocalPath = Annotated[Path, BeforeValidator(_expand)]
_Pattern = Annotated[str, BeforeValidator(_expand)]
_Label = Annotated[str, text_check(is_name, "is not allowed. Give 1 to 64 printable characters")]
_Device = Annotated[str, text_check(_DEVICE.fullmatch, "is not a device. Give cpu, cuda, cuda:N or mps")]
_known_encoding = text_check(
    lambda label: label.isascii() and webencodings.lookup(label),
    "is not a known encoding. Give its name on the web, such as utf-8, utf-16, latin1, windows-1252 or "
    "shift_jis",
)
_one_or_many = BeforeValidator(_listed)


class MachineSettings(Section):
    """Immutable, and free of contradictions. No address in `initial_peers` still holds an invitation."""

    dir: _LocalPath | None = Field(
        default=None,
        description="Folder for the identity, checkpoints and metrics. Default: in your data directory.",
    )
    initial_peers: Annotated[tuple[PeerAddress, ...], _one_or_many] = Field(
        default=(),
        description="Peers to reach the run through, each as /ip4/HOST/tcp/PORT/p2p/ID. "
        "An address that ends in /invite/TOKEN also gives --invite TOKEN, and one that ends in /owner/ID "
        "gives --owner ID.",
    )
    run: _Label | None = Field(
        default=None, description="The name or id of the run, if the initial peers know several."
    )
    invite: Annotated[StrictStr, Field(min_length=1, max_length=8192)] | None = Field(
        default=None,
        description="An invitation to the run, or a file that holds one.",
    )
    owner: PeerId | None = Field(
        default=None,
        description="The id of a public run's owner, which every head is checked against. "
        "Default: the first that this peer sees.",
    )
    host_maddrs: Annotated[tuple[HostAddress, ...], _one_or_many] = Field(
        default=(),
        description="Where to listen, each as /ip4/HOST/tcp/PORT. "
        "Default: all interfaces, or loopback if all initial peers are on loopback.",
    )
    announce_maddrs: Annotated[tuple[AnnounceAddress, ...], _one_or_many] = Field(
        default=(), description="Public addresses to tell others. Default: those listened on."
    )
    identity_path: _LocalPath | None = Field(
        default=None, description="The file with this peer's libp2p key. Default: the one in --dir."
    )
    client_mode: StrictBool = Field(default=False, description="Only dial out, and accept no connections.")
    nat_port_map: StrictBool = Field(default=False, description="Ask the router to forward a port.")
    bandwidth_mbps: Number | None = Field(
        default=None,
        ge=0.01,
        le=10**6,
        description="This link's slower direction in Mbit/s. It sizes our shard. Default: like the others.",
    )
    max_mbps: Number | None = Field(
        default=None,
        ge=0.1,
        le=10**6,
        description="The most Mbit/s that this peer sends, and that it receives.",
    )
    max_gb_per_month: Number | None = Field(
        default=None,
        gt=0,
        le=10**9,
        description="The most that it sends and receives in all in a calendar month. It then pauses.",
    )
    hours: (
        Annotated[StrictStr, text_check(minutes_of, "is not a span of hours. Write it like 22:00-07:00")]
        | None
    ) = Field(
        default=None, description="Take part only then, in local time, such as 22:00-07:00. Default: always."
    )
    wait: StrictBool = Field(default=False, description="Keep trying while no initial peer answers.")
    no_train: StrictBool = Field(
        default=False, description="Hold the model, average for others and serve newcomers, without training."
    )
    when_idle: StrictBool = Field(
        default=False, description="Train only while no other program needs the processor or the GPU."
    )
    start_peers: Whole = Field(
        default=1,
        ge=1,
        le=MAX_MEMBERS,
        description="Take no step, and leave no finished run, until this many peers are connected, this one "
        "included. Default: 1.",
    )
    data: Annotated[tuple[_Pattern, ...], _one_or_many] = Field(
        default=(), description="This peer's own text: files, folders or globs. Default: the run's data."
    )
    eval_data: Annotated[tuple[_Pattern, ...], _one_or_many] = Field(
        default=(),
        description="This peer's validation text: files, folders or globs. All of --data is then trained on. "
        "Default: a sample of the data, which is trained on too unless the data is large.",
    )
    encoding: Annotated[str, _known_encoding] = Field(
        default="utf-8",
        description="Of the --data and --eval-data files that have no byte-order mark. Default: utf-8.",
    )
    share_data: StrictBool = Field(
        default=False, description="Send this peer's text to whoever may join the run and asks for it."
    )
    allow_private_urls: StrictBool = Field(
        default=False, description="Let the run's data.urls be plain HTTP, or lead into your own network."
    )
    keep_checkpoints: Whole | None = Field(
        default=None,
        ge=1,
        le=10**6,
        description="How many to keep besides the best round's. Every round since the oldest can be "
        "exported. Default: 3.",
    )
    older_checkpoints_gb: Number | None = Field(
        default=None,
        ge=0,
        le=10**6,
        description="Disk space for checkpoints from before those, which are kept at widening intervals "
        "for a rollback. Default: 10 for the run's owner, and else 0.",
    )
    device: _Device | None = Field(
        default=None, description="Where to train: cpu, cuda, cuda:N or mps. Default: the best there is."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        default="auto",
        description="Of the inner steps: fp32, bf16, fp16 or auto. Default: auto, which is bf16 on a GPU "
        "that has it, fp16 on an older one, and else fp32.",
    )
    frozen_dtype: Literal["auto", "fp32", "bf16", "nf4"] = Field(
        default="auto",
        description="How to hold the frozen weights of a run with model.lora: fp32, bf16, nf4 (4 bits) or "
        "auto. Default: auto, the best that fits.",
    )
    threads: Whole | None = Field(
        default=None, ge=1, le=4096, description="CPU threads to train with. Default: all cores."
    )
    micro_batch_size: Whole | None = Field(
        default=None,
        ge=1,
        le=2**20,
        description="The most sequences in one pass. It shrinks if memory runs out. Default: what fits.",
    )
    compile: StrictBool | None = Field(
        default=None,
        description="Train with torch.compile: a slow first step, then faster ones. Default: in a long run "
        "without adapters, on a GPU that has bf16.",
    )
    gradient_checkpointing: StrictBool = Field(
        default=False,
        description="Compute activations twice instead of keeping them: slower, in less memory. "
        "Default: only if they do not fit.",
    )
    shard: StrictBool = Field(
        default=False, description="Under torchrun: divide the model among the ranks, with FSDP2 and not DDP."
    )
    name: _Label | None = Field(
        default=None, description="What others see this peer called. Default: the end of its peer id."
    )
    tensorboard: StrictBool = Field(
        default=False, description="Also write the metrics for TensorBoard, into --dir. Needs that extra."
    )
    wandb: _Label | None = Field(
        default=None, description="Also send the metrics to this Weights & Biases project. Needs that extra."
    )

    @model_validator(mode="before")
    @classmethod
    def _split_addresses(cls, keys: dict[str, object]) -> dict[str, object]:
        """Takes the invitation or the owner off each address, since those are stored and passed on."""
        given = _listed(keys.get("initial_peers"))
        if not isinstance(given, list | tuple):
            return keys
        parts = [split_invitation(each) if isinstance(each, str) else (each, None) for each in given]
        keys = keys | {"initial_peers": [address for address, _ in parts]}
        if keys.get("invite") is None:
            # The last one counts, since a new address may be added to the command that has the old one.
            keys["invite"] = next((token for _, token in reversed(parts) if token), None)
        if keys.get("owner") is None:
            owners = [
                owner for each in given if isinstance(each, str) and (owner := owner_in(each)) is not None
            ]
            keys["owner"] = owners[-1] if owners else None
        return keys

    @model_validator(mode="after")
    def _check_client_mode(self) -> Self:
        for key in ("host_maddrs", "announce_maddrs", "share_data"):
            if self.client_mode and getattr(self, key):
                raise ValueError(
                    f"{option('--client-mode')} accepts no connections, which contradicts "
                    f"{option(flag_of(key))}. Drop one"
                )
        return self

    @model_validator(mode="after")
    def _check_no_train(self) -> Self:
        if not self.no_train:
            return self
        for key in _FOR_TRAINING:
            if getattr(self, key) not in (type(self).model_fields[key].default, "cpu", False):
                raise ValueError(f"--no-train takes no steps, which contradicts {flag_of(key)}. Drop one")
        if self.data and not self.share_data:
            raise ValueError("--no-train reads no --data. Drop one, or add --share-data to serve that text")
        return self


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def load_machine(file: str | None, flags: Mapping[str, object]) -> MachineSettings:
    """The settings in the YAML file, if there is one, with the values of flags in place of its own."""
    keys: dict[str, object] = {}
    places: dict[str, str] = {}
    if file is not None:
        document = read_document(file, [*_TEXT_KEYS, *(key.replace("_", "-") for key in _TEXT_KEYS)])
        for spelling, value in document.keys.items():
            key = str(spelling).replace("-", "_")
            if key in keys:
                raise BadInput(f"{document.place(spelling)}: {key} is given twice. Keep one")
            keys[key], places[key] = value, document.place(spelling)
    try:
        return MachineSettings.model_validate({**keys, **flags})
    except ValidationError as error:
        lines = []
        for key, message in problems(error, MachineSettings):
            if key in flags:
                lines.append(option(flag_of(key)) + message.removeprefix(key))
            else:
                lines.append(f"{places[key]}: {message}" if key in places else message)
        raise BadInput("\n".join(lines)) from None


@dataclass(frozen=True)
class TorchrunLaunch:
    """This process's place in an island, from torchrun's environment variables."""

    ranks: int
    local_rank: int
    local_ranks: int

    @property
    def is_one_machine(self) -> bool:
        return self.ranks == self.local_ranks


def torchrun_launch(settings: MachineSettings) -> TorchrunLaunch | None:
    """None for a peer of one process, which includes a lone rank of torchrun.

    All three variables must be there, because a cluster may set WORLD_SIZE for any process.
    """
    values = [os.environ.get(name, "") for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if not all(map(str.isdecimal, values)) or int(values[0]) < 2:
        if settings.shard and not all(values):
            raise BadInput(
                "--shard divides the model among an island's ranks. Start those with "
                "`torchrun --nproc-per-node N -m peer.run`, or drop the flag"
            )
        return None
    for key in ("no_train", "when_idle", "hours", "max_gb_per_month"):
        if getattr(settings, key):
            raise BadInput(f"{flag_of(key)} is for a peer of one process. Drop it, or start without torchrun")
    if settings.frozen_dtype not in ("auto", "fp32"):
        raise BadInput(
            "an island holds frozen weights in fp32. Drop --frozen-dtype, and add --shard to divide them"
        )
    if settings.device not in (None, "cpu", "cuda"):
        raise BadInput(
            f"an island's ranks cannot share --device {settings.device}. Give cpu or cuda, and choose GPUs "
            "with CUDA_VISIBLE_DEVICES"
        )
    return TorchrunLaunch(*map(int, values))
