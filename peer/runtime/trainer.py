"""`peer.run`'s own training loop: builds the model, steps on the text that it is dealt, and evaluates.

`Trainer` holds a `DiLoCoWorker`, which turns those steps into rounds. Evaluation happens as a sync begins, so
that the network is busy meanwhile. With --no-train, `ModelHolder` takes the trainer's place. Their
constructors raise any error in the user's input, before anything in the peer's folder is changed. Both run on
the main thread.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from peer.config.spec import MAX_STEP_TOKENS
from peer.data.reader import DataLoader
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.inner.parameters import FlatParameters
from peer.model.device import choose_device, quiet, release_freed_memory, require_room_for_state
from peer.model.evaluation import loss_with_error
from peer.model.forward import check_trainable
from peer.outer.codecs import Floats
from peer.outer.spot_check import Reference
from peer.protocol.actions import Finish
from peer.protocol.commit import Commit, Head
from peer.protocol.messages import Contribution
from peer.runtime.assets import NOT_HELD_OUT, FileClient, RunAssets
from peer.runtime.checkpointer import LocalCheckpointer, RoundProgress
from peer.runtime.diloco import DiLoCoWorker, RoundHooks
from peer.runtime.gradients import GradientSampler
from peer.runtime.models import CPU, ModelLoader
from peer.runtime.peer import PeerRuntime
from peer.storage.checkpoints import Snapshot, size_of
from peer.storage.notes import Tally
from peer.sync.manager import StateChanged
from peer.sync.spot_checks import GradientWanted
from peer.types import Evaluated, Notice, SampleGenerated

if TYPE_CHECKING:
    from peer.inner.island import Island

SAMPLE_TOKENS = 64
MOSTLY_READ = 0.5  # of data.max_epochs. The run does not end by that limit while a corpus is below this.


class SampleGenerator:
    """A peer whose data has chats puts each prompt as a user's turn. Any other has it continued."""

    def __init__(
        self, inner: InnerLoop, tokenizer: Tokenizer, prompts: tuple[str, ...], *, chats: bool
    ) -> None:
        self._inner, self._tokenizer = inner, tokenizer
        self._ends = tokenizer.ends(chats=chats and bool(prompts))
        encode = tokenizer.chat.question if chats and prompts else tokenizer.opening
        self._tokens = {prompt: encode(prompt) for prompt in prompts}

    def samples(self, round: int) -> list[SampleGenerated]:
        return [
            SampleGenerated(round, prompt, self._write(tokens)) for prompt, tokens in self._tokens.items()
        ]

    def _write(self, tokens: list[int]) -> str:
        written = self._inner.write(tokens or self._ends[:1], SAMPLE_TOKENS, self._ends)
        return self._tokenizer.decode([each for each in written if each not in self._ends])


def _model_loader(runtime: PeerRuntime) -> ModelLoader:
    run = runtime.run
    peers = FileClient(run.spec, run.contacts, run.invitation)
    return ModelLoader(run.spec, run.folder.frozen, runtime.display, peers, run.origin)


class Trainer(RoundHooks):
    advice = (
        "If other peers are fine, try --precision fp32, and check this machine's hardware and data. "
        "If not, the run's inner.lr is too high"
    )
    _inner: InnerLoop
    _parameters: FlatParameters

    def __init__(self, runtime: PeerRuntime, island: "Island | None") -> None:
        self._runtime, spec, settings = runtime, runtime.run.spec, runtime.settings
        models = _model_loader(runtime)
        models.require_buildable()
        self._assets = assets = RunAssets(runtime.run, settings, runtime.display)
        device = (
            island.device
            if island
            else choose_device(settings.device, lambda text: runtime.display.say(f"warning: {text}"))
        )
        check_trainable(spec, assets.tokenizer.size, device)
        if not island:
            models, settings = models.fitted(settings, device)
            if models.frozen_dtype != "fp32":
                runtime.display.say(f"holding the frozen weights in {models.frozen_dtype}")
        self._corpus, self._validation = assets.open_corpus(), assets.validation()
        model = (models.initial() if runtime.founds else models.awaiting_state()).model
        if island:
            from peer.inner.island_loop import build_island_loop  # FSDP is slow to load.

            self._inner, self._parameters = build_island_loop(island, model, spec, settings, runtime.report)
            self._device = f"{island.size} x {device.type} ({'FSDP2' if settings.shard else 'DDP'})"
        else:
            self._inner = InnerLoop(model, spec, device, settings, runtime.report)
            self._parameters, self._device = FlatParameters(model), str(device)
        self._is_island, chats = island is not None, bool(self._corpus.chats)
        self._samples = SampleGenerator(self._inner, assets.tokenizer, spec.eval.prompts, chats=chats)
        self._epochs = 0.0  # as last reckoned
        self._has_begun = self._went_back = False
        self._evaluated: str | None = None  # the hash of the state that was evaluated last

    @contextmanager
    def online(self) -> Iterator[None]:
        runtime, parameters, run = self._runtime, self._parameters, self._runtime.run
        with runtime.start(
            parameters.layout, self._device, lambda: parameters.read(0, parameters.size), self._assets
        ):
            if not self._validation.held_out:
                runtime.report(Notice("validation", NOT_HELD_OUT))
            with closing(self._assets.reader(runtime.peer_id)) as reader:
                self._loader = DataLoader(runtime.peer_id, run.spec, self._corpus, reader, runtime.report)
                checkpointer = LocalCheckpointer(run.folder, self._inner, parameters, runtime.report, reader)
                self._worker = DiLoCoWorker(runtime, parameters, checkpointer, self)
                try:
                    with runtime.join(self._save):
                        yield
                finally:
                    self._loader.log()

    def _save(self) -> bool:
        release_freed_memory()  # for the copy of the local weights
        return self._worker.save()

    def run(self) -> None:
        """Until the run is over, or we are told to leave."""
        worker, loader = self._worker, self._loader
        with quiet():
            while progress := worker.next_step():
                began, position, task = time.monotonic(), loader.reader.position(), worker.task
                batch, spent = loader.read(), self.spent(progress) or 0.0
                loss = self._inner.step(
                    batch, task.commit.round, worker.fraction, self._interrupted, spent, task.lr_scale
                )
                progress.seconds += time.monotonic() - began
                if loss is None:
                    loader.reader.restore(position)
                else:
                    worker.record_step(int((batch >= 0).sum()), loss)

    def _interrupted(self) -> bool:
        return self._runtime.leaving.is_set() or not self._runtime.events.empty()

    # Text

    def on_round_begin(self, parent: Commit, head: Head, tally: Tally) -> None:
        # Only these two kinds of round are sure to begin with the shared weights in the model.
        if self._went_back or (not self._has_begun and self._evaluation_is_due(head)):
            self._evaluate_now(head)
        self._has_begun, self._went_back, rules = True, False, self._runtime.sync.rules
        self._loader.deal(parent, tally)
        self._loader.batch_size = min(
            rules.batch_size, MAX_STEP_TOKENS // self._runtime.run.spec.data.seq_len
        )
        self._inner.rounds = rules.rounds

    def on_rollback(self) -> None:
        """The run's newest loss and samples are void, so it gets new ones at once."""
        self._went_back, self._evaluated = True, None

    def wait_reason(self) -> str | None:
        return self._loader.waiting()

    def spent(self, progress: RoundProgress | None) -> float | None:
        rules, loader = self._runtime.sync.rules, self._loader
        if not rules.max_epochs:
            return None
        if progress and loader.epochs:
            peers = max(self._runtime.sync.peers, rules.min_peers)
            self._epochs = loader.epochs.after(progress.steps * loader.batch_size, peers)
        return self._epochs / rules.max_epochs

    def contribution(self, tokens: int, steps: int, overlap_steps: int) -> Contribution:
        rules, loader = self._runtime.sync.rules, self._loader
        loader.reader.reserve(overlap_steps * loader.batch_size)
        own = Contribution(tokens, steps, loader.corpus.digest, loader.reader.cursor)
        if not (rules.max_epochs and loader.epochs):
            return own
        spent = loader.epochs.after(steps * loader.batch_size) / rules.max_epochs
        return replace(own, spent=spent >= 1, unread=spent < MOSTLY_READ, epochs_order=rules.epochs_order)

    def on_round_end(self, commit: Commit) -> float | None:
        self._loader.log()
        epochs = self._loader.epochs
        return epochs.epochs_at(commit) if epochs and self._runtime.sync.rules.max_epochs else None

    # Evaluation

    def on_weights_loaded(self, shared: Snapshot) -> None:
        self._runtime.replica.nominate(shared.head)

    def during_sync(self, shared: Snapshot) -> Callable[[], None] | None:
        if not self._evaluation_is_due(head := shared.head):
            return None
        copies = self._parameters.copy_of(shared.state.weights)

        def evaluate() -> None:
            with self._parameters.replaced_by(copies):
                self._evaluate(head)
            copies.clear()

        return evaluate

    def loss_with(self, weights: Floats) -> float:
        with self._parameters.replaced_by(self._parameters.copy_of(weights)):
            return self._inner.evaluate(self._validation.sequences)

    def reference(self) -> Reference | None:
        return self._gradients.reference()

    @cached_property
    def _gradients(self) -> GradientSampler:
        if self._is_island:
            return GradientSampler.on_the_cpu(self._runtime, _model_loader(self._runtime), self._corpus)
        return GradientSampler(self._runtime, self._inner, self._parameters, self._corpus)

    def on_finish(self, head: Head) -> None:
        self._evaluate_now(head)

    def _evaluation_is_due(self, head: Head) -> bool:
        return head.round % self._runtime.run.spec.eval.every_rounds == 0 and head.state != self._evaluated

    def _evaluate_now(self, head: Head) -> None:
        """Only at our start and at the run's end does an evaluation hold us up."""
        self._worker.show("evaluating")
        self._evaluate(head)

    def _evaluate(self, head: Head) -> None:
        """The model must be computing with this head's weights."""
        if head.state != self._evaluated:
            self._evaluated, (sequences, digest, held_out) = head.state, self._validation
            loss, error = loss_with_error(self._inner.evaluate, sequences)
            self._runtime.replica.measured(head, loss, digest, held_out=held_out)
            self._runtime.report(Evaluated(head.round, loss, held_out, error))
            for sample in self._samples.samples(head.round):
                self._runtime.report(sample)


class ModelHolder:
    """Keeps the model and serves it, without training. A founder builds it briefly.

    An invited peer of a public run builds it for good, to check the volunteers' uploads.
    """

    def __init__(self, runtime: PeerRuntime) -> None:
        self._runtime, self._assets = runtime, RunAssets(runtime.run, runtime.settings, runtime.display)
        if runtime.settings.share_data:
            self._assets.open_corpus()
        self._initial: list[Floats] = []  # which gives them up, so that the replica can free them
        if runtime.founds:
            parameters = FlatParameters(
                _model_loader(runtime).fitted(runtime.settings, CPU)[0].initial().model
            )
            self._layout, self._initial = parameters.layout, [parameters.read(0, parameters.size)]
        else:
            self._layout = _model_loader(runtime).layout()
            _model_loader(runtime).keep_frozen()
        require_room_for_state(size_of(self._layout))
        self._gradients: GradientSampler | None = None
        if runtime.run.spec.swarm.access == "public" and (runtime.founds or runtime.run.invitation):
            self._gradient_sampler()  # Now, so that any error comes at the start.

    def _gradient_sampler(self) -> GradientSampler:
        if self._gradients is None:
            corpus = self._assets.corpus or self._assets.open_corpus()
            self._gradients = GradientSampler.on_the_cpu(self._runtime, _model_loader(self._runtime), corpus)
        return self._gradients

    @contextmanager
    def online(self) -> Iterator[None]:
        runtime = self._runtime
        with (
            runtime.start(self._layout, "", self._initial.pop, self._assets),
            runtime.join(self._log_last_rounds),
        ):
            yield

    def run(self) -> None:
        """Until told to leave, since newcomers and exports may want the model after the run's end too."""
        runtime = self._runtime
        while not runtime.leaving.is_set():
            runtime.wait_reason()  # It raises if nobody sends us the model.
            runtime.show("holding the finished model" if runtime.finished else runtime.sync.doing)
            match event := runtime.next_event(wait=True):
                case StateChanged():
                    runtime.log_round(event)
                case GradientWanted(answer):
                    answer.set_result(self._gradient_sampler().reference())
                case Finish():
                    runtime.display.say(
                        "The run is finished. This peer stays to serve the model, until Ctrl-C."
                    )

    def _log_last_rounds(self) -> bool:
        for change in self._runtime.last_changes():
            self._runtime.log_round(change)
        return True
