"""The arithmetic of merging a lost branch, and its check. protocol/merges.py has the rules.

A merge moves the shared weights towards the lost head, by that head's share of the tokens since the fork.
Branches that have drifted far apart average badly, so the peer that offers a merge and the one that commits
it each measure what it does to the loss on their own validation text.

The DiLoCo worker calls a `BranchMerger` between steps, on the training thread. Meanwhile it holds one more
copy of the weights. The lost head is read from its file a chunk at a time.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from peer.outer.aggregate import squared_norm
from peer.outer.codecs import Floats
from peer.outer.encoding import Encoded
from peer.protocol.commit import MAX_HALVINGS, Commit, Merge
from peer.protocol.merges import MAX_LOSS, LossChange, MergeProposal
from peer.protocol.messages import MergeOffer
from peer.protocol.orders import AdminLog
from peer.storage.checkpoints import Checkpoint, OpenCheckpoint
from peer.storage.files import Damaged
from peer.storage.replica import Replica
from peer.sync.merges import PreparedMerge
from peer.types import MAX_MEMBERS, Notice

NEAR_UPDATES = 4  # Without a loss to go by, branches may be as far apart as this many rounds' updates.
HARMFUL = "the branches have drifted too far apart, and merging them would raise the validation loss"
UNCHECKED = "the branches are far apart, and this script gives no val_loss to check a merge by"


class MergeDeclined(Exception):
    """The message says why a branch is not merged."""


class BranchMerger:
    def __init__(
        self, replica: Replica, loss_with: Callable[[Floats], float | None], notify: Callable[[Notice], None]
    ) -> None:
        """`loss_with` gives the validation loss of some weights, or None if this peer has no such text."""
        self._replica, self._encoding, self._loss_with = replica, replica.encoding.for_merges, loss_with
        self._notify = notify
        self._settled: set[Checkpoint] = set()  # in case the disk will not let us mark them

    def prepare(self, admin_log: AdminLog, declined: str | None) -> PreparedMerge | None:
        """The merge of our newest lost branch that has one. `declined` is the head of one to give up."""
        for checkpoint in self._replica.store.unmerged():
            if checkpoint in self._settled:
                continue
            try:
                if declined and declined.startswith(checkpoint.commit):
                    raise MergeDeclined(HARMFUL)
                with checkpoint.open_chunks() as lost:
                    if merge := self._merge_of(lost, admin_log):
                        return merge
            except (MergeDeclined, Damaged, OSError) as reason:
                where = checkpoint.path.parents[1]
                message = (
                    f"Our round {checkpoint.round} is not merged into the run: {reason}. It stays in {where}."
                )
                self._notify(Notice("merge", message))
            self._settled.add(checkpoint)
            with suppress(OSError):
                checkpoint.give_up_merging()
        return None

    def _merge_of(self, lost: OpenCheckpoint, admin_log: AdminLog) -> PreparedMerge | None:
        """None if the run lacks none of its work."""
        manifest, plan = lost.manifest, lost.manifest.commit.plan
        head = manifest.commit.head(manifest.state)
        with self._replica.lock:
            if (shared := self._replica.snapshot) is None:
                raise MergeDeclined("this peer has no model")
            base, lacking, won = (
                shared.commit,
                manifest.tally.beyond(shared.tally),
                shared.tally.beyond(manifest.tally),
            )
            if not lacking.tokens:
                return None
            if not shared.shares_an_ancestor(manifest):
                raise MergeDeclined("it began from another founder's weights")
            weights = shared.state.weights.copy()
        if admin_log.voids(head) or not admin_log.banned.isdisjoint(lacking.tokens):
            raise MergeDeclined(
                "the owner has rolled the run back since, or has banned a peer that trained it"
            )
        if max(len(lacking.tokens), len(lacking.steps)) > MAX_MEMBERS:
            raise MergeDeclined(f"it has the work of over {MAX_MEMBERS:,} peers")
        tokens = sum(lacking.tokens.values())
        share = tokens / (tokens + sum(won.tokens.values()))
        gradient, distance = self._step_towards(lost, weights, share)
        loss = self._loss_change(weights, gradient)
        if loss is None and not _are_near(distance, base, manifest.commit):
            raise MergeDeclined(UNCHECKED)
        # No tally may have more steps than tokens, and a script's corpus may have changed its name.
        most = max(sum(lacking.steps.values()), tokens)
        steps = tuple(sorted((corpus, count * tokens // most) for corpus, count in lacking.steps.items()))
        proposal = MergeProposal(
            Merge(head.commit, tuple(sorted(lacking.tokens.items())), steps),
            cursors=tuple(each for each in plan.cursors if each[0] in lacking.steps),
            unread=tuple(each for each in plan.unread if each[0] in lacking.steps),
            spent=plan.last or plan.waits,
            share=share,
            loss=loss,
        )
        return PreparedMerge(MergeOffer(head, base.id, self._encoding.digest(gradient)), proposal, gradient)

    def _step_towards(self, lost: OpenCheckpoint, shared: Floats, share: float) -> tuple[Encoded, float]:
        """Encoded as a mean is, in which buffers have their new values. Also returns the whole distance."""
        encoding, gradient, square = self._encoding, self._replica.store.spool(), 0.0
        for chunk in range(encoding.chunks):
            span = encoding.value_span(chunk)
            with np.errstate(all="ignore"):
                difference = shared[span] - lost.weights(span)
                values = difference * np.float32(share)
                if chunk in encoding.buffer_chunks:
                    values = np.where(np.isfinite(values), shared[span] - values, np.float32("nan"))
                else:
                    square += squared_norm(difference)
            encoding.put(gradient, chunk, encoding.codec_of(chunk).encode(values))
        if not math.isfinite(square):
            raise MergeDeclined(HARMFUL)
        return gradient, math.sqrt(square)

    def check(self, gradient: Encoded) -> LossChange | None:
        """What another peer's merge would do to our loss."""
        with self._replica.lock:
            if (shared := self._replica.snapshot) is None:
                return None
            weights = shared.state.weights.copy()
        return self._loss_change(weights, gradient)

    def _loss_change(self, weights: Floats, gradient: Encoded) -> LossChange | None:
        """Leaves other values in `weights`."""
        if (before := self._loss_with(weights)) is None:
            return None
        after, taken = [], 0.0
        for halvings in range(MAX_HALVINGS + 1):
            self._step(weights, gradient, 0.5**halvings - taken)
            loss, taken = self._loss_with(weights), 0.5**halvings
            after.append(MAX_LOSS if loss is None else _bounded(loss))
        return LossChange(_bounded(before), tuple(after))

    def _step(self, weights: Floats, gradient: Encoded, rate: float) -> None:
        encoding = self._encoding
        for chunk in range(encoding.chunks):
            part, values = weights[encoding.value_span(chunk)], encoding.decode_mean(gradient, chunk)
            if chunk in encoding.buffer_chunks:
                np.copyto(part, values, where=~np.isnan(values))
            else:
                part -= values * np.float32(rate)


def _bounded(loss: float) -> float:
    return max(loss, -MAX_LOSS) if loss < MAX_LOSS else MAX_LOSS


def _are_near(distance: float, *heads: Commit) -> bool:
    return any(each.recent and distance <= NEAR_UPDATES * 2.0**each.recent.log2_norm for each in heads)
