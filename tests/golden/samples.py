"""One of each thing that travels or is stored, with every field in use."""

from dataclasses import replace

import numpy as np

from dht.addresses import Key
from dht.presence import Presence
from peer.net.handshake import Hello
from peer.net.metrics_gossip import Mark, Measure, MetricsUpdate, PeerProfile, Sample
from peer.net.summary import ContributorSummary, PeerSummary, Summary, Trend
from peer.protocol.commit import Attempt, Commit, CorePeer, Member, Merge, Plan, Shard, Standing, Suspension
from peer.protocol.invitations import issue_for_address
from peer.protocol.merges import LossChange, MergeProposal
from peer.protocol.messages import (
    Contribution,
    EdgeSummary,
    HeldUpdate,
    MergeOffer,
    Nominee,
    Offer,
    Phase,
    Status,
    UpdateInfo,
    Work,
)
from peer.protocol.orders import AdminLog, Order
from peer.protocol.signed_heads import SignedHead
from peer.storage.checkpoints import Manifest
from peer.storage.history import HistoryRow, PageEntry, RoundMetrics
from peer.storage.notes import Loss, Notes, Tally
from peer.sync.state_sync import ChunksRequest, EntryRequest, ManifestRequest
from tests.protocol.samples import CORPUS, STATE, A, B, C, D, digest
from tests.storage.samples import numbers, wire_spec

ADDRESS, OTHER_ADDRESS = (f"/ip4/192.0.2.1/tcp/4001/p2p/{peer}" for peer in (A, B))
BENCH = Suspension(D, 9, 1, 2, "slow")
PLAN = Plan(
    round=7,
    parent=digest("parent"),
    parent_state=STATE,
    owner=A,
    attempt=Attempt(2, B),
    members=(Member(A, 25600, 25, CORPUS), Member(B, 3072, 3, CORPUS)),
    watchers=(C,),
    shards=(Shard(B, 0, 5), Shard(C, 5, 12)),
    cursors=((CORPUS, 41),),
    total_tokens=200_000,
    benched=(BENCH,),
)
COMMIT = Commit(PLAN, digest("gradient"))
OFFER = Offer(Contribution(25600, 25, CORPUS, 43), (C,), D)
STATUS = Status(
    COMMIT.head(STATE),
    Work.DONE,
    Phase.CALLED,
    True,
    True,
    True,
    A,
    Attempt(1, A),
    (B, C),
    OFFER,
    (BENCH,),
    mbps=20.5,
)
FIRST_STATUS = Status(None, Work.STARTED, Phase.FETCHING, False)
HELLO = Hello(1, digest("run"), "0123456789abcdef", (ADDRESS,), (OTHER_ADDRESS,), wire_spec())
MANIFEST = Manifest(wire_spec(), (("matrix", (2, 3)),), COMMIT, STATE, (PLAN.parent[:12], COMMIT.id[:12]))
TALLIED_MANIFEST = replace(
    MANIFEST,
    commit=replace(COMMIT, plan=replace(PLAN, last=True)),
    tally=Tally({A: 150_000, B: 50_000}, {CORPUS: 196}),
    notes=Notes({A: "Ann"}, (Loss(6, PLAN.parent[:12], 2.5),)),
)
LAST_STATUS = replace(
    STATUS,
    head=TALLIED_MANIFEST.commit.head(STATE),
    offer=replace(OFFER, contribution=replace(OFFER.contribution, spent=True)),
)
TIERED_COMMIT = replace(
    COMMIT,
    plan=replace(
        PLAN,
        members=(Member(A, 25600, 25, CORPUS, norm=0x3F80), Member(D, 3072, 3, CORPUS, A, 1, 0x3F00)),
        watchers=(B, C),
        core=(CorePeer(A, 1), CorePeer(B, 4)),
        standby=(C,),
        retries=1,
    ),
)
CORE_STATUS = replace(
    STATUS,
    offer=Offer(
        None, (), None, (HeldUpdate(D, OFFER.contribution, 1, 0x3F00),), (Nominee(C, True, None, 90.0),), 1
    ),
    measured_mbps=940.0,
    transfer_seconds=12.5,
    core=True,
    closing=True,
    edge=EdgeSummary(5, 4, 3, 1, 2, True, True, 30.5),
    swarm_size=40,
)
EDGE_STATUS = replace(FIRST_STATUS, via=A, steady=True)
MERGE = Merge(digest("lost"), ((A, 512), (D, 64)), ((CORPUS, 5),), 1)
MERGE_COMMIT = replace(COMMIT, plan=replace(PLAN, members=(), unread=((CORPUS, D),), waits=True, merge=MERGE))
MERGE_OFFER = MergeOffer(COMMIT.head(STATE), PLAN.parent, digest("gradient"))
MERGING_STATUS = replace(EDGE_STATUS, merging=True, leads_merge=True, merge=MERGE_OFFER)
PROPOSAL = MergeProposal(
    MERGE, ((CORPUS, 41),), ((CORPUS, D),), True, 0.25, LossChange(3.5, (4.0, 2.75, 3.0))
)
UPDATE = UpdateInfo(OFFER.contribution, 7, COMMIT.id, STATE, 9)
OWNER = Key(b"o" * 32)
PUBLIC_PLAN = replace(
    PLAN,
    members=(Member(D, 3072, 3, CORPUS, A, 0, 0x3F00, (9000, 9), 0x3F00, 1024),),
    standings=(Standing(C, -4, 5), Standing(D, 2, 7)),
)
PUBLIC_STATUS = replace(
    STATUS,
    offer=Offer(replace(OFFER.contribution, norm=0x3F80), (), None, points=((D, 2),)),
    edge=EdgeSummary(trusted=3, trusted_done=1),
    signature="5" * 128,
)
PROMOTIONS = AdminLog(digest("run"), OWNER.id).with_order(Order(promote=C, demote=D), OWNER)
CREDENTIAL = issue_for_address(OWNER, digest("run")).credential_for(A)
PUBLIC_HELLO = Hello(
    shown=CREDENTIAL,
    charter=PROMOTIONS,
    seats=((A, B),),
    signed=SignedHead(COMMIT.head(STATE), digest("record"), A, "5" * 128, CREDENTIAL),
)
REQUESTS = (EntryRequest(7, COMMIT.id, STATE), ManifestRequest(COMMIT.id, True), ChunksRequest(3))
PRESENCE = Presence(peer=A, group=digest("run"), addresses=(ADDRESS,))

FIGURES = RoundMetrics(12.5, 10.0, 2.25, 2.75, 2.5, 0.5)
ROWS = [HistoryRow(6, PLAN.parent[:12], 100, (B,)), HistoryRow(7, COMMIT.id[:12], 28672, (A, B), 2, FIGURES)]
PROFILE = PeerProfile("attic", "cuda:0", (ADDRESS,), True)
SAMPLE, MARK = Sample(7, "def ", "main():"), Mark(7, COMMIT.id[:12], STATE)
METRICS_UPDATE = MetricsUpdate(PROFILE, (Measure(7, COMMIT.id[:12], 25600, FIGURES),), (SAMPLE,))
SUMMARY = Summary(
    head=COMMIT.head(STATE),
    rounds=100,
    min_peers=1,
    doing="syncing: averaging",
    head_seconds=11.5,
    marks=(MARK,),
    trend=Trend(2.75, 2.5, 7, 0.5, 2293.76, 12.5, 0.18, 1162.5),
    peers=(
        PeerSummary(A, PROFILE, MARK, "syncing", True, None, None, 2560.0, 2.75),
        PeerSummary(D, PeerProfile(), None, "catching up", False, "slow", 9.0),
    ),
    credits=(ContributorSummary(A, "attic", 150_000), ContributorSummary(B, "", 50_000)),
    samples=(SAMPLE,),
    pages=(PageEntry(6, 7, 3),),
    session="0123456789abcdef",
)

# Two blocks, the second ragged, with both zeros, a denormal and a tie for bf16.
VALUES = np.concatenate([numbers(256, 1), np.array([0.0, -0.0, 1e-40, 1 + 2**-8, -1000], np.float32)])
