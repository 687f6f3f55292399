"""Writes the Modelfile from which Ollama imports an export.

Ollama does not run a model's Jinja template. It takes the nearest of its own Go templates, or none, and so
loses a default system prompt, or the turns altogether. It also has its own defaults for sampling. The
Modelfile sets both as transformers has them.

Jinja can't be translated in general. So the template renders a few chats of placeholders, in its sandbox,
and the text that it puts around them becomes the Go template. That covers system, user and assistant turns.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from peer.data.sandbox import Refusal, Sandbox
from peer.data.tokenizer import Tokenizer

MODELFILE = "Modelfile"

# Ollama's name for each setting of generation_config.json, and what transformers does without it.
_SAMPLING = {
    "temperature": ("temperature", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}
_PLACEHOLDER = re.compile(r"Placeholder(\d)Text")


def modelfile(
    source: str,
    tokenizer: Tokenizer,
    template: str | None,
    generation: Mapping[str, Any],
    tokenizer_config: Mapping[str, Any],
    say: Callable[[str], None],
) -> str:
    start = "" if tokenizer.start_token is None else tokenizer.decode([tokenizer.start_token], special=True)
    # Ollama adds the start token by itself, but only where this setting says so.
    added = start if tokenizer_config.get("add_bos_token") is True else ""
    lines = [f"FROM {source}"]
    if template is None:
        lines.append(f'TEMPLATE """{_literal(start.removeprefix(added))}{{{{ .Prompt }}}}"""')
    else:
        try:
            lines.append(f'TEMPLATE """{_go_template(template, tokenizer, added)}"""')
        except Refusal as refusal:
            say(f"note: the chat template has no form for Ollama ({refusal}). Add one to {MODELFILE}")
    stops = generation["eos_token_id"]
    for stop in stops if isinstance(stops, list) else [stops]:
        known = type(stop) is int and 0 <= stop < tokenizer.size
        if known and (text := tokenizer.decode([stop], special=True)).isprintable() and '"' not in text:
            lines.append(f'PARAMETER stop "{text}"')
    for key, (name, default) in _SAMPLING.items():
        value = generation.get(key, default)
        if not (type(value) in (int, type(default)) and 0 <= value < 2**31):
            value = default
        if key == "temperature" and generation.get("do_sample") is not True:
            value = 0
        lines.append(f"PARAMETER {name} {value}")
    return "\n".join(lines) + "\n"


def _go_template(template: str, tokenizer: Tokenizer, added: str) -> str:
    named = tokenizer.pretrained().special_tokens_map
    with closing(Sandbox(template)) as sandbox:

        def around(*roles: str) -> list[str]:
            """The text before, between and after the turns of such a chat, which ends with a question."""
            turns = [{"role": role, "content": f"Placeholder{at}Text"} for at, role in enumerate(roles)]
            variables = {"messages": turns, "add_generation_prompt": True, "tools": None, "documents": None}
            parts = _PLACEHOLDER.split(sandbox.render(named | variables).removeprefix(added))
            if parts[1::2] != [str(at) for at in range(len(roles))]:
                raise Refusal("it drops, repeats or moves a turn")
            return [_literal(part) for part in parts[::2]]

        opening, before_reply, after_reply, asking = around("user", "assistant", "user")
        before_system, after_system = opening, "\n\n"  # Without a system turn, it opens the user's first.
        with suppress(Refusal):
            before_system, after_system, _ = around("system", "user")
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"
        f"{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $i, $turn := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{asking}{{{{ else }}}}{before_reply}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{after_reply}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """A stranger's text must neither become an action of the template nor end it, and go on as a command."""
    return "".join(
        each
        if each == "\n" or (each.isprintable() and each not in '"{')
        else f'{{{{ "\\U{ord(each):08x}" }}}}'
        for each in text
    )
