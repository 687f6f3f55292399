"""What a script sees of its updates, and of what they leave unsent."""

from contextlib import suppress

import pytest
import torch
from torch import nn

from peer import BadInput, RoundResult
from peer.inner.parameters import ScriptParameters
from tests.runtime.test_library import network, peer, take_step

PLAIN = {"outer_lr": 1, "outer_momentum": 0}


def shared_of(diloco):
    return torch.tensor(diloco._worker.runtime.replica.snapshot.state.weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_script_holds_the_shared_weights_between_rounds_and_loses_nothing_that_was_not_sent(
    tmp_path, dtype
):
    model = nn.ParameterDict({"a": torch.zeros(100, dtype=dtype)})
    first = torch.arange(100) / 64

    def train(rounds, progress):
        with peer(tmp_path, model, inner_steps=2, codec="topk", density=0.01, **PLAIN) as diloco:
            assert torch.equal(model["a"], shared_of(diloco).to(dtype))
            for _ in range(rounds):
                model["a"].data += progress.to(dtype)
                diloco.step()
                torch.testing.assert_close(model["a"].float(), first, rtol=0.02, atol=0)  # the local weights
                diloco.step()
                assert torch.equal(model["a"], shared_of(diloco).to(dtype))
                progress = 0 * progress
        assert torch.equal(model["a"], shared_of(diloco).to(dtype))
        return torch.count_nonzero(model["a"] > 0.1)

    assert train(3, first) == 3  # One value is sent in each round.
    assert train(4, 0 * first) == 7


@pytest.mark.parametrize("codec", ["fp32", "int2", "topk"])
def test_on_round_gets_each_rounds_update_and_mean_while_the_model_holds_the_shared_weights(tmp_path, codec):
    model, seen = network(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def weights():
        return {name: each.detach().clone() for name, each in model.named_parameters()}

    before, options = weights(), {"inner_steps": 3, "codec": codec} | PLAIN
    with peer(
        tmp_path, model, optimizer, on_round=lambda result: seen.append((result, weights())), **options
    ) as diloco:
        for step in range(7):  # The last round is closed by leaving.
            take_step(model, optimizer, step)
            diloco.step(8)
    assert [(result.round, result.tokens) for result, _ in seen] == [
        (round, {diloco.peer_id: tokens}) for round, tokens in [(1, 24), (2, 24), (3, 8)]
    ]
    for result, after in seen:
        assert isinstance(result, RoundResult)
        assert any(each.any() for each in result.mean.values())
        torch.testing.assert_close(result.mean, {name: before[name] - after[name] for name in after})
        torch.testing.assert_close(result.update, result.mean, rtol=0.01, atol=1e-6)
        before = after


def test_an_error_in_on_round_reaches_the_script_and_loses_no_round(tmp_path):
    with (
        pytest.raises(ZeroDivisionError),
        peer(tmp_path, network(), inner_steps=1, on_round=lambda _: 1 / 0) as diloco,
    ):
        diloco.step()
    with peer(tmp_path, network()) as diloco:
        assert diloco.round == 1
    with pytest.raises(BadInput, match="on_round is not callable"):
        peer(tmp_path, network(), on_round=3)


def test_a_ctrl_c_while_the_model_is_rebased_makes_no_step_count_twice(tmp_path, monkeypatch):
    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model, options = (
        nn.ParameterDict({"a": torch.zeros(3)}),
        {"inner_steps": 1, "outer_lr": 0.5, "outer_momentum": 0},
    )
    with suppress(KeyboardInterrupt), peer(tmp_path, model, **options) as diloco:
        monkeypatch.setattr(ScriptParameters, "load_remainder", interrupted)
        model["a"].data += 1
        diloco.step()
    with peer(tmp_path, model, **options) as diloco:
        diloco.step()
    assert (diloco.round, model["a"].tolist()) == (2, [0.5] * 3)
