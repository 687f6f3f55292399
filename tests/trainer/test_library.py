"""The library in this process: what it refuses, and what it keeps across a restart."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from peer import BadInput, DiLoCo, Failure, admin
from peer.report.metrics import read_metrics
from peer.training.local_state import LocalState
from tests.processes.lab import LOOPBACK, REPOSITORY


def network(width=4, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 1)).to(dtype)


def peer(folder, model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    return DiLoCo(model, optimizer, name="club", dir=folder, host_maddrs=LOOPBACK, **options)


def take_step(model, optimizer, step):
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(step)).to(model[0].weight.dtype)

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure)


def test_a_script_that_fails_in_mid_round_resumes_to_the_same_bits(tmp_path):
    def train(folder, steps, fail=False):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        with peer(tmp_path / folder, model, optimizer, inner_steps=3, rounds=4) as diloco:
            for step in steps:
                diloco.step(8, loss=take_step(model, optimizer, step))
            assert not fail
        assert (diloco.round, diloco.finished) == (4, True)
        return model.state_dict()

    with pytest.raises(AssertionError):
        train("stopped", range(5), fail=True)
    resumed, steady = train("stopped", range(5, 99)), train("steady", range(99))
    torch.testing.assert_close(resumed, steady, rtol=0, atol=0)
    assert steady["1.num_batches_tracked"] == 12
    rounds = [e for e in read_metrics(tmp_path / "stopped" / "metrics.jsonl") if e["event"] == "round"]
    assert [(e["tokens"], e["train_loss"] > 0) for e in rounds] == [(24, True)] * 4


def test_a_joiner_is_told_the_first_difference(tmp_path):
    def frozen(value):
        model = network()
        model[2].bias.requires_grad_(False).fill_(value)
        return model

    with peer(tmp_path / "a", frozen(1), inner_steps=7) as founder:
        for model, options, message in [
            (network(5), {}, r"0\.bias is \(5,\) here and \(4,\) there"),
            (frozen(2), {}, "frozen parameters have other values"),
            (frozen(1), {"inner_steps": 8}, "inner_steps: 8 here, 7 in the run"),
        ]:
            with pytest.raises(BadInput, match=message):
                peer(tmp_path / "b", model, initial_peers=founder.addresses, **options).__enter__()


def test_an_invite_run_admits_only_scripts_that_have_an_invitation(tmp_path, capsys):
    with peer(tmp_path / "a", network(), access="invite") as founder:
        assert f"peer.admin --dir {tmp_path / 'a'} invite --name NAME" in capsys.readouterr().err
        with pytest.raises(Failure, match="invit"):
            peer(tmp_path / "b", network(), initial_peers=founder.addresses).__enter__()
        assert admin.main(["--dir", str(tmp_path / "a"), "invite", "--name", "b"]) == 0
        invite = capsys.readouterr().out.strip()
        with peer(tmp_path / "b", network(), initial_peers=founder.addresses, invite=invite):
            assert "joined at round 0" in capsys.readouterr().err


def test_steps_that_nobody_can_share_are_kept_and_reported(tmp_path, capsys):
    model = network()
    before, optimizer = model[0].weight.clone(), torch.optim.SGD(model.parameters(), lr=1)
    with peer(
        tmp_path, model, optimizer, min_peers=2, timeout_seconds=1, grace_seconds=0, quiet=True
    ) as diloco:
        take_step(model, optimizer, 0)
        diloco.step()
    assert capsys.readouterr().err.startswith("note: The last 1 steps could not be shared (waiting: 1 of 2")
    assert torch.equal(model[0].weight, before)
    with pytest.raises(KeyboardInterrupt), diloco:  # noqa: PT012
        assert not torch.equal(model[0].weight, before)
        raise KeyboardInterrupt


def test_a_parameter_that_would_go_unshared_is_refused(tmp_path):
    model = network()
    with pytest.raises(BadInput, match=r"shape \(4, 3\) that the model lacks"):
        peer(tmp_path, model[2], torch.optim.SGD(model.parameters())).__enter__()
    model[0].requires_grad_(False)

    def unfreeze():
        with peer(tmp_path, model, inner_steps=1) as diloco:
            model.requires_grad_()
            diloco.step()

    with pytest.raises(BadInput, match=r"0\.weight was frozen"):
        unfreeze()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (network(), {"inner_step": 5}, "Did you mean 'inner_steps'"),
        (network(), {"inner_steps": 0}, "^inner_steps: 0 is not allowed"),
        (network(), {"initial_peers": ["localhost:1"]}, "^initial_peers: .*/ip4/HOST/tcp/PORT/p2p/ID"),
        (nn.LazyLinear(2), {}, "run one batch"),
        (nn.Linear(2, 2, dtype=torch.cfloat), {}, "complex"),
        (network().requires_grad_(False), {}, "nothing to share"),
    ],
)
def test_bad_input(tmp_path, model, options, message):
    with pytest.raises(BadInput, match=message):
        peer(tmp_path / "folder", model, **options).__enter__()
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (torch.optim.AdamW, torch.bfloat16),
        (torch.optim.Adagrad, torch.float64),
        (torch.optim.LBFGS, torch.float32),
    ],
)
def test_any_optimizers_state_is_kept_and_cleared(kind, dtype):
    def fresh():
        model = network(dtype=dtype)
        optimizer = kind(model.parameters(), lr=0.01)
        return model, optimizer, LocalState(model, [optimizer], pytest.fail)

    model, optimizer, state = fresh()
    take_step(model, optimizer, 0)
    other, its_optimizer, its_state = fresh()
    its_state.restore_moments({name: tensor.clone() for name, tensor in state.moments().items()})
    other.load_state_dict(dict(model.named_parameters()), strict=False)
    take_step(model, optimizer, 1)
    take_step(other, its_optimizer, 1)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    with pytest.raises(ValueError, match="another optimizer's"):
        LocalState(model, [torch.optim.SGD(model.parameters())], pytest.fail).restore_moments(state.moments())
    state.clear_moments()
    torch.testing.assert_close(state.moments(), fresh()[2].moments(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_library_loads_late_and_leaves_transformers_alone():
    script = """
import os, sys, peer
assert "torch" not in sys.modules
from peer import DiLoCo
assert "transformers" not in sys.modules and "USE_HUB_KERNELS" not in os.environ
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=REPOSITORY, env={})
