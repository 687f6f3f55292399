"""A user's script under torchrun, whose ranks are one peer. Its model is wrapped in DDP or sharded by FSDP2.

Every rank runs the script, and so calls `DiLoCo` at the same places: on entering, after each step and on
leaving. There the ranks `meet`. Rank 0 then does what a lone script does, while the others wait for its
commands, until it releases them with the outcome. So only rank 0 touches the network and the folder.

`RankedParameters` and `RankedState` take the places of `ScriptParameters` and `ScriptState`. Whatever rank 0
reads is first gathered, and whatever it writes is then sent to the others. Under FSDP2 it keeps a whole copy
of each trained parameter on the host for that. Commands go over a gloo group of our own, so that waiting for
other peers never runs into the script's timeouts. `peer.run`'s own ranks are in island.py.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from peer.errors import BadInput, Failure
from peer.inner.island import FOR_EVER, OutOfStep
from peer.inner.parameters import ScriptParameters, SharedBuffers, in_evaluation
from peer.inner.script import ScriptState
from peer.inner.sharding import is_sharded, local, sharded_like, whole
from peer.types import Layout

# A rank that leaves with an error waits this long for the others, which may be stuck in a collective.
LEAVING_PATIENCE = timedelta(seconds=10)

T = TypeVar("T")


class Meeting(NamedTuple):
    """What the ranks have brought, as rank 0 knows it."""

    tokens: int
    signal: int  # that any has received, or 0


class RankGroup:
    """One rank's link to the others. Creating it waits until all ranks have done so."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=FOR_EVER)
        self.commands: dict[str, Callable[..., object]] = {}  # what the other ranks do when told
        self.in_step = True  # whether all ranks can still be reached

    @staticmethod
    def is_needed() -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def meet(self, tokens: int = 0, signal: int = 0) -> Meeting:
        """After a step. Raises Failure if a rank has left instead."""
        met = self._exchange(False, tokens, signal, FOR_EVER)
        if met is None:
            raise Failure("another rank of this script has ended, or left its `with DiLoCo` block")
        return met

    def meet_to_leave(self, *, failed: bool) -> None:
        """If not all ranks come, `in_step` is False afterwards."""
        self._exchange(True, 0, 0, LEAVING_PATIENCE if failed else FOR_EVER)

    def _exchange(self, leaving: bool, tokens: int, signal: int, patience: timedelta) -> Meeting | None:
        """By sends and not a collective, since only those can be given up without keeping the process."""
        if not self.in_step:
            return None
        self.in_step, rows = False, torch.tensor([[leaving, tokens, signal]]).repeat(self.size, 1)
        try:
            if self.rank:
                _wait(dist.isend(rows[0], 0, self._group), patience)
                dist.recv(rows, 0, self._group)
            else:
                for rank in range(1, self.size):
                    _wait(dist.irecv(rows[rank], rank, self._group), patience)
                for rank in range(1, self.size):
                    dist.send(rows, rank, self._group)
        except RuntimeError:
            return None
        self.in_step = bool((rows[:, 0] == leaving).all())
        return Meeting(int(rows[:, 1].sum()), int(rows[:, 2].max())) if self.in_step else None

    def lead(self, work: Callable[[], T]) -> T | None:
        """Rank 0 does `work`, and the others its commands. All get its result, or raise its error.

        Once the ranks are out of step, rank 0 works alone, and the others get None.
        """
        if self.rank:
            return self._follow() if self.in_step else None
        try:
            result = work()
        except BaseException as error:
            kind = BadInput if isinstance(error, BadInput) else Failure
            text = str(error) if isinstance(error, Failure) else f"rank 0 has left the run ({error!r:.200})"
            with self.command("raise", kind, text):
                raise
        with self.command("return", result):
            return result

    def _follow(self) -> Any:
        while True:
            message: list[Any] = [None, None]
            self.in_step = False
            try:
                dist.broadcast_object_list(message, 0, self._group, torch.device("cpu"))
            except RuntimeError:
                raise Failure("rank 0 of this script has ended, and with it the peer") from None
            match message:
                case ["return", (result,)]:
                    self.in_step = True
                    return result
                case ["raise", (kind, text)]:
                    self.in_step = True
                    raise kind(text)
                case [name, args]:
                    self.commands[name](*args)

    @contextmanager
    def command(self, name: str, *args: object) -> Iterator[None]:
        """Rank 0 has the others call `commands[name]`, if they can still be reached."""
        if self.rank or not self.in_step:
            yield
            return
        self.in_step = False  # and stays so, if this is cut short
        dist.broadcast_object_list([name, args], 0, self._group, torch.device("cpu"))
        self.in_step = name == "raise"
        yield
        self.in_step = True

    def broadcast(self, values: torch.Tensor) -> torch.Tensor:
        """Rank 0's, on the host. The others give any tensor of that shape and type."""
        values = torch.empty(values.shape, dtype=values.dtype) if self.rank else values.cpu().contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), 0, self._group)
        return values

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values


def _wait(work: dist.Work | None, patience: timedelta) -> None:
    assert work is not None
    work.wait(patience)


class RankedParameters(ScriptParameters):
    """`ScriptParameters` of all ranks. The others call only `frozen_digest` and `stepped`."""

    def __init__(
        self, ranks: RankGroup, model: torch.nn.Module, optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self._ranks, self._copies = ranks, dict[str, torch.nn.Parameter]()
        self._is_stale, self._has_stepped, self._is_compared = True, False, False
        _reshard(model)
        for module in model.modules():
            if type(module).__name__ == "FullyShardedDataParallel":
                raise BadInput(
                    "FSDP1 hides the model's parameters. Shard it with FSDP2's fully_shard instead"
                )
        super().__init__(model, optimizers)
        if any(each != self.layout for each in ranks.gather(self.layout)):
            raise BadInput("the ranks have different models. A peer's ranks must be data-parallel")
        ranks.commands |= {"gather": self._gather, "scatter": self._scatter}

    def stepped(self) -> None:
        self._is_stale = self._has_stepped = True

    def load(self, flat: NDArray[np.float32]) -> None:
        self._is_stale = False  # All of it is overwritten.
        super().load(flat)
        self._publish()

    def return_remainder(self) -> None:
        is_due = self._remainder_is_due
        super().return_remainder()
        if is_due:
            self._publish()

    @contextmanager
    def holding(self, flat: NDArray[np.float32]) -> Iterator[None]:
        try:
            with super().holding(flat):
                self._publish()
                yield
        finally:
            self._publish()

    def are_finite(self) -> bool:
        """Shards that are out of reach will not be saved either."""
        if self._ranks.in_step:
            self._look_up()
        return super().are_finite()

    def _check_shareable(self, name: str, parameter: torch.nn.Parameter) -> None:
        if not is_sharded(parameter):
            super()._check_shareable(name, parameter)
        elif parameter.is_meta or sum(not each.is_replicate() for each in parameter.placements) > 1:
            raise BadInput(f"{name} has no values yet, or is sharded in two ways. DiLoCo takes DDP and FSDP2")

    def _bind(self, tensors: list[torch.nn.Parameter]) -> None:
        self._own = dict(zip((name for name, _ in self.layout), tensors, strict=True))
        for name, each in self._own.items():
            if is_sharded(each) and name not in self._copies:
                shape = (0,) if self._ranks.rank else each.shape
                self._copies[name] = torch.nn.Parameter(torch.zeros(shape, dtype=each.dtype))
        super()._bind([self._copies.get(name, each) for name, each in self._own.items()])

    def _look_up(self) -> None:
        _reshard(self._model)
        if not self._is_stale:
            return super()._look_up()
        if self._ranks.in_step:
            with self._ranks.command("gather"):
                sums = self._gather()
            if not all(math.isclose(each, sums[0], rel_tol=1e-6) or math.isnan(sums[0]) for each in sums):
                raise BadInput(
                    "the ranks' weights have drifted apart, and only rank 0's would count. Wrap the model in "
                    "DistributedDataParallel or fully_shard, and run it through that wrapper"
                )
        elif self._copies:
            raise OutOfStep
        self._is_stale = False
        super()._look_up()

    def _gather(self) -> list[float]:
        """After the first steps, it returns a sum of each rank's unsharded weights."""
        _reshard(self._model)
        super()._look_up()
        for name, copy in self._copies.items():
            values = whole(self._own[name])
            if not self._ranks.rank:
                copy.data.copy_(values)
        if self._is_compared or not self._has_stepped:
            return []
        self._is_compared = True
        plain = (each.detach() for name, each in self._own.items() if name not in self._copies)
        return self._ranks.gather(sum(each.abs().sum(dtype=torch.float64).item() for each in plain))

    def _publish(self) -> None:
        if self._ranks.in_step:
            with self._ranks.command("scatter", self.buffers.layout, self.buffers.read()):
                self._scatter()

    def _scatter(self, layout: Layout = (), buffers: NDArray[np.float32] | None = None) -> None:
        _reshard(self._model)
        super()._look_up()
        for own, held in zip(self._own.values(), self._tensors, strict=True):
            values = self._ranks.broadcast((own if self._ranks.rank else held).detach())
            if self._ranks.rank or own is not held:
                local(own.detach()).copy_(local(sharded_like(own, values)))
            if not own.is_contiguous():
                self._lay_out_state(own)
        if buffers is not None:
            SharedBuffers(self._model, layout).load(buffers)


def _reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward one, FSDP2 leaves copies in place of its parameters."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]


class RankedState:
    """The `ScriptState` of all ranks. What is saved is whole, so any number of ranks can resume from it."""

    def __init__(self, ranks: RankGroup, state: ScriptState, *, sharded: bool) -> None:
        self._ranks, self._state, self._sharded = ranks, state, sharded
        self.has_new_nan = state.has_new_nan
        ranks.commands |= {
            "state_dict": state.state_dict,
            "load_state_dict": self._load,
            "reset_state": state.reset_state,
        }

    def state_dict(self) -> dict[str, torch.Tensor]:
        if not self._sharded:
            return self._state.state_dict()
        if not self._ranks.in_step:
            raise OutOfStep
        with self._ranks.command("state_dict"):
            return self._state.state_dict()

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with self._ranks.command("load_state_dict", tensors):
            misfit = self._load(tensors)
        if misfit:
            raise misfit

    def _load(self, tensors: Mapping[str, torch.Tensor]) -> ValueError | None:
        try:
            self._state.load_state_dict(tensors)
        except ValueError as misfit:
            return misfit
        return None

    def reset_state(self) -> None:
        with self._ranks.command("reset_state"):
            self._state.reset_state()


def on_all_ranks(ranks: RankGroup, model: torch.nn.Module, val_loss: Callable[[], T]) -> Callable[[], T]:
    """The script's `val_loss` may hold collectives, so the others call it whenever rank 0 does."""

    def evaluate() -> T:
        with ranks.command("val_loss"), in_evaluation(model), torch.no_grad():
            return val_loss()

    ranks.commands["val_loss"] = evaluate
    return evaluate
