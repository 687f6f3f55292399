"""Small valid values that depend on no random generator."""

import hashlib

import base58

from peer.protocol.commit import Attempt, Commit, Member, Plan, Rules, Shard, first_commit
from peer.protocol.messages import Contribution, Offer
from peer.protocol.planning import SuspensionList, make_plan
from peer.protocol.verdicts import verdict


def digest(text):
    return hashlib.sha256(str(text).encode()).hexdigest()


def peer_id(number):
    return base58.b58encode(b"\x12\x20" + bytes.fromhex(digest(number))).decode()


PEERS = A, B, C, D, E = tuple(sorted(map(peer_id, range(5))))
CORPUS, STATE = digest("corpus"), digest("state")
RULES = Rules(rounds=100, chunks=12, min_peers=1, grace_seconds=3, timeout_seconds=8, max_sync_seconds=40)
ROOT = first_commit(digest("run"), STATE, A, CORPUS, RULES.chunks)


def offer(tokens=100, *, corpus=CORPUS, cursor=0, unreached=()):
    return Offer(Contribution(tokens, 10, corpus, cursor) if tokens else None, unreached, None)


def planned(offers, *, parent=ROOT, listeners=PEERS, suspensions=None, rules=RULES):
    """The plan that A would make."""
    suspensions = suspensions or SuspensionList(parent.round + 1, ())
    return make_plan(parent, STATE, Attempt(1, A), offers, dict.fromkeys(listeners), suspensions, rules)


def child(parent, state=STATE, *, tokens=100, gradient=None, chunks=RULES.chunks):
    """A commit that A made alone."""
    plan = Plan(
        round=parent.round + 1,
        parent=parent.id,
        parent_state=state,
        owner=A,
        attempt=Attempt(1, A),
        members=(Member(A, tokens, 10, CORPUS),),
        watchers=(),
        shards=(Shard(A, 0, chunks),),
        cursors=((CORPUS, parent.round + 1),),
        total_tokens=parent.plan.total_tokens + tokens,
        benched=(),
    )
    return Commit(plan, gradient or digest("gradient"))


def reduced(machine, plan, gradient, squared_norms):
    """Tells the machine that an all-reduce has ended, with the verdict that the manager would add."""
    machine.reduced(plan, gradient, verdict(plan, squared_norms, machine.round.parent))
