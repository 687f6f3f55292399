"""The rules by which peers agree on each round. Nothing here touches a socket, a disk, a clock or a tensor.

Start with commit.py, which explains the terms. Then read on in this order:

    messages.py      what peers tell each other
    actions.py       what the state machine asks its caller to do
    machine.py       the state machine: whether to catch up, to settle a dispute or to play the round
    round.py         one round, and what happens when a reducer, a member or the leader dies in it
    planning.py      how a leader picks members and reducers, and who is suspended
    peers.py         who is connected, and who is a candidate for a round
    orders.py        how a run's owner changes its rules, bans a peer or rolls it back
    invitations.py   how a peer proves that it was invited
"""
