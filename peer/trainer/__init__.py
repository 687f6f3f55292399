"""A peer's life: find the run, train, sync, checkpoint and leave."""
