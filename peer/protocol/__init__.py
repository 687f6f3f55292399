"""The rules by which peers agree on each round. Nothing here touches a socket, a disk, a clock or a tensor.

Start with commit.py, which explains the terms. Then read on in this order:

    messages.py      what peers tell each other
    actions.py       what the state machine asks its caller to do
    machine.py       the state machine: whether to catch up, to settle a dispute or to play the round
    tiers.py         who is in the core, and which links each peer keeps
    round.py         a core peer's round, and what happens when a reducer, a sender or the leader dies in it
    work.py          our own update, and how an edge peer uploads it
    collector.py     the uploads that a core peer holds, and how long it waits for them
    planning.py      how a leader picks members and reducers, and who is suspended
    verdicts.py      which updates are rejected
    limits.py        how claims are capped and updates are clipped
    standings.py     how a volunteer in a public run becomes proven
    peers.py         who is connected, and whom to download from
    orders.py        how a run's owner changes its rules, bans a peer or rolls it back
    invitations.py   how a peer proves that it was invited
    signed_heads.py  how a volunteer proves that an invited peer held its head
"""
