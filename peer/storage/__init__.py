"""What a peer keeps on disk.

    replica.py       this peer's copy of the shared state; decides when a checkpoint is written
    checkpoints.py   writes, reads and prunes checkpoints, and the log of the rounds between them
    folder.py        the peer's folder: its lock, its run, its saved settings, orders and invitation
    notes.py         contributors' names and totals, and validation losses
    history.py       the measurements of each round
    files.py         atomic writes, and the layout that all large files share

These checkpoints hold what all peers share. The inner optimizer's state is each peer's own, and is saved by
runtime/checkpointer.py.
"""
