"""The library in this process: what it refuses, and what it keeps across a restart."""

import errno
import gc
import inspect
import os
import re
import signal
import subprocess
import sys
import weakref
from contextlib import nullcontext, suppress

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from peer import BadInput, DiLoCo, Failure, admin, export
from peer.inner.script import ScriptState, UnwrappedModel
from peer.outer.codecs import Int8
from peer.protocol.planning import explain_suspension
from peer.report.metrics import read_metrics
from peer.runtime.checkpointer import LocalStore
from peer.storage.checkpoints import CheckpointStore
from peer.storage.folder import PeerFolder
from peer.sync.allreduce import AllReduce
from tests.processes.lab import LOOPBACK, REPOSITORY, until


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


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [(torch.optim.SGD, {}, "SGD where it had Adam."), (torch.optim.Adam, {"amsgrad": True}, "or options.")],
)
def test_another_optimizer_keeps_the_saved_round(tmp_path, capsys, kind, options, reason):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with suppress(KeyboardInterrupt), peer(tmp_path, model, optimizer) as diloco:
        diloco.step(5, loss=take_step(model, optimizer, 0))
        raise KeyboardInterrupt
    again = network()
    optimizer = kind(again.parameters(), **options)
    with peer(tmp_path, again, optimizer) as diloco:
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        diloco.step(2, loss=take_step(again, optimizer, 1))
    assert [e["tokens"] for e in read_metrics(tmp_path / "metrics.jsonl") if e["event"] == "round"] == [7]
    said = capsys.readouterr().err
    assert reason in said
    assert "damaged" not in said


def test_a_scripts_own_signal_handlers_are_left_alone(tmp_path):
    before = signal.signal(signal.SIGTERM, print), signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with peer(tmp_path, network()):
            assert signal.getsignal(signal.SIGTERM) is print
            assert callable(signal.getsignal(signal.SIGHUP))
        assert [*map(signal.getsignal, (signal.SIGTERM, signal.SIGHUP))] == [print, signal.SIG_DFL]
    finally:
        signal.signal(signal.SIGTERM, before[0])
        signal.signal(signal.SIGHUP, before[1])


def test_a_channels_last_model_keeps_its_layout_and_resumes_a_fused_optimizer(tmp_path):
    def fresh():
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), lr=0.1, fused=True)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 75).reshape(1, 3, 5, 5)).square().mean().backward()
        optimizer.step()

    alone = fresh()
    for _ in range(2):
        train(*alone)
        model, optimizer = fresh()
        with suppress(KeyboardInterrupt), peer(tmp_path, model, optimizer) as diloco:
            train(model, optimizer)
            diloco.step()
            raise KeyboardInterrupt
        torch.testing.assert_close(model.weight, alone[0].weight, rtol=0, atol=0, check_stride=True)


def test_outer_steps_too_small_for_bf16_add_up_and_the_export_has_them(tmp_path):
    model = nn.ParameterDict({"a": torch.zeros(3), "b": torch.ones(2, 2).bfloat16(), "c": torch.tensor(0.1)})
    options = {"inner_steps": 1, "rounds": 6, "codec": "fp32", "outer_lr": 0.25, "outer_momentum": 0}
    with peer(tmp_path / "a", model, **options) as diloco:
        for step in range(6):
            model["b"].data += 2**-7 * (step % 2)  # the least that bf16 can add to 1
            diloco.step(loss=0)
    assert model["b"].unique().tolist() == [1 + 2**-7]
    for _ in range(2):  # The second replaces the first.
        assert export.main(["--dir", str(tmp_path / "a"), "--out", str(tmp_path / "out")]) == 0
    expected = {"a": torch.zeros(3), "b": torch.full((2, 2), 1 + 3 * 2**-9), "c": torch.tensor(0.1)}
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected, rtol=0, atol=0)
    assert export.main(["--dir", str(tmp_path / "a"), "--out", str(tmp_path / "out"), "--dtype=bf16"]) == 0
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["c"], expected["c"].bfloat16())


def test_a_script_that_stops_at_a_nan_does_not_resume_it(tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with suppress(FloatingPointError), peer(tmp_path, model, optimizer) as diloco:
        model[0].bias.data += torch.nan
        take_step(model, optimizer, 0)
        diloco.step()
        raise FloatingPointError
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with peer(tmp_path, model, optimizer):
        take_step(model, optimizer, 0)
        assert all(each.isfinite().all() for each in model.state_dict().values())


@pytest.mark.parametrize(("spoilt", "kept"), [("cache", True), ("1.running_mean", False)])
def test_only_a_new_nan_in_a_saved_buffer_resets_the_optimizer(tmp_path, spoilt, kept):
    model = network()
    model.register_buffer("best", torch.tensor(torch.nan))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    with peer(tmp_path, model, optimizer):
        take_step(model, optimizer, 0)
        model.get_buffer(spoilt).fill_(torch.nan)
    assert bool(model[1].num_batches_tracked) == bool(optimizer.state) == kept


def test_a_loop_that_catches_every_error_still_ends_with_the_run_or_its_failure(tmp_path):
    def train(folder, model, change):
        with peer(tmp_path / folder, model, inner_steps=1, rounds=2) as diloco:
            for step in range(9):
                with suppress(Exception):
                    change(step)
                    diloco.step()
        return step

    model = network()
    assert train("a", model, lambda _: None) == 1
    model[0].requires_grad_(False)
    with pytest.raises(BadInput, match=r"0\.weight was frozen"):
        train("b", model, lambda step: model[0].requires_grad_(step == 0))


def test_batches_end_with_the_run_and_the_rest_of_the_block_has_the_shared_weights(tmp_path, capsys):
    def train():
        model, loader, taken = network(), range(3), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with peer(tmp_path, model, optimizer, inner_steps=2, rounds=2, outer_lr=0.5) as diloco:
            for _ in range(4):
                for batch in diloco.batches(loader):
                    taken.append(batch)
                    diloco.step(loss=take_step(model, optimizer, batch))
            diloco.step(loss=take_step(model, optimizer, 9))  # as for gradients that are left over
            inside = model[0].weight.clone()
        assert torch.equal(inside, model[0].weight)
        return taken

    assert [train(), train()] == [[0, 1, 2, 0], []]
    assert "skipped" not in capsys.readouterr().err


def test_a_loop_without_batches_is_told_where_its_block_was_left(tmp_path, capsys):
    with peer(tmp_path, network(), inner_steps=1, rounds=1, quiet=True) as diloco:
        line = inspect.currentframe().f_lineno + 1
        diloco.step()
        pytest.fail("The run is over.")
    assert re.search(rf"line {line} of test_library\.py .* skipped.*diloco\.batches", capsys.readouterr().err)


def test_a_script_that_catches_ctrl_c_gets_past_the_block_with_its_steps_saved(tmp_path):
    model = network()
    with peer(tmp_path, model, min_peers=2) as diloco:
        diloco.step(loss=torch.inf)  # as in a step that a GradScaler skipped
        os.kill(diloco._worker.runtime.node._p2p._child.pid, signal.SIGKILL)  # Ctrl-C ends the daemon too.
    assert LocalStore(PeerFolder(tmp_path)).load().unfinished[0].steps == 1


def test_the_owners_scale_is_applied_on_top_of_a_scheduler(tmp_path, capsys):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def moved():
        model.weight.data.zero_()
        model.weight.grad = -torch.ones(1, 1)
        optimizer.step()
        scheduler.step()
        return model.weight.item()

    bypassed = torch.optim.Adam(model.parameters())  # as a wrapper is, whose own step() nobody calls
    with peer(tmp_path, model, [optimizer, bypassed], inner_steps=1) as diloco:
        assert admin.main(["--dir", str(tmp_path), "set", "inner.lr_scale=0.25"]) == 0
        assert "1 peer took it" in capsys.readouterr().out
        while diloco.lr_scale == 1:
            diloco.step()
        for _ in range(3):  # rounds that a gradient scaler skips
            diloco.step()
        assert [moved(), moved()] == [1 / 4, 1 / 8]
        for _ in range(50):
            diloco.step()
    assert moved() == 1 / 4
    assert re.findall(r"(\w+)\.step\(\) was not called", capsys.readouterr().err) == ["Adam"]


def test_a_wrapper_around_a_layer_changes_no_name():
    model = network()
    names = list(model.state_dict())
    unwrapped = UnwrappedModel(nn.DataParallel(model))
    model[0], model[1] = checkpoint_wrapper(model[0]), torch.compile(model[1], backend="eager")
    assert list(unwrapped.state_dict()) == names
    assert {*dict(unwrapped.named_parameters()), *dict(unwrapped.named_buffers())} == set(names)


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


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_script_fails_if_a_full_disk_loses_its_newest_round(tmp_path, monkeypatch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    diloco = peer(tmp_path, model, optimizer)
    with pytest.raises(Failure, match="the newest rounds could not be saved"), diloco:  # noqa: PT012
        monkeypatch.setattr(CheckpointStore, "append", full)
        monkeypatch.setattr(CheckpointStore, "write_checkpoint", full)
        take_step(model, optimizer, 0)
        diloco.step()
    assert diloco.round == 1


@pytest.mark.parametrize("min_peers", [1, 2])
def test_a_script_that_cannot_save_its_own_state_fails_only_if_steps_are_lost(
    tmp_path, monkeypatch, min_peers
):
    monkeypatch.setattr(LocalStore, "save", full)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    diloco = peer(tmp_path, model, optimizer, min_peers=min_peers, timeout_seconds=1, grace_seconds=0)
    outcome = pytest.raises(Failure, match="could not be saved") if min_peers == 2 else nullcontext()
    with outcome, diloco:
        take_step(model, optimizer, 0)
        diloco.step()
    assert diloco.round == (min_peers == 1)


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
        return model, optimizer, ScriptState(model, [optimizer], pytest.fail)

    model, optimizer, state = fresh()
    take_step(model, optimizer, 0)
    other, its_optimizer, its_state = fresh()
    its_state.load_state_dict({name: tensor.clone() for name, tensor in state.state_dict().items()})
    other.load_state_dict(dict(model.named_parameters()), strict=False)
    take_step(model, optimizer, 1)
    take_step(other, its_optimizer, 1)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    with pytest.raises(ValueError, match=f"has SGD where it had {kind.__name__}$"):
        ScriptState(model, [torch.optim.SGD(model.parameters())], pytest.fail).load_state_dict(
            state.state_dict()
        )
    state.reset_state()
    torch.testing.assert_close(state.state_dict(), fresh()[2].state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_library_loads_late_and_leaves_transformers_alone():
    script = """
import os, sys, peer
assert "torch" not in sys.modules
from peer import DiLoCo
assert "transformers" not in sys.modules and "USE_HUB_KERNELS" not in os.environ
assert sys.platform != "linux" or sys.modules["torch"].multiprocessing.get_sharing_strategy() != "file_system"
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=REPOSITORY, env={})


def test_a_rounds_update_and_mean_are_freed_without_the_garbage_collector(tmp_path, monkeypatch):
    """It counts objects and not bytes, so those of many rounds could pile up before it ran."""
    alive, start = weakref.WeakSet(), AllReduce.__init__
    monkeypatch.setattr(AllReduce, "__init__", lambda self, *args: alive.add(self) or start(self, *args))
    gc.disable()
    try:
        with peer(tmp_path, network(), inner_steps=1) as diloco:
            for _ in range(6):
                diloco.step()
            assert diloco.round == 6
            assert len(alive) <= 1
    finally:
        gc.enable()


def test_a_script_is_told_of_its_own_options_and_a_command_of_its_flags(tmp_path):
    with peer(tmp_path, network()):
        with pytest.raises(BadInput, match=r"give another dir$"):
            peer(tmp_path, network()).__enter__()
        assert "call step() at least every timeout_seconds" in explain_suspension("unresponsive")
    assert "--micro-batch-size" in explain_suspension("unresponsive")


def test_a_round_is_still_shared_if_the_script_catches_a_ctrl_c_that_came_as_it_was_encoded(
    tmp_path, monkeypatch
):
    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with peer(tmp_path, network(), inner_steps=1) as diloco:
        monkeypatch.setattr(Int8, "encode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            diloco.step()
        until(lambda: diloco._worker.runtime.replica.snapshot.commit.round, "the round")
    assert diloco.round == 1
