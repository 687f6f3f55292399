"""When a process counts as an island's rank, and which flags it then refuses."""

import pytest

from peer.config.machine import MachineSettings, TorchrunLaunch, torchrun_launch
from peer.errors import BadInput


def test_only_several_ranks_of_torchrun_are_an_island(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert torchrun_launch(MachineSettings()) is None
    with pytest.raises(BadInput, match="torchrun --nproc-per-node"):
        torchrun_launch(MachineSettings(shard=True))

    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert torchrun_launch(MachineSettings(shard=True)) == TorchrunLaunch(4, 1, 2)
    for keys, message in [
        ({"when_idle": True}, "--when-idle is for"),
        ({"device": "cuda:1"}, "cannot share"),
    ]:
        with pytest.raises(BadInput, match=message):
            torchrun_launch(MachineSettings(**keys))

    monkeypatch.setenv("WORLD_SIZE", "1")
    assert torchrun_launch(MachineSettings(shard=True)) is None
