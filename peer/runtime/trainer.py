"""The two things that `peer.run` can be: a peer that trains the spec's model, or one that only holds it.

Measures the shared weights on validation text, and shows what they make of the run's prompts.

The command's own loop: steps on the text that it is dealt, and evaluations during the syncs.

`peer.run` once it knows its run: one life, or with --when-idle, one for each time that it is idle.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peer.config.machine import MachineSettings
from peer.data.loader import DataLoader
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.inner.parameters import FlatParameters, layout_of
from peer.model.device import choose_device, quiet, require_room_for_state, set_up_processor
from peer.model.forward import check_trainable
from peer.net.file_transfer import FileServer
from peer.outer.codecs import Floats
from peer.protocol.commit import Commit, Head
from peer.protocol.messages import Contribution
from peer.report.display import Display
from peer.runtime.assets import NOT_HELD_OUT, ModelLoader, Supplies, Validation
from peer.runtime.checkpointer import LocalCheckpointer, LocalStore, RoundProgress
from peer.runtime.diloco import NO_CORPUS, DiLoCoWorker, Follower, Job, Post
from peer.runtime.idle import IdleMonitor
from peer.runtime.launch import ResolvedRun
from peer.runtime.peer import PeerRuntime
from peer.storage.checkpoints import size_of
from peer.storage.notes import Tally
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.sync.manager import StateChanged
from peer.types import Evaluated, Event, Notice, SampleGenerated

if TYPE_CHECKING:
    from peer.inner.island import Island

SAMPLE_TOKENS = 64


class SampleGenerator:
    """A peer whose data has chats puts each prompt as a user's turn. Any other has it continued."""

    def __init__(
        self, inner: InnerLoop, tokenizer: Tokenizer, prompts: tuple[str, ...], *, chats: bool
    ) -> None:
        self._inner, self._tokenizer = inner, tokenizer
        self._ends = tokenizer.ends(chats=chats and bool(prompts))
        start = [] if tokenizer.start_token is None else [tokenizer.start_token]
        self._tokens = {
            prompt: tokenizer.chat.question(prompt)
            if chats
            else start + tokenizer.encode(prompt, special=True).tolist()
            for prompt in prompts
        }

    def samples(self, round: int) -> list[SampleGenerated]:
        return [
            SampleGenerated(round, prompt, self._write(tokens)) for prompt, tokens in self._tokens.items()
        ]

    def _write(self, tokens: list[int]) -> str:
        written = self._inner.write(tokens or self._ends[:1], SAMPLE_TOKENS, self._ends)
        return self._tokenizer.decode([each for each in written if each not in self._ends])


class Evaluator:
    def __init__(
        self,
        replica: Replica,
        inner: InnerLoop,
        validation: Validation,
        prompter: SampleGenerator,
        report: Callable[[Event], None],
    ) -> None:
        self._replica, self._inner, self._validation = replica, inner, validation
        self._prompter, self._report = prompter, report
        self._evaluated: str | None = None

    @property
    def is_new(self) -> bool:
        return self._evaluated is None

    def is_due(self, head: Head) -> bool:
        return head.round % self._replica.spec.eval.every_rounds == 0 and head.state != self._evaluated

    def evaluate(self, head: Head) -> None:
        """The model must be computing with this head's weights, which the replica was told to nominate."""
        if head.state != self._evaluated:
            self._evaluated = head.state
            sequences, digest, held_out = self._validation
            loss = self._inner.evaluate(sequences)
            self._replica.measured(head, loss, digest, held_out=held_out)
            self._report(Evaluated(head.round, loss, held_out))
            for sample in self._prompter.samples(head.round):
                self._report(sample)


class Trainer(DiLoCoWorker):
    _ADVICE = (
        "If other peers are fine, try --precision fp32, and check this machine's hardware and data. "
        "If not, the run's inner.lr is too high"
    )

    def __init__(
        self,
        post: Post,
        parameters: FlatParameters,
        checkpointer: LocalCheckpointer,
        inner: InnerLoop,
        feed: DataLoader,
        evaluator: Evaluator,
    ) -> None:
        super().__init__(post, parameters, checkpointer)
        self._inner, self._feed, self._evaluator = inner, feed, evaluator
        self._last_spent = 0.0 if self._spec.data.max_epochs else None

    def run(self) -> None:
        """Until the run is over, or we are told to leave."""
        with quiet():
            while job := self.next_job():
                self._step(job)

    def wind_down(self) -> None:
        try:
            super().wind_down()
        finally:
            self._feed.log()
            self._feed.reader.close()

    def _step(self, job: Job) -> None:
        began, position, effort = time.monotonic(), self._feed.reader.position(), job.effort
        batch = self._feed.read()
        loss = self._inner.step(
            batch,
            job.parent.round,
            self._fraction(effort),
            self._interrupted,
            self._spent(effort) or 0.0,
            job.lr_scale,
        )
        effort.seconds += time.monotonic() - began
        if loss is None:
            self._feed.reader.restore(position)
        else:
            self.count(job, self._inner.tokens_per_step - int((batch < 0).sum()), loss)

    def _interrupted(self) -> bool:
        return self._leaving.is_set() or not self.cues.empty()

    def _moved(self, cue: StateChanged) -> None:
        self._feed.log()
        super()._moved(cue)

    # Text

    def _waiting(self) -> str | None:
        return self._feed.waiting()

    def _prepare(self, parent: Commit, head: Head, tally: Tally) -> None:
        if self._evaluator.is_new and self._evaluator.is_due(head):
            self._evaluate_now(head)
        self._feed.deal(parent, tally)

    def _spent(self, effort: RoundProgress | None) -> float | None:
        if effort and (epoch_budget := self._feed.epoch_budget):
            peers = max(self.swarm.peers, self._spec.swarm.min_peers)
            self._last_spent = epoch_budget.spent(effort.steps, peers)
        return self._last_spent

    def _epochs_at(self, commit: Commit) -> float | None:
        return self._feed.epoch_budget.epochs_at(commit) if self._feed.epoch_budget else None

    def _contribution(self, tokens: int, steps: int) -> Contribution:
        feed = self._feed
        spent = feed.epoch_budget is not None and feed.epoch_budget.spent(steps) >= 1
        return Contribution(tokens, steps, feed.corpus.digest, feed.reader.cursor, spent)

    # Evaluation

    def _loaded(self, head: Head) -> None:
        self._replica.nominate(head)

    def _finish(self) -> None:
        if loaded := self._load(None):
            self._evaluate_now(loaded[0])

    def _evaluate_now(self, head: Head) -> None:
        """Only at our start and at the run's end does an evaluation hold us up."""
        self._show("evaluating")
        self._evaluator.evaluate(head)

    def _chore(self, snapshot: Snapshot) -> Callable[[], None] | None:
        if not self._evaluator.is_due(head := snapshot.head):
            return None
        copies = self._parameters.copy_of(snapshot.state.weights)

        def evaluate() -> None:
            with self._parameters.replaced_by(copies):
                self._evaluator.evaluate(head)
            copies.clear()

        return evaluate


def role_of(runtime: PeerRuntime, island: "Island | None") -> "Training | Holding":
    set_up_processor(runtime.settings.threads)
    return Holding(runtime) if runtime.settings.no_train else Training(runtime, island)


def _weights(runtime: PeerRuntime) -> ModelLoader:
    resolved = runtime.resolved
    return ModelLoader(
        resolved.spec,
        resolved.folder.frozen,
        runtime.display,
        resolved.contacts,
        resolved.origin,
        invitation=resolved.invitation,
    )


class Training:
    _inner: InnerLoop
    _parameters: FlatParameters

    def __init__(self, runtime: PeerRuntime, island: "Island | None") -> None:
        spec, settings = runtime.resolved.spec, runtime.settings
        self._folder, weights = runtime.resolved.folder, _weights(runtime)
        weights.require_buildable()
        self._supplies = supplies = Supplies(runtime.resolved, settings, runtime.display)
        device = island.device if island else choose_device(settings.device)
        check_trainable(spec, supplies.tokenizer.size, device)
        self._corpus = corpus = supplies.open_corpus()
        self._validation = supplies.validation()
        model = (weights.initial() if runtime.founds else weights.awaiting_state()).model
        if island:
            from peer.inner.island_loop import spread_over  # FSDP is slow to load.

            self._inner, self._parameters = spread_over(island, model, spec, settings, runtime.report)
            self.device = f"{island.size} x {device.type} ({'FSDP2' if settings.shard else 'DDP'})"
        else:
            self._inner = InnerLoop(model, spec, device, settings, runtime.report)
            self._parameters, self.device = FlatParameters(model), str(device)
        self._prompter = SampleGenerator(
            self._inner, supplies.tokenizer, spec.eval.prompts, chats=bool(corpus.chats)
        )
        self.layout, self.corpus = self._parameters.layout, corpus.digest
        self.summary = f"on {self.device}, {supplies}"

    def initial_weights(self) -> Floats:
        return self._parameters.read(0, self._parameters.size)

    def settle_in(self) -> FileServer:
        self._supplies.save()
        return self._supplies.file_server()

    def follower(self, post: Post) -> Trainer:
        if not self._validation.held_out:
            post.report(Notice("validation", NOT_HELD_OUT))
        reader = self._supplies.reader(post.me)
        feed = DataLoader(post.me, post.replica.spec, self._corpus, reader, post.report)
        checkpointer = LocalCheckpointer(
            LocalStore(self._folder), self._inner, self._parameters, post.report, reader
        )
        evaluator = Evaluator(post.replica, self._inner, self._validation, self._prompter, post.report)
        return Trainer(post, self._parameters, checkpointer, self._inner, feed, evaluator)


class Holding:
    """With --no-train. Only a founder builds the model, and only for as long as it takes to read it."""

    def __init__(self, runtime: PeerRuntime) -> None:
        self._supplies = Supplies(runtime.resolved, runtime.settings, runtime.display)
        self.corpus = self._supplies.open_corpus().digest if runtime.settings.share_data else NO_CORPUS
        self.device, self.summary = "", "held without training"
        self._initial: list[Floats] = []
        if runtime.founds:
            model = _weights(runtime).initial().model
            self.layout = layout_of(model)
            self._initial.append(FlatParameters(model).read(0, size_of(self.layout)))
        else:
            self.layout = _weights(runtime).layout_alone()
        require_room_for_state(size_of(self.layout))

    def initial_weights(self) -> Floats:
        return self._initial.pop()  # The replica must be able to free them.

    def settle_in(self) -> FileServer:
        self._supplies.save()
        return self._supplies.file_server()

    def follower(self, post: Post) -> Follower:
        return Follower(post)


# Inside it, a signal sets the event that it is given, and the one that it gives.
GentleSignals = Callable[[threading.Event], AbstractContextManager[threading.Event]]


@dataclass
class Running:
    resolved: ResolvedRun
    settings: MachineSettings
    display: Display
    gentle_signals: GentleSignals
    island: "Island | None" = None

    def run(self) -> bool:
        """Returns whether the run is over."""
        watch = IdleMonitor(self.settings, self.display.say) if self.settings.when_idle else None
        while True:
            if watch:
                watch.await_calm()
            if (finished := self._live(watch)) is not None:
                return finished

    def _live(self, watch: IdleMonitor | None) -> bool | None:
        """None stands for a pause."""
        runtime, leaving = PeerRuntime(self.resolved, self.settings, self.display), threading.Event()

        def pause(reason: str) -> None:
            runtime.why_leaving = "paused"
            leaving.set()
            runtime.report(Notice("busy", f"Leaving the run for now, because {reason}."))

        role = role_of(runtime, self.island)
        with (
            self.gentle_signals(leaving) as signalled,
            runtime.online(role, leaving) as follower,
            watch.guarding(pause) if watch else nullcontext(),
            self.island.guarding(leaving) if self.island else nullcontext(),
        ):
            follower.run()
        if runtime.gathered:
            self.settings = self.settings.model_copy(update={"start_peers": 1})
        return follower.finished if follower.finished or signalled.is_set() else None
