"""A round over the network: the all-reduce, and catching up with the others' state."""
