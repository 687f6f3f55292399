"""The commit chain and the round's state machine. No I/O, clock or torch: see docs/protocol.md."""
