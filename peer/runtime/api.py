"""The library: `from peer import DiLoCo` puts the swarm under a user's own model, optimizer and loop.

`DiLoCo` holds the same `DiLoCoWorker` as `peer.run`'s trainer, and all of it runs on the script's thread. The
run deals a script no text, so two fields of its contribution have another use: `corpus` is a digest of its
first steps, which shows when two peers do the same work, and `cursor` is its position in steps.

Under torchrun every rank makes the same calls, and rank 0 is the peer (inner/script_ranks.py).
"""

import hashlib
import math
import operator
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self, SupportsFloat, SupportsIndex, TypeVar, Unpack

import numpy as np
import torch

from peer.config.options import LIBRARY_SPELLING, Options, asked_spec, settings_of
from peer.errors import BadInput, spelling_options
from peer.inner.parameters import ScriptParameters, shareable_buffers
from peer.inner.script import (
    UNUSED_OPTIMIZER_STEPS,
    RateScaler,
    ScriptState,
    UnwrappedModel,
    WorkDigest,
    unwrapped_optimizer,
)
from peer.inner.script_ranks import RankedParameters, RankedState, RankGroup, on_all_ranks
from peer.inner.sharding import is_sharded
from peer.outer.codecs import Floats
from peer.outer.encoding import Encoding
from peer.outer.update import Update
from peer.protocol.commit import Commit, Head
from peer.protocol.messages import Contribution
from peer.report.display import Display, SafeStream, count_peers, merge_line
from peer.runtime.checkpointer import LocalCheckpointer
from peer.runtime.diloco import DiLoCoWorker, RoundHooks
from peer.runtime.launch import RunResolver
from peer.runtime.peer import NO_CORPUS, PeerRuntime
from peer.runtime.termination import Terminated, TerminationHandler
from peer.storage.checkpoints import Snapshot
from peer.storage.notes import Tally
from peer.types import Event, Notice, RoundApplied

MAX_STEP_TOKENS = 2**30
_MAX_CURSOR = 2**62 - 1
T = TypeVar("T")


class ScriptDisplay(Display):
    """Plain lines on standard error, which leave the script's own output and progress bars alone."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__(0, SafeStream(sys.stderr))
        self._quiet = quiet

    def show(self, event: Event) -> None:
        if isinstance(event, RoundApplied) and event.merged:
            self.say(merge_line(event))
        elif isinstance(event, RoundApplied):
            loss = "" if event.train_loss is None else f", loss {event.train_loss:.3f}"
            self.say(
                f"round {event.round}: {count_peers(len(event.members))}{loss}, "
                f"{event.total_tokens:,} tokens, sync {event.sync_seconds:.1f} s"
            )
        elif isinstance(event, Notice):  # Even a quiet script must hear that its work was left out.
            super().say(f"note: {event.message}")
        else:
            super().show(event)

    def say(self, text: str) -> None:
        if not self._quiet:
            super().say(text)


@dataclass(frozen=True)
class RoundResult:
    """What `on_round` is given. The tensors are fp32 copies on the CPU, by the trained parameters' names.

    An update is the shared weights minus the local ones, so it points uphill, as a gradient does.
    """

    round: int
    tokens: dict[str, int]  # of each peer whose update is in the mean, by its id
    update: (
        dict[str, torch.Tensor] | None
    )  # this peer's, as the codec left it. None if it is not in the mean.
    mean: dict[str, torch.Tensor]  # which the outer optimizer has taken as its gradient


class ScriptHooks(RoundHooks):
    advice = "Check the script's learning rate and data, and this machine's hardware"

    def __init__(
        self,
        me: str,
        work: WorkDigest,
        parameters: ScriptParameters,
        val_loss: Callable[[], SupportsFloat] | None,
        *,
        reports: bool,
    ) -> None:
        self._me, self._work, self._parameters, self._val_loss = me, work, parameters, val_loss
        self.unreported: deque[tuple[Commit, Update | None]] = deque(maxlen=None if reports else 0)
        self.position = 0  # of the shared weights

    def on_weights_loaded(self, shared: Snapshot) -> None:
        self.position = _position_of(shared)

    def on_round_begin(self, parent: Commit, head: Head, tally: Tally) -> None:
        """Of the peers that do the same work, the founder stays, or else the one that has done the most."""
        twins = [member.peer for member in parent.plan.members if member.corpus == self._work.value]
        twins.sort(key=lambda peer: (peer == parent.plan.owner, tally.tokens.get(peer, 0), peer))
        if self._me in twins[:-1]:
            raise BadInput(
                f"this peer trains on the same batches, in the same order, as peer {twins[-1]}, so it adds "
                "nothing to the run. Give each peer its own data, or shuffle with a seed of its own, as with "
                "torch.manual_seed(diloco.seed) inside the block, or a stream's shuffle(seed=...)"
            )

    def loss_with(self, weights: Floats) -> float | None:
        if self._val_loss is None:
            return None
        with self._parameters.holding(weights), torch.no_grad():
            return float(self._val_loss())

    def on_outer_step(self, commit: Commit, sent: Update | None) -> None:
        self.unreported.append((commit, sent))

    def contribution(self, tokens: int, steps: int, overlap_steps: int) -> Contribution:
        return Contribution(
            tokens, steps, self._work.value or NO_CORPUS, min(self.position + steps, _MAX_CURSOR)
        )


def _position_of(snapshot: Snapshot) -> int:
    """Where no commit has recorded it, the steps of the largest contributor stand in."""
    plan, tally = snapshot.commit.plan, snapshot.tally
    if recorded := max((cursor for _, cursor in plan.cursors), default=0):
        return recorded
    return sum(tally.steps.values()) * max(tally.tokens.values(), default=0) // max(plan.total_tokens, 1)


class PeerStatus(NamedTuple):
    """What `DiLoCo`'s properties give. Under torchrun, rank 0 sends it to the others."""

    round: int
    position: int
    finished: bool
    lr_scale: float
    peer_id: str
    addresses: tuple[str, ...]
    dir: Path
    signal: int | None  # that has ended the script


class RunOver(BaseException):
    """Leaves the `with` block from a loop that `batches` cannot end, even past an `except Exception`."""


class DiLoCo:
    """Trains `model` together with the other peers of the run `name`.

        with DiLoCo(model, optimizer, name="club", inner_steps=500, initial_peers=[address]) as diloco:
            for batch in diloco.batches(loader):
                ...  # forward, backward, optimizer.step()
                diloco.step(tokens=n)

    Entering joins the run, resumes it or founds it, and replaces the model's weights with the run's. After
    the block, the model holds the shared weights of round `diloco.round`. The optimizer's state stays on
    this machine. Mistakes raise `peer.BadInput`, and other expected failures `peer.Failure`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        name: str,
        **options: Unpack[Options],
    ) -> None:
        with spelling_options(LIBRARY_SPELLING):
            self._model, self._settings = UnwrappedModel(model), settings_of(options)
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = list(map(unwrapped_optimizer, optimizers))
        self._name, self._options, self._given_model = name, options, model
        self._stack: ExitStack | None = None
        self._entered: DiLoCoWorker | None = None
        self._failure: Exception | None = None
        self._loop_ends_itself = False
        self._termination = TerminationHandler()
        self._report: Callable[[Notice], None] = lambda _: None  # Only the peer has somewhere to report to.
        self._ranks: RankGroup | None = None
        self._told: PeerStatus | None = None  # by rank 0

    def __enter__(self) -> Self:
        if self._stack:
            raise BadInput("this DiLoCo is entered already")
        stack, self._failure, self._loop_ends_itself = ExitStack(), None, False
        stack.enter_context(self._taking_part())
        self._stack, _inside[self] = stack, os.getpid()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        stack, self._stack = self._stack, None
        _inside.pop(self, None)
        return bool(stack and stack.__exit__(kind, error, trace))

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """The loader's batches, for as long as the run lasts. Once it is over there are none.

        Call it again for each epoch. If the run ends the loop, the model holds the run's last weights.
        """
        self._require_inside("batches")
        self._loop_ends_itself = True

        def until_finished() -> Iterator[T]:
            for batch in () if self.finished else loader:
                yield batch
                self._require_sound()
                if self.finished:
                    return

        return until_finished()

    def step(self, tokens: SupportsIndex = 1, *, loss: torch.Tensor | float | None = None) -> None:
        """Call after each `optimizer.step()`. When the round closes, it syncs and loads the new weights.

        `tokens` is what the step learnt from, in any unit that all peers use, and weighs this peer in the
        mean. `loss` is only for the metrics. In a script that does not use `batches`, this leaves the `with`
        block when the run is over. Under torchrun every rank calls it, with its own tokens.
        """
        self._require_inside("step")
        count = _count(tokens)
        mean = None if loss is None else torch.as_tensor(loss).detach().float().mean()
        self._require_sound()
        try:
            if self._ranks:
                self._step_together(self._ranks, count, mean)
            else:
                self._after_step(count, mean)
        except Exception as error:
            self._failure = error
            raise
        if self.finished and not self._loop_ends_itself:
            raise RunOver

    @property
    def round(self) -> int:
        """The rounds that the shared weights have been through."""
        return self._status().round

    @property
    def position(self) -> int:
        """The step that the run has reached, for a schedule to follow.

        Each round counts as the most steps that a peer took in it, and this peer's steps since are added.
        """
        return self._status().position

    @property
    def seed(self) -> int:
        """A seed of this peer's own, below 2**31. It stays the same when the peer restarts."""
        return int.from_bytes(hashlib.sha256(self.peer_id.encode()).digest()[:4]) // 2

    @property
    def finished(self) -> bool:
        """Whether the run has reached its last round."""
        return self._status().finished

    @property
    def lr_scale(self) -> float:
        """The factor that the run's owner has put on the learning rate. The optimizer's steps apply it."""
        return self._status().lr_scale

    @property
    def peer_id(self) -> str:
        return self._status().peer_id

    @property
    def addresses(self) -> list[str]:
        """What others give as `initial_peers` to join through this peer."""
        return list(self._status().addresses)

    @property
    def dir(self) -> Path:
        """The folder of this peer's checkpoints and metrics."""
        return self._status().dir

    def _status(self) -> PeerStatus:
        if self._told:
            return self._told
        runtime, progress = self._worker.runtime, self._worker.progress
        position = self._hooks.position + (progress.steps if progress else 0)
        facts = (
            runtime.round,
            position,
            runtime.finished,
            self._rate.factor,
            runtime.peer_id,
            runtime.addresses,
        )
        return PeerStatus(*facts, runtime.run.folder.path, self._termination.received)

    @property
    def _worker(self) -> DiLoCoWorker:
        if self._entered is None:
            raise BadInput("this DiLoCo has not joined its run yet. Enter it with `with` first")
        return self._entered

    def _require_inside(self, method: str) -> None:
        if self._stack is None:
            raise BadInput(f"call {method}() inside the block of `with DiLoCo(...) as diloco:`")

    def _require_sound(self) -> None:
        """A loop that caught our failure would otherwise train on alone, or wait for ever."""
        # A bare `except` or a destructor may have swallowed a signal's. Ranks raise theirs only together.
        if not self._ranks and (terminated := self._termination.error()):
            raise terminated
        if self._failure:
            raise self._failure.with_traceback(None)

    @contextmanager
    def _taking_part(self) -> Iterator[None]:
        self._ranks = ranks = RankGroup() if RankGroup.is_needed() else None
        self._termination, self._told = TerminationHandler(with_ctrl_c=bool(ranks)), None
        self._rate, self._val_loss = RateScaler(self._optimizers), self._options.get("val_loss")
        with self._termination, spelling_options(LIBRARY_SPELLING):
            model, optimizers = self._model, self._optimizers
            self._parameters = (
                RankedParameters(ranks, model, optimizers) if ranks else ScriptParameters(model, optimizers)
            )
            peer = self._as_peer(self._parameters.frozen_digest())
            with self._as_rank(ranks, peer) if ranks else peer:
                yield

    @contextmanager
    def _as_rank(self, ranks: RankGroup, peer: AbstractContextManager[None]) -> Iterator[None]:
        """Only rank 0 enters `peer`."""
        self._val_loss = self._val_loss and on_all_ranks(ranks, self._model, self._val_loss)
        ranks.commands["make_state"] = self._make_state
        if ranks.rank:
            self._termination.defer()
        self._lead(ranks, peer.__enter__)
        self._termination.defer(self._entered.runtime.leaving.set if self._entered else bool)
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            if not isinstance(error, RunOver):
                raise
        finally:
            ranks.meet_to_leave(failed=error is not None)
            details = (type(error), error, error.__traceback__) if error else (None, None, None)
            self._lead(ranks, lambda: peer.__exit__(*details))

    def _lead(self, ranks: RankGroup, work: Callable[[], object]) -> PeerStatus | None:
        def on_rank_0() -> PeerStatus:
            work()
            return self._status()

        if (status := ranks.lead(on_rank_0)) and ranks.rank:
            self._told = status
            if status.lr_scale != self._rate.factor:
                self._rate.set(status.lr_scale)
        return status

    def _step_together(self, ranks: RankGroup, tokens: int, loss: torch.Tensor | None) -> None:
        assert isinstance(self._parameters, RankedParameters)
        self._parameters.stepped()
        met = ranks.meet(tokens, self._termination.received or 0)
        if met.signal and self._entered:
            self._entered.runtime.leaving.set()
        status = self._lead(ranks, lambda: self._after_step(met.tokens, loss))
        if number := met.signal or (status and status.signal):
            raise Terminated(128 + number)

    def _make_state(self, shared_buffers: Collection[str]) -> ScriptState | RankedState:
        if not (ranks := self._ranks):
            return ScriptState(self._model, self._optimizers, self._report, shared_buffers)
        with ranks.command("make_state", shared_buffers):
            state = ScriptState(self._model, self._optimizers, self._report, shared_buffers)
        return RankedState(
            ranks, state, sharded=any(is_sharded(each) for _, each in self._model.named_parameters())
        )

    @contextmanager
    def _as_peer(self, frozen_digest: str | None) -> Iterator[None]:
        with ExitStack() as stack:
            parameters = self._parameters
            model = {
                "parameters": dict(parameters.layout),
                "buffers": shareable_buffers(self._model),
                "frozen_digest": frozen_digest,
            }
            display = ScriptDisplay(quiet=self._options.get("quiet", False))
            spec = asked_spec(self._name, model, self._options)
            resolved = RunResolver(spec, (), self._settings, display.say).resolve_run()
            stack.callback(resolved.folder.release)
            parameters.share_buffers(resolved.spec.model.buffer_layout)
            runtime = PeerRuntime(resolved, self._settings, display)
            runtime.why_leaving, device = "left", str(next(self._model.parameters()).device)
            self._work = stack.enter_context(closing(WorkDigest(self._given_model, parameters)))
            if runtime.founds and not parameters.are_finite():
                raise BadInput(
                    "the model's weights are not all finite. Initialise them before founding a run"
                )
            layout = resolved.spec.model.layout
            with runtime.start(layout, device, parameters.vector, None):
                self._report = runtime.report
                state = self._make_state(dict(parameters.buffers.layout))
                checkpointer = LocalCheckpointer(resolved.folder, state, parameters, runtime.report)
                self._hooks = ScriptHooks(
                    runtime.peer_id,
                    self._work,
                    parameters,
                    self._val_loss,
                    reports=bool(self._options.get("on_round")),
                )
                worker = DiLoCoWorker(runtime, parameters, checkpointer, self._hooks)
                with runtime.join(lambda: self._save(worker, parameters, state)):
                    self._entered = worker
                    try:
                        self._before_step()
                        yield
                        self._require_sound()
                        worker.flush()
                    except RunOver as over:
                        runtime.report(Notice("skipped", _what_was_skipped(over)))
                    finally:
                        self._termination.defer()
            worker.load_shared()
            self._report_rounds()

    def _before_step(self) -> None:
        """Returns when the script may take its next step, or when the run is over."""
        worker = self._worker
        if worker.next_step() and (factor := worker.task.lr_scale) != self._rate.factor:
            message = f"By the owner's order, steps now take {factor:g} times the script's rate."
            for name in self._rate.set(factor):
                message += f" {name} cannot be made to, so apply diloco.lr_scale to it yourself."
            worker.runtime.report(Notice("rate", message))
        self._report_rounds()
        self._work.before_step()
        self._resumed_at = time.monotonic()

    def _report_rounds(self) -> None:
        """Not from the hook, so that the model holds the shared weights, and an error cannot stop a save."""
        replica, unreported = self._worker.runtime.replica, self._hooks.unreported
        layout = self._parameters.layout

        def by_name(encoding: Encoding, decode: Callable[[int], Floats]) -> dict[str, torch.Tensor]:
            flat = np.empty(encoding.parameters, np.float32)
            for chunk in range(encoding.buffer_chunks.start):
                flat[encoding.value_span(chunk)] = decode(chunk)
            parts = torch.from_numpy(flat).split([math.prod(shape) for _, shape in layout])
            return {name: part.view(shape) for (name, shape), part in zip(layout, parts, strict=True)}

        while unreported and (on_round := self._options.get("on_round")):
            commit, sent = unreported.popleft()
            if (entry := replica.entry_after(commit.round - 1)) and entry[0].id == commit.id:
                tokens = {member.peer: member.tokens for member in commit.plan.members}
                encoding = replica.encoding.of(commit)
                update = by_name(encoding, sent.decode) if sent else None
                mean = by_name(encoding, partial(encoding.decode_mean, entry[1]))
                on_round(RoundResult(commit.round, tokens, update, mean))

    def _after_step(self, tokens: int, loss: torch.Tensor | None) -> None:
        worker = self._worker
        if worker.runtime.finished:  # No round can take this step, so it is undone.
            worker.load_shared()
            return
        self._work.after_step()
        self._parameters.return_remainder()
        for name in self._rate.count_step():
            message = (
                f"{name}.step() was not called in {UNUSED_OPTIMIZER_STEPS} steps, so the owner's factor "
                "did not reach it. If it steps in another way, apply diloco.lr_scale to it yourself."
            )
            worker.runtime.report(Notice("rate", message))
        # The step is in the weights by now, so it counts even if the round closed meanwhile.
        if worker.progress and worker.training:
            worker.progress.seconds += time.monotonic() - self._resumed_at
            worker.record_step(tokens, loss)
        self._before_step()

    def _save(
        self, worker: DiLoCoWorker, parameters: ScriptParameters, state: ScriptState | RankedState
    ) -> bool:
        """Scripts often stop at their first NaN. If that were saved, each restart would stop there too."""
        self._rate.set(1.0)
        diverged = not parameters.are_finite()
        if diverged or state.has_new_nan():
            state.reset_state()
            message = "The model is no longer finite, so the optimizer's state and the buffers are reset."
            if diverged:
                worker.discard_round()
                message += " This round's steps are dropped, and the shared model is unharmed."
            worker.runtime.report(Notice("diverged", message))
        # With all its steps shared, a script goes on to use its model even if its optimizer is lost.
        return worker.save() or not (worker.progress and worker.progress.steps)


def _what_was_skipped(over: RunOver) -> str:
    caller = traceback.extract_tb(over.__traceback__)[-2]  # The last is step() itself.
    return (
        f"The run is over, so step() on line {caller.lineno} of {Path(caller.filename).name} has left the "
        "`with` block, and the rest of that block was skipped. To have only the loop end, write "
        "`for batch in diloco.batches(loader):`."
    )


def _count(tokens: SupportsIndex) -> int:
    with suppress(TypeError):
        if 0 <= (count := operator.index(tokens)) <= MAX_STEP_TOKENS:
            return count
    raise BadInput(f"tokens is {tokens!r:.80}. Give this step's as a whole number, up to {MAX_STEP_TOKENS:,}")


_inside: dict[DiLoCo, int] = {}  # with the process that entered each, since a data loader's workers are forks


def _leave_all() -> None:
    for diloco in [each for each, process in _inside.items() if process == os.getpid()]:
        error = diloco._termination.error() or SystemExit()
        diloco.__exit__(type(error), error, None)


# The Trainer tells no callback of an exception. Plain atexit comes too late, when thread pools are shut.
threading._register_atexit(_leave_all)  # type: ignore[attr-defined]
