"""The inner loop against plain AdamW, and what survives an interruption or a restart."""

import re
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils import parameters_to_vector

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.inner.loop import DeterministicPass, InnerLoop
from peer.inner.optimizer import learning_rate
from peer.model import device as memory

CPU = torch.device("cpu")
NO_DROPOUT = {"llama": {}, "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}}
BATCHES = np.random.default_rng(0).integers(97, 105, (12, 5, 16))
SPEC = RunSpec(
    model={"config": {"model_type": "llama"}},
    rounds=3,
    data={"seq_len": 16},
    inner={"steps": 4, "batch_size": 5, "lr": 0.01, "warmup_steps": 2, "clip_norm": 0.5},
)


def never():
    return False


def spec_with(**inner):
    return SPEC.model_copy(update={"inner": SPEC.inner.model_copy(update=inner)})


def plain_adamw(model, weight_decay, betas, but=()):
    own = {name: each for name, each in model.named_parameters() if name not in but}
    undecayed = [own.pop(name) for name in list(own) if re.search("norm|ln_|bias", name)]
    groups = [{"params": list(own.values())}, {"params": undecayed, "weight_decay": 0}]
    return torch.optim.AdamW(groups, weight_decay=weight_decay, betas=betas)


def loop_of(model, device=CPU, micro_batch_size=None, bf16=False, notify=pytest.fail, spec=SPEC, **flags):
    settings = MachineSettings(
        micro_batch_size=micro_batch_size, precision="bf16" if bf16 else "fp32", **flags
    )
    return InnerLoop(model, spec, device, settings, notify)


def train(loop, steps):
    return [loop.step(BATCHES[step], step // 4, step % 4 / 4, never).item() for step in steps]


def weights(model):
    return parameters_to_vector(model.parameters()).detach().cpu()


def copied(state):
    return {name: tensor.clone() for name, tensor in state.items()}


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 2, 99])
def test_steps_are_plain_adamw_however_the_batch_is_split(make_model, base, device, micro_batch_size):
    plain, model = (make_model(base, **NO_DROPOUT[base]).to(device) for _ in range(2))
    optimizer = plain_adamw(plain, 0.1, (0.8, 0.9))
    expected = []
    for step, batch in enumerate(torch.tensor(BATCHES[:6], device=device)):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(SPEC.inner, 3, step // 4, step % 4 / 4)
        loss = plain(input_ids=batch, labels=batch).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    loop = loop_of(model, device, micro_batch_size, spec=spec_with(betas=(0.8, 0.9)))
    assert train(loop, range(6)) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights(model), weights(plain), rtol=0, atol=1e-4)
    assert loop.tokens_per_step == 80


def test_an_interrupted_step_leaves_no_trace(make_model, base, device):
    model, undisturbed = make_model(base), make_model(base)
    loop = loop_of(model, device, 2)
    train(loop, [0])
    before, state = weights(model), copied(loop.state_dict())
    assert loop.step(BATCHES[9], 0, 0.25, iter([False, False, True]).__next__) is None
    assert torch.equal(weights(model), before)
    assert same(loop.state_dict(), state)
    train(loop, [1])
    train(loop_of(undisturbed, device, 2), [0, 1])
    assert torch.equal(weights(model), weights(undisturbed))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("first", [0, 4], ids=["founder", "newcomer"])
def test_a_restart_reaches_the_same_bits_dropout_included(make_model, base, device, bf16, first):
    model, restarted = make_model(base), make_model(base, seed=1)
    loop, resumed = loop_of(model, device, bf16=bf16), loop_of(restarted, device, bf16=bf16)
    train(loop, range(first, first + 2))
    saved = safetensors.torch.save(loop.state_dict())
    restarted.load_state_dict(model.state_dict())
    train(loop, range(first + 2, first + 5))

    resumed.load_state_dict(safetensors.torch.load(saved))
    resumed.evaluate(BATCHES[0])
    torch.rand(3)
    train(resumed, range(first + 2, first + 5))
    assert torch.equal(weights(model), weights(restarted))


def test_cuda_repeats_itself_at_a_size_where_its_kernels_race(make_model):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    batch = np.random.default_rng(0).integers(0, 257, (5, 1024))
    for bf16 in (False, True):
        models = [make_model(hidden_size=128, max_position_embeddings=1024) for _ in range(2)]
        for model in models:
            loop = loop_of(model, torch.device("cuda"), bf16=bf16)
            for step in range(4):
                loop.step(batch, 0, step / 4, never)
        assert torch.equal(*map(weights, models))


def test_each_step_draws_new_dropout_masks(make_model):
    model, masks = make_model("gpt2"), []
    model.transformer.drop.register_forward_hook(lambda module, args, output: masks.append(output == 0))
    train(loop_of(model), [0, 0])
    assert not torch.equal(*masks)


def test_bf16_computes_in_bf16_and_learns_in_fp32(make_model, device):
    model, seen = make_model(), set()
    model.lm_head.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    losses = train(loop_of(model, device, bf16=True), range(12))
    assert (seen, weights(model).dtype) == ({torch.bfloat16}, torch.float32)
    assert losses[-1] < losses[0] - 0.5


def test_a_fresh_optimizer_after_round_0_adds_a_warm_up(make_model, monkeypatch):
    rates = []

    def record(self, real=torch.optim.AdamW.step):
        rates.append(self.param_groups[0]["lr"])
        real(self)

    loop = loop_of(make_model())
    monkeypatch.setattr(torch.optim.AdamW, "step", record)
    train(loop, [3, 4])
    loop.reset_state()
    assert loop.state_dict() == {}
    train(loop, [4] * 11)
    late, full = learning_rate(SPEC.inner, 3, 0, 0.75), learning_rate(SPEC.inner, 3, 1, 0)
    assert rates == pytest.approx([late, full, *(full * n / 10 for n in range(1, 11)), full])
    assert loop.state_dict()["step/lm_head.weight"] == 11


def test_optimizer_state_that_does_not_fit_changes_nothing(make_model):
    loop, wider = loop_of(make_model()), loop_of(make_model(hidden_size=32))
    train(loop, [0]), train(wider, [0])
    good = copied(loop.state_dict())
    broken = good | {"exp_avg/lm_head.weight": good["exp_avg/lm_head.weight"] * torch.nan}
    for bad in (wider.state_dict(), dict(list(good.items())[:-1]), good | {"extra": torch.ones(1)}, broken):
        with pytest.raises(ValueError, match="optimizer state"):
            loop.load_state_dict(bad)
        assert same(loop.state_dict(), good)
    loop.load_state_dict({})
    assert loop.state_dict() == {}


def test_a_parameter_without_gradients_does_not_spoil_the_optimizer_state(make_model):
    model = make_model()
    model.unused = torch.nn.Parameter(torch.ones(3))
    loop = loop_of(model)
    train(loop, [0])
    state = loop.state_dict()
    keys, names = ("step", "exp_avg", "exp_avg_sq"), dict(model.named_parameters())
    assert state.keys() == {"progress", *(f"{key}/{name}" for key in keys for name in names)}
    assert [state[f"{key}/unused"].tolist() for key in keys] == [0, [0, 0, 0], [0, 0, 0]]
    loop.load_state_dict(state)
    assert train(loop, [1])[0] > 0


def muon_and_adamw(parameters, inner, **_):
    matrices = {name: each for name, each in parameters.items() if each.ndim == 2 and "layers" in name}
    others = [each for name, each in parameters.items() if name not in matrices]
    return [torch.optim.Muon(matrices.values(), lr=3 * inner.lr), torch.optim.AdamW(others, lr=inner.lr)]


def test_muon_and_adamw_save_and_resume_exactly(make_model, device):
    adamw_only = loop_of(make_model(), device)
    train(adamw_only, [0])
    model, restarted, spec = make_model(), make_model(seed=1), spec_with(optimizer="muon")
    loop, resumed = loop_of(model, device, spec=spec), loop_of(restarted, device, spec=spec)
    train(loop, range(2))
    saved = safetensors.torch.load(safetensors.torch.save(loop.state_dict()))
    restarted.load_state_dict(model.state_dict())
    train(loop, range(2, 5))

    for name, keys in [("up_proj", {"momentum_buffer"}), ("lm_head", {"step", "exp_avg", "exp_avg_sq"})]:
        assert {each.partition("/")[0] for each in saved if name in each} == keys
    with pytest.raises(ValueError, match="optimizer state"):
        resumed.load_state_dict(adamw_only.state_dict())
    resumed.load_state_dict(saved)
    train(resumed, range(2, 5))
    assert torch.equal(weights(model), weights(restarted))
    assert same(loop.state_dict(), resumed.state_dict())


def test_the_schedule_scales_each_optimizers_own_base_rate(make_model, monkeypatch):
    monkeypatch.setattr("peer.inner.optimizer.build_optimizers", muon_and_adamw)
    loop = loop_of(make_model())
    for fraction in (0.0, 0.25, 0.75):
        loop.step(BATCHES[0], 0, fraction, never, lr_scale=0.5)
        muon, adamw = (group["lr"] for group in loop._optimizer.param_groups)
        assert adamw == 0.5 * learning_rate(SPEC.inner, 3, 0, fraction)
        assert muon == pytest.approx(3 * adamw)
        loop.load_state_dict(loop.state_dict())


def test_evaluation_is_the_next_token_loss_without_dropout_or_extras(make_model, device):
    experts = {"num_local_experts": 2, "num_key_value_heads": 2, "router_aux_loss_coef": 1.0}
    for model in (make_model("gpt2"), make_model(model_type="mixtral", output_router_logits=True, **experts)):
        loop = loop_of(model, device, 2)
        train(loop, range(4))
        state = torch.get_rng_state()
        loss = loop.evaluate(BATCHES[0])
        assert model.training
        assert torch.equal(state, torch.get_rng_state())
        tokens = torch.tensor(BATCHES[0], device=device)
        odds = model.eval()(input_ids=tokens).logits.log_softmax(-1)[:, :-1].gather(2, tokens[:, 1:, None])
        assert loss == pytest.approx(-odds.mean().item(), rel=1e-5)


def with_room_for(sequences, model, device):
    """Fails in the backward pass, when some of the gradients are already there."""

    def backward(gradient):
        if len(gradient) > sequences:
            torch.empty(2**50, device=device)

    def forward(module, args, output):
        output.register_hook(backward) if output.requires_grad else backward(output)

    model.get_input_embeddings().register_forward_hook(forward)
    return model


def test_the_micro_batch_shrinks_when_memory_runs_out_and_the_step_stays(make_model, device):
    cramped, roomy, notices = with_room_for(2, make_model(), device), make_model(), []
    loop = loop_of(cramped, device, notify=notices.append)
    assert train(loop, range(3)) == train(loop_of(roomy, device, 2), range(3))
    assert torch.equal(weights(cramped), weights(roomy))
    (notice,) = notices
    assert "2 sequences at a time" in notice.message
    fresh = loop_of(cramped, device, notify=notices.append)
    assert fresh.evaluate(BATCHES[0]) == loop.evaluate(BATCHES[0])


def test_no_room_for_one_sequence_is_an_error_once_checkpointing_has_been_tried(make_model, device):
    model = with_room_for(0, make_model(), device)
    with pytest.raises(Failure, match="no room for even one sequence"):
        train(loop_of(model, device), [0])
    assert model.is_gradient_checkpointing


def test_checkpointing_begins_by_itself_when_cublas_has_no_memory_left(make_model, device):
    model, roomy, notices = make_model(), make_model(), []

    def refuse(*_):
        if not model.is_gradient_checkpointing:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    model.lm_head.register_forward_hook(refuse)
    assert train(loop_of(model, device, notify=notices.append), [0, 1]) == train(
        loop_of(roomy, device, 1), [0, 1]
    )
    assert ["with gradient checkpointing" in each.message for each in notices] == [True]


@pytest.mark.parametrize(("gain", "precision"), [(1, "fp16"), (1e3, "fp16"), (1e7, "fp32")])
def test_fp16_loses_no_step_to_an_overflow(make_model, device, gain, precision):
    """The gain makes the first loss scale too large, and then any."""
    plain, model, notices = make_model(), make_model(), []
    for each in (plain, model):
        each.model.norm.weight.data *= gain
    loop = InnerLoop(model, SPEC, device, MachineSettings(precision="fp16"), notices.append)
    exact = loop_of(plain, device)
    assert train(loop, [0]) == pytest.approx(train(exact, [0]), rel=1e-2)
    assert (loop.precision, len(notices)) == (precision, precision == "fp32")
    ours, theirs = (each.state_dict()["exp_avg/lm_head.weight"] for each in (loop, exact))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    places = np.arange(model.num_parameters())
    ours, theirs = (each.gradient(BATCHES[0], places) for each in (loop, exact))
    assert np.linalg.norm(ours) == pytest.approx(np.linalg.norm(theirs), rel=0.2)


def test_gradient_checkpointing_runs_each_layer_twice_for_the_same_step(make_model, base, device):
    plain, model, passes = make_model(base), make_model(base), []
    layer = next(module for name, module in model.named_modules() if name.endswith("0.mlp"))
    layer.register_forward_pre_hook(lambda *_: passes.append(1))
    train(loop_of(plain, device), range(3))
    train(loop_of(model, device, gradient_checkpointing=True), range(3))
    assert len(passes) == 6
    torch.testing.assert_close(weights(model), weights(plain), rtol=0, atol=1e-6)


def test_a_compiled_step_is_the_same_step(make_model, device, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if device == CPU:  # The real compiler takes a minute there.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    plain, model = make_model(), make_model()
    losses = train(loop_of(model, device, compile=True), range(4))
    assert losses == pytest.approx(train(loop_of(plain, device), range(4)), rel=1e-4)
    assert graphs or device != CPU


def test_a_compiler_that_fails_names_the_flag_or_is_dropped_if_nobody_asked_for_it(make_model, monkeypatch):
    def backend(graph, inputs):
        raise RuntimeError("no compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    with pytest.raises(Failure, match="drop --compile"):
        train(loop_of(make_model(), compile=True), [0])
    monkeypatch.setattr("peer.inner.loop.compiling_pays", lambda *_: True)
    notices = []
    assert train(loop_of(make_model(), notify=notices.append), [0, 1]) == train(
        loop_of(make_model(), compile=False), [0, 1]
    )
    assert [each.kind for each in notices] == ["compile"]


def test_a_model_too_large_to_train_on_the_cpu_is_refused(make_model, monkeypatch):
    model = make_model()
    monkeypatch.setattr(memory, "machine_bytes", lambda: 20 * model.num_parameters())
    with pytest.raises(Failure, match="GB of memory"):
        loop_of(model)


def test_a_kernel_with_no_deterministic_form_still_runs():
    modes = []

    def work():
        modes.append(torch.are_deterministic_algorithms_enabled())
        return torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)).sum()

    repeatable = DeterministicPass(CPU)
    assert repeatable.run(0, work) == repeatable.run(0, work) == 1
    assert modes == [True, False, False]


@pytest.mark.parametrize("micro_batch_size", [1, 2, 5])
def test_only_tokens_that_count_are_learnt_and_each_weighs_the_same(make_model, micro_batch_size):
    counts = np.arange(16) >= np.array([1, 14, 16, 9, 15])[:, None]
    tokens, labels = torch.tensor(BATCHES[0]), torch.tensor(np.where(counts, BATCHES[0], -100))
    plain = make_model()
    expected = plain(input_ids=tokens, labels=labels).loss
    expected.backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), SPEC.inner.clip_norm)

    loop, batch = (
        loop_of(make_model(), micro_batch_size=micro_batch_size),
        np.where(counts, BATCHES[0], ~BATCHES[0]),
    )
    assert loop.evaluate(batch) == pytest.approx(expected.item(), rel=1e-5)
    assert loop.step(batch, 0, 0.0, never).item() == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(
            loop.state_dict()[f"exp_avg/{name}"], 0.1 * parameter.grad, atol=1e-7, rtol=1e-4
        )


def test_a_batch_with_nothing_to_learn_changes_no_weight(make_model):
    model = make_model()
    assert loop_of(model).step(~BATCHES[0], 0, 0.0, never).item() == 0
    assert torch.equal(weights(model), weights(make_model()))


def test_the_rate_decays_with_the_epochs_where_they_end_the_run_sooner():
    rates = [learning_rate(SPEC.inner, 10**6, 1, 0.0, spent) for spent in (0.0, 0.5, 1.0, 7.0)]
    assert rates == pytest.approx([0.01, 0.0055, 0.001, 0.001])
    slow = SPEC.inner.model_copy(update={"warmup_steps": 100})
    rates = [learning_rate(slow, 10**6, 0, 0.0, spent) for spent in (0.0, 0.05, 0.5)]
    assert rates == pytest.approx([0.0001, 0.005, 0.0055])
