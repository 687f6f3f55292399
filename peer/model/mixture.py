"""Turns dense models into a mixture of experts: its config, the names of its tensors, and its routers.

merge.py calls this. transformers has a mixture form for some architectures, which differs from the dense one
only in its feed-forward layers. Each token there goes to two experts, whose weights sum to one. So a mixture
of identical experts computes what the dense model does, whatever its routers say.

A router is fitted without training. Each expert's text runs through the averaged attention and that expert's
own feed-forward layers, which is what perfect routers would make of it. At each layer, ridge regression then
predicts from a token's hidden state whose text it is in. The text goes through one layer at a time, so only
that layer and the hidden states are in memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import cross_entropy, one_hot
from transformers import CONFIG_MAPPING

from peer.errors import BadInput
from peer.model.build import declared_keys, instantiate
from peer.model.device import evaluating, quiet
from peer.model.experts import Checkpoint, mean_of

EXPERTS_PER_TOKEN = 2  # With one, its weight would always be 1, and training could not change the router.
RIDGE = 0.1  # as a part of the hidden states' mean variance
_SCALES = [2 ** (step / 2) for step in range(11)]  # 1 to 32
_SHARED_WIDTH = 32

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MixtureForm:
    """A mixture's model_type, and what its checkpoints call the feed-forward block and its projections."""

    model_type: str
    block: str = "mlp"
    projections: tuple[str, ...] = _PROJECTIONS


_MIXTRAL = MixtureForm("mixtral", "block_sparse_moe", ("w1", "w3", "w2"))
FORMS = {
    "llama": _MIXTRAL,
    "mistral": _MIXTRAL,
    "qwen2": MixtureForm("qwen2_moe"),
    "qwen3": MixtureForm("qwen3_moe"),
}


def mixture_config(dense: Mapping[str, Any], experts: int) -> dict[str, Any]:
    """The config of the mixture of so many models with this one."""
    kind, advice = dense["model_type"], "Give --method average, which joins models of any architecture"
    if kind not in FORMS:
        raise BadInput(
            f"A {kind} model has no form as a mixture of experts. Only {', '.join(FORMS)} have one. {advice}"
        )
    form = FORMS[kind]
    dense_keys, keys = (declared_keys(CONFIG_MAPPING[each]) for each in (kind, form.model_type))
    lacking = [key for key in sorted(dense_keys - keys) if key.endswith("_bias") and dense.get(key)]
    if set(dense.get("layer_types") or ()) - {"full_attention"}:
        lacking.append("sliding_attention among its layer_types")
    if lacking:
        raise BadInput(f"A {kind} model with {lacking[0]} has no form as a mixture of experts. {advice}")

    # Qwen2 reads head_dim without declaring it.
    config = {key: value for key, value in dense.items() if key in dense_keys & keys or key == "head_dim"}
    config |= {"model_type": form.model_type, "num_experts_per_tok": EXPERTS_PER_TOKEN}
    if form is _MIXTRAL:
        return config | {"num_local_experts": experts}
    if kind == "qwen2":
        config["shared_expert_intermediate_size"] = _SHARED_WIDTH
    return config | {
        "num_experts": experts,
        "moe_intermediate_size": dense["intermediate_size"],
        "norm_topk_prob": True,
        "use_sliding_window": False,
    }


@dataclass(frozen=True)
class TextSample:
    """Sequences of one expert's text."""

    token_ids: torch.Tensor
    is_text: torch.Tensor  # and not padding


class MixtureBuilder:
    """Makes the mixture's tensors. `dense` is the experts' config, and `samples` has one text for each."""

    def __init__(
        self, dense: Mapping[str, Any], checkpoints: Sequence[Checkpoint], samples: Sequence[TextSample]
    ) -> None:
        self._dense, self._checkpoints, self._samples = dense, checkpoints, samples
        self._form = FORMS[dense["model_type"]]
        # By expert: the part of its sample that the routers so far rank it first for, as a mean of layers.
        self.accuracy = torch.zeros(len(samples))
        self.experts_differ = False  # in any layer so far
        self._owners = torch.cat([torch.full([int(s.is_text.sum())], at) for at, s in enumerate(samples)])

        # A dense model that is cut down to one layer. transformers sees to the positions and the mask.
        one = {"num_hidden_layers": 1, "vocab_size": 1, "pad_token_id": None, "layer_types": None}
        with quiet():
            self._runner: Any = instantiate({**dense, **one}, pretrained=True).base_model
        self._runner.norm = torch.nn.Identity()

    def tensors(self, names: Sequence[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor with its name, for dense models that have these `names`."""
        states = []
        for name in (name for name in names if not name.startswith("model.layers.")):
            mean = mean_of(self._checkpoints, name)
            if name == "model.embed_tokens.weight":
                states = [mean[sample.token_ids] for sample in self._samples]
            yield name, mean
        for index in range(self._dense["num_hidden_layers"]):
            yield from self._layer(f"model.layers.{index}.", states)

    def _layer(self, prefix: str, states: list[torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """One layer's tensors. `states` enter it, and are overwritten with those that leave it."""
        layer, block = self._runner.layers[0], f"{prefix}{self._form.block}."
        for name, parameter in layer.named_parameters():
            if not name.startswith("mlp."):
                parameter.data = mean_of(self._checkpoints, prefix + name)
                yield prefix + name, parameter.data
        inputs = []
        for at, checkpoint in enumerate(self._checkpoints):
            for dense_name, name in zip(_PROJECTIONS, self._form.projections, strict=True):
                weight = checkpoint.read(f"{prefix}mlp.{dense_name}.weight")
                parameter = getattr(layer.mlp, dense_name).weight  # which has the previous expert's values
                self.experts_differ |= at > 0 and not torch.equal(parameter, weight)
                parameter.data = weight
                yield f"{block}experts.{at}.{name}.weight", weight
            inputs.append(self._run_layer(states[at])[self._samples[at].is_text])

        router = fit_router(features := torch.cat(inputs), self._owners)
        hits = ((features @ router.T).argmax(1) == self._owners).float()
        self.accuracy += (
            self._owners.bincount(hits) / self._owners.bincount() / self._dense["num_hidden_layers"]
        )
        yield f"{block}gate.weight", router

        if self._form.model_type == "qwen2_moe":  # It must have a shared expert, so it gets one of zeros.
            width = self._dense["hidden_size"]
            shapes = (_SHARED_WIDTH, width), (_SHARED_WIDTH, width), (width, _SHARED_WIDTH)
            for name, shape in zip(_PROJECTIONS, shapes, strict=True):
                yield f"{block}shared_expert.{name}.weight", torch.zeros(shape)
            yield f"{block}shared_expert_gate.weight", torch.zeros(1, width)

    def _run_layer(self, states: torch.Tensor) -> torch.Tensor:
        """Moves the states through the layer in place, and returns what its feed-forward block was given."""
        inputs: list[torch.Tensor] = []
        mlp = self._runner.layers[0].mlp
        with evaluating(self._runner), mlp.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            for batch in states.split(4):
                batch.copy_(self._runner(inputs_embeds=batch, use_cache=False).last_hidden_state)
        return torch.cat(inputs)


def fit_router(features: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """The weights that score each token's own expert highest. Experts count alike, however short their text.

    Ridge regression gives scores of about 0 to 1, which a softmax would turn into nearly equal shares. So
    they are scaled, by the factor with the least cross-entropy.
    """
    shares = 1 / owners.bincount()
    covariance = torch.zeros(features.shape[1], features.shape[1], dtype=torch.float64)
    targets = torch.zeros(features.shape[1], len(shares), dtype=torch.float64)
    for part, owned in zip(features.split(4096), owners.split(4096), strict=True):
        weighted = (part * shares[owned, None]).T
        covariance += weighted @ part
        targets += weighted @ (one_hot(owned, len(shares)) - 1 / len(shares))
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
    weights: torch.Tensor = torch.linalg.solve(covariance, targets).T.float().contiguous()
    scores = features @ weights.T
    return weights * min(_SCALES, key=lambda scale: float(cross_entropy(scale * scores, owners, shares)))
