"""A packed chat is learnt and judged as it would be alone, in every kind of architecture."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, from_wire, to_wire
from peer.data.conversations import conversation
from peer.data.packing import SequencePacker, unpack
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.inner.loop import InnerLoop
from peer.model.build import build_model
from peer.model.forward import check_trainable, model_inputs
from peer.runtime.launch import complete, disagreement
from tests.data.test_chats import chat

CPU, SEQ_LEN = torch.device("cpu"), 96
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = SIZES | {"num_attention_heads": 2}
GROUPED = HEADS | {"num_key_value_heads": 1, "intermediate_size": 16}
MODELS = {
    "llama": ("masked", GROUPED),
    "gpt2": ("masked", HEADS | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "qwen2": ("masked", GROUPED),
    "mistral": ("masked", GROUPED | {"sliding_window": 12}),
    "mamba": ("padded", SIZES | {"state_size": 2}),  # recurrent
    # Its attention is masked, and its convolution reaches just two tokens back.
    "lfm2": ("padded", GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "bloom": ("padded", HEADS),  # It ignores position_ids.
}
CHATS = [chat("Hi", "Yo"), chat("1?", "One.", "2?", "Two."), chat("Who?", "Me."), chat("And?", "So on.")]


def asked(kind, **data):
    model, inner = {"config": {"model_type": kind, **MODELS[kind][1]}}, {"batch_size": 4, "clip_norm": 1e9}
    return RunSpec(model=model, data={"seq_len": SEQ_LEN, **data}, inner=inner)


def found(kind, **data):
    return from_wire(to_wire(complete(asked(kind, **data), own_data=False)[0]))


@pytest.fixture(scope="module")
def laid_out():
    tokenizer = Tokenizer(None)

    def lay_out(chats, packing):
        rows = SequencePacker(tokenizer, SEQ_LEN, packing).lay_out([conversation(each, "") for each in chats])
        return np.concatenate(list(rows)).reshape(-1, SEQ_LEN).astype(np.int64)

    return lay_out


@pytest.fixture
def compare(laid_out):
    def compare(spec, device=CPU, **flags):
        """How far the evaluation, the loss and the gradient are from plain transformers' on single chats."""
        plain, model = (build_model(spec.model.config, 0) for _ in range(2))
        alone = [unpack(laid_out([each], None)[0]) for each in CHATS]
        total, expected = sum(learnt.sum() for _, learnt, _ in alone), 0
        for ids, learnt, _ in alone:
            inputs, labels = torch.tensor(np.array([[ids], [np.where(learnt, ids, -100)]]))
            expected += plain(input_ids=inputs, labels=labels, use_cache=False).loss * learnt.sum() / total
        expected.backward()

        loop = InnerLoop(model, spec, device, MachineSettings(precision="fp32", **flags), pytest.fail)
        gradients, batch = {}, laid_out(CHATS, spec.data.packing)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda each: gradients.update({each: each.grad}))
        evaluated, loss = loop.evaluate(batch), loop.step(batch, 0, 0.0, bool).item()
        ours = parameters_to_vector(map(gradients.get, model.parameters())).cpu()
        theirs = parameters_to_vector(each.grad for each in plain.parameters())
        error = (ours - theirs).norm() / theirs.norm()
        return abs(evaluated - expected.item()), abs(loss - expected.item()), error.item()

    return compare


@pytest.mark.parametrize("kind", MODELS)
def test_a_packed_chats_loss_and_gradient_are_those_that_it_has_alone(compare, laid_out, kind, device):
    spec = found(kind)
    assert spec.data.packing == MODELS[kind][0]
    assert len(laid_out(CHATS, spec.data.packing)) == {"masked": 2, "padded": 4}[spec.data.packing]
    assert max(compare(spec, device)) < 1e-4
    assert max(compare(spec, device, gradient_checkpointing=True, micro_batch_size=1)) < 1e-4


def test_joined_chats_are_not_learnt_as_they_are_alone(compare):
    assert min(compare(found("llama", packing="joined"))) > 1e-3


def test_compiling_keeps_chats_apart(compare, device, monkeypatch):
    torch.compiler.reset()
    if device == CPU:  # The real compiler takes a minute there.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    assert max(compare(found("llama"), device, compile=True)) < 1e-4


def test_positions_restart_after_each_chat_and_not_after_each_turn(laid_out):
    inputs, _ = model_inputs(torch.tensor(laid_out(CHATS[:2], "masked")), boundaries=True)
    assert inputs["position_ids"].tolist() == [[*range(23), *range(50), *range(23)]]


def test_nobody_trains_on_masks_that_the_model_would_ignore():
    with pytest.raises(BadInput, match=r"a bloom model can't mask.*Remove the key"):
        found("bloom", packing="masked")
    wire = to_wire(found("bloom"))
    wire["data"]["packing"] = "masked"  # as a founder whose transformers can would have it
    with pytest.raises(Failure, match="its model lets them mix"):
        check_trainable(from_wire(wire), 257, CPU)


def test_a_run_that_was_founded_without_the_key_agrees_with_its_command_and_no_other_packing():
    wire = to_wire(found("llama"))
    assert disagreement(asked("llama"), from_wire(wire), own_data=False) == []
    del wire["data"]["packing"]
    earlier = from_wire(wire)
    assert to_wire(earlier) == wire
    assert disagreement(asked("llama"), earlier, own_data=False) == []
    assert (
        "data.packing"
        in disagreement(load_spec(earlier, ["data.packing=masked"]), earlier, own_data=False)[0]
    )
