"""`from peer import DiLoCo`: the swarm under a user's own model and loop."""

import hashlib
import operator
import os
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self, SupportsIndex, TypeVar, Unpack

import torch

from peer.config.options import Options, asked_spec, in_library_words, settings_of
from peer.errors import BadInput, Failure
from peer.trainer.guest import Guest, GuestDisplay, GuestEnroller, Visiting
from peer.trainer.life import Life
from peer.trainer.termination import TerminationHandler
from peer.training.borrowed import BorrowedParameters
from peer.training.buffers import shareable_buffers
from peer.training.work_digest import WorkDigest
from peer.training.wrappers import Unwrapped, unwrapped_optimizer
from peer.types import Notice

MAX_STEP_TOKENS = 2**30

T = TypeVar("T")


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
        with _reworded():
            self._model, self._settings = Unwrapped(model), settings_of(options)
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = list(map(unwrapped_optimizer, optimizers))
        self._name, self._options, self._given_model = name, options, model
        self._stack: ExitStack | None = None
        self._entered: tuple[Life, Guest] | None = None
        self._failure: Exception | None = None
        self._loop_ends_itself = False
        self._termination = TerminationHandler()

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
        guest, self._loop_ends_itself = self._inside_block("batches"), True

        def until_finished() -> Iterator[T]:
            for batch in () if guest.finished else loader:
                yield batch
                self._require_sound()
                if guest.finished:
                    return

        return until_finished()

    def step(self, tokens: SupportsIndex = 1, *, loss: torch.Tensor | float | None = None) -> None:
        """Call after each `optimizer.step()`. When the round closes, it syncs and loads the new weights.

        `tokens` is what the step learnt from, in any unit that all peers use, and weighs this peer in the
        mean. `loss` is only for the metrics. In a script that does not use `batches`, this leaves the `with`
        block when the run is over.
        """
        guest, count = self._inside_block("step"), _count(tokens)
        mean = None if loss is None else torch.as_tensor(loss).detach().float().mean()
        self._require_sound()
        try:
            with _reworded():
                guest.stepped(count, mean)
        except Exception as error:
            self._failure = error
            raise
        if guest.finished and not self._loop_ends_itself:
            raise RunOver

    @property
    def round(self) -> int:
        """The rounds that the shared weights have been through."""
        return self._parts[1].round

    @property
    def position(self) -> int:
        """The step that the run has reached, for a schedule to follow.

        Each round counts as the most steps that a peer took in it, and this peer's steps since are added.
        """
        return self._parts[1].position

    @property
    def seed(self) -> int:
        """A seed of this peer's own, below 2**31. It stays the same when the peer restarts."""
        return int.from_bytes(hashlib.sha256(self.peer_id.encode()).digest()[:4]) // 2

    @property
    def finished(self) -> bool:
        """Whether the run has reached its last round."""
        return self._parts[1].finished

    @property
    def lr_scale(self) -> float:
        """The factor that the run's owner has put on the learning rate. The optimizer's steps apply it."""
        return self._parts[1].rate.factor

    @property
    def peer_id(self) -> str:
        return self._parts[0].node.peer_id

    @property
    def addresses(self) -> list[str]:
        """What others give as `initial_peers` to join through this peer."""
        return list(self._parts[0].addresses)

    @property
    def dir(self) -> Path:
        """The folder of this peer's checkpoints and metrics."""
        return self._parts[0].enrolment.folder.path

    @property
    def _parts(self) -> tuple[Life, Guest]:
        if self._entered is None:
            raise BadInput("this DiLoCo has not joined its run yet. Enter it with `with` first")
        return self._entered

    def _inside_block(self, method: str) -> Guest:
        if self._stack is None:
            raise BadInput(f"call {method}() inside the block of `with DiLoCo(...) as diloco:`")
        return self._parts[1]

    def _require_sound(self) -> None:
        """A loop that caught our failure would otherwise train on alone, or wait for ever."""
        if terminated := self._termination.error():  # A bare `except` or a destructor has swallowed it.
            raise terminated
        if self._failure:
            raise self._failure.with_traceback(None)

    @contextmanager
    def _taking_part(self) -> Iterator[None]:
        self._termination = TerminationHandler()
        with self._termination, _reworded(), ExitStack() as stack:
            _require_one_process()
            parameters = BorrowedParameters(self._model, self._optimizers)
            model = {
                "parameters": dict(parameters.layout),
                "buffers": shareable_buffers(self._model),
                "frozen_digest": parameters.frozen_digest(),
            }
            display = GuestDisplay(quiet=self._options.get("quiet", False))
            spec = asked_spec(self._name, model, self._options)
            enrolment = GuestEnroller(spec, (), self._settings, display.say).enrol()
            stack.callback(enrolment.folder.release)
            parameters.share_buffers(enrolment.spec.model.buffer_layout)
            life = Life(enrolment, self._settings, display)
            life.why_leaving = "left"
            work = stack.enter_context(closing(WorkDigest(self._given_model, parameters)))
            role = Visiting(life, self._model, self._optimizers, parameters, work)
            with life.online(role, threading.Event()) as guest:
                self._entered = life, guest
                try:
                    guest.resume()
                    yield
                    self._require_sound()
                    guest.close_round()
                except RunOver as over:
                    life.report(Notice("skipped", _what_was_skipped(over)))
                finally:
                    self._termination.defer()
            guest.load_newest()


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


def _require_one_process() -> None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise BadInput(
            "DiLoCo makes one process a peer, and ranks of torch.distributed would close rounds on different "
            "steps. Start the script once for each device, without torchrun"
        )


@contextmanager
def _reworded() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        failure.args = (in_library_words(str(failure)),)
        raise


_inside: dict[DiLoCo, int] = {}  # with the process that entered each, since a data loader's workers are forks


def _leave_all() -> None:
    for diloco in [each for each, process in _inside.items() if process == os.getpid()]:
        error = diloco._termination.error() or SystemExit()
        diloco.__exit__(type(error), error, None)


# The Trainer tells no callback of an exception. Plain atexit comes too late, when thread pools are shut.
threading._register_atexit(_leave_all)  # type: ignore[attr-defined]
