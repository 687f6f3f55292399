"""Tiny pretrained models, saved as people have them."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.data.samples import END, trained_bpe

START, TURN, CLOSE = "<|start|>", "<|turn|>", "<|close|>"
TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
_GROUPED = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "gpt2": _SIZES,
    "mistral": _GROUPED,
    "qwen2": _GROUPED | {"head_dim": 8},  # which its config does not declare
    "qwen3": _GROUPED | {"head_dim": 8},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4},
    # Its router has a buffer that was trained.
    "glm4_moe": _GROUPED | _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 0},
    "xglm": _SIZES | {"ffn_dim": 48},
}


def tokenizer_with(template=TEMPLATE, *, adds_start=False):
    backend = trained_bpe()
    backend.add_special_tokens([END, START, TURN, CLOSE])
    if adds_start:
        special = [(START, backend.token_to_id(START))]
        backend.post_processor = processors.TemplateProcessing(f"{START} $A", special_tokens=special)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, bos_token=START, chat_template=template
    )


def save_model(folder, family="llama", *, dtype=torch.bfloat16, tokenizer=None, shard="1GB", **config):
    tokenizer = tokenizer or tokenizer_with()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = FAMILIES[family] | ids | {"vocab_size": len(tokenizer) + 8} | config
    torch.manual_seed(1234)  # Not the run's seed, or a random model would pass for this one.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    for name, tensor in model.state_dict().items():
        if "e_score_correction_bias" in name:
            tensor.normal_()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@torch.no_grad()
def logits_of(model, ids=range(5, 45)):
    return model.eval()(input_ids=torch.tensor([ids])).logits


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
