"""Peer-to-peer DiLoCo training. The commands are the interface; every module is internal."""
