"""Scripts that repeat each other's work, and the position that their schedules share."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from torch import nn

from peer import BadInput
from peer.inner.parameters import ScriptParameters
from peer.inner.script import STEPS, WorkDigest
from peer.protocol.messages import Contribution
from peer.runtime.api import ScriptHooks
from peer.runtime.peer import NO_CORPUS
from tests.runtime.test_library import network, peer, take_step


def test_a_late_peer_with_the_same_batches_stops_and_one_with_its_own_takes_up_the_position(tmp_path):
    def train(diloco, model, first, tokens=1):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in diloco.batches(range(99)):
            diloco.step(tokens, loss=take_step(model, optimizer, first + step))
        return diloco.position

    def newcomer(folder, model):
        return peer(tmp_path / folder, model, initial_peers=founder.addresses)

    model, twin, other = network(), network(), network()
    options = {"inner_steps": STEPS + 1, "rounds": 4, "grace_seconds": 3600}
    with ThreadPoolExecutor() as pool, peer(tmp_path / "a", model, **options) as founder:
        for step in range(STEPS + 1):
            founder.step(loss=take_step(model, torch.optim.SGD(model.parameters()), step))
        with newcomer("c", other) as third:
            assert third.position == founder.position == STEPS + 1
            with pytest.raises(BadInput, match=f"same batches.*{founder.peer_id}.*diloco.seed"):  # noqa: PT012, SIM117
                with newcomer("b", twin) as second:
                    while min(each._worker.runtime.sync.peers for each in (founder, second, third)) < 3:
                        time.sleep(0.01)
                    ends = [pool.submit(train, founder, model, 9), pool.submit(train, third, other, 500, 9)]
                    train(second, twin, 0)
            assert [each.result() for each in ends] == [4 * (STEPS + 1)] * 2


def digest(forward, rate=lambda _: 0.1, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Linear(2, 1))
    with closing(WorkDigest(model, ScriptParameters(model, []))) as work:
        for step in range(2 * STEPS):
            work.before_step()
            pickle.loads(pickle.dumps(copy.deepcopy(model._forward_pre_hooks)))
            optimizer = torch.optim.SGD(model.parameters(), rate(step))
            optimizer.zero_grad()
            forward(model, torch.full((2,), float(step))).square().sum().backward()
            optimizer.step()
            work.after_step()
        assert not model._forward_pre_hooks
    return work.value


@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda model, x, own: model(x + own), id="inputs"),
        pytest.param(lambda model, x, own: model(input=x.add(own)[None].expand(3, 2)), id="keywords"),
        pytest.param(lambda model, x, own: model(torch.ones(2)) - own, id="constant inputs"),
        pytest.param(lambda model, x, own: model.forward(x + own), id="never called"),
        pytest.param(lambda model, x, own: torch.vmap(model)(x[None] + own), id="unreadable"),
    ],
)
def test_the_digest_is_equal_for_equal_work_only(forward):
    first, same, other = (digest(lambda *args, own=own: forward(*args, own)) for own in (1, 1, 2))
    assert None is not first == same != other


def test_steps_that_change_nothing_are_not_taken_for_equal_work():
    def forward(model, x):
        return model.forward(x)

    assert digest(forward, lambda _: 0) is None
    assert digest(forward, lambda step: 0.01 * (step >= STEPS))


def test_evaluation_is_not_part_of_the_digest():
    def evaluating(model, x):
        with torch.no_grad():
            model(x + 1)
        return model(x)

    assert digest(evaluating) == digest(lambda model, x: model(x))


def test_a_model_that_is_compiled_whole_still_compiles():
    assert digest(lambda model, x: torch.compile(lambda: model(x), backend="eager", fullgraph=True)())


def test_the_position_counts_the_steps_taken_even_where_commits_did_not_record_it(tmp_path, monkeypatch):
    def train(steps):
        with peer(tmp_path, network(), round_seconds=3600) as diloco:
            positions = [diloco.position]
            for _ in range(steps):
                diloco.step(7)
                positions.append(diloco.position)
        return [*positions, diloco.position]

    with monkeypatch.context() as patch:
        patch.setattr(ScriptHooks, "contribution", lambda _, *work: Contribution(*work[:2], NO_CORPUS, 0))
        assert train(3) == [0, 1, 2, 3, 3]
    assert train(2) == [3, 4, 5, 5]
