"""The two things that `peer.run` can be: a peer that trains the spec's model, or one that only holds it."""

from typing import TYPE_CHECKING

from peer.outer.codecs import Floats
from peer.storage.archive import size_of
from peer.storage.inner import InnerStore
from peer.swarm.sharing import Shelf
from peer.trainer.contributor import NO_CORPUS
from peer.trainer.evaluator import Evaluator, Prompter
from peer.trainer.feed import Feed
from peer.trainer.follower import Follower, Post
from peer.trainer.keeper import Keeper
from peer.trainer.life import Life
from peer.trainer.supplies import NOT_HELD_OUT, Supplies
from peer.trainer.weights import Weights
from peer.trainer.worker import Worker
from peer.training.device import choose_device, set_up_processor
from peer.training.inner import InnerLoop
from peer.training.memory import require_room_for_state
from peer.training.parameters import Parameters, layout_of
from peer.training.trainable import check_trainable
from peer.types import Notice

if TYPE_CHECKING:
    from peer.training.island import Island


def role_of(life: Life, island: "Island | None") -> "Training | Holding":
    set_up_processor(life.settings.threads)
    return Holding(life) if life.settings.no_train else Training(life, island)


def _weights(life: Life) -> Weights:
    enrolment = life.enrolment
    return Weights(
        enrolment.spec,
        enrolment.folder.frozen,
        life.display,
        enrolment.contacts,
        enrolment.origin,
        invitation=enrolment.invitation,
    )


class Training:
    _inner: InnerLoop
    _parameters: Parameters

    def __init__(self, life: Life, island: "Island | None") -> None:
        spec, settings = life.enrolment.spec, life.settings
        self._folder, weights = life.enrolment.folder, _weights(life)
        weights.require_buildable()
        self._supplies = supplies = Supplies(life.enrolment, settings, life.display)
        device = island.device if island else choose_device(settings.device)
        check_trainable(spec, supplies.tokenizer.size, device)
        self._corpus = corpus = supplies.open_corpus()
        self._validation = supplies.validation()
        model = (weights.initial() if life.founds else weights.awaiting_state()).model
        if island:
            from peer.trainer.ranks import spread_over  # FSDP is slow to load.

            self._inner, self._parameters = spread_over(island, model, spec, settings, life.report)
            self.device = f"{island.size} x {device.type} ({'FSDP2' if settings.shard else 'DDP'})"
        else:
            self._inner = InnerLoop(model, spec, device, settings, life.report)
            self._parameters, self.device = Parameters(model), str(device)
        self._prompter = Prompter(
            self._inner, supplies.tokenizer, spec.eval.prompts, chats=bool(corpus.chats)
        )
        self.layout, self.corpus = self._parameters.layout, corpus.digest
        self.summary = f"on {self.device}, {supplies}"

    def initial_weights(self) -> Floats:
        return self._parameters.read(0, self._parameters.size)

    def settle_in(self) -> Shelf:
        self._supplies.save()
        return self._supplies.shelf()

    def follower(self, post: Post) -> Worker:
        if not self._validation.held_out:
            post.report(Notice("validation", NOT_HELD_OUT))
        reader = self._supplies.reader(post.me)
        feed = Feed(post.me, post.replica.spec, self._corpus, reader, post.report)
        keeper = Keeper(InnerStore(self._folder), self._inner, self._parameters, post.report, reader)
        evaluator = Evaluator(post.replica, self._inner, self._validation, self._prompter, post.report)
        return Worker(post, self._parameters, keeper, self._inner, feed, evaluator)


class Holding:
    """With --no-train. Only a founder builds the model, and only for as long as it takes to read it."""

    def __init__(self, life: Life) -> None:
        self._supplies = Supplies(life.enrolment, life.settings, life.display)
        self.corpus = self._supplies.open_corpus().digest if life.settings.share_data else NO_CORPUS
        self.device, self.summary = "", "held without training"
        self._initial: list[Floats] = []
        if life.founds:
            model = _weights(life).initial().model
            self.layout = layout_of(model)
            self._initial.append(Parameters(model).read(0, size_of(self.layout)))
        else:
            self.layout = _weights(life).layout_alone()
        require_room_for_state(size_of(self.layout))

    def initial_weights(self) -> Floats:
        return self._initial.pop()  # The replica must be able to free them.

    def settle_in(self) -> Shelf:
        self._supplies.save()
        return self._supplies.shelf()

    def follower(self, post: Post) -> Follower:
        return Follower(post)
