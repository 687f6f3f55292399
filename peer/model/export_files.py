"""Decides what an export holds beside its weights, so that every common program reads it alike.

export.py has transformers save the model in a staging folder, and then calls `ExportFiles.finish` on that.

transformers 5 writes a folder that only it reads rightly: transformers 4, llama.cpp's converter and Ollama
look for older names. So its files are only the fallback. A pretrained model's own files take their place,
byte for byte, once they are shown to describe the model and the tokenizer that were trained. Either kind then
gets the few settings that it lacks, under names that all four programs know. Last comes the Modelfile, from
which Ollama imports the export.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from peer.data.bundle import blaming_the_tokenizer, check_growth
from peer.data.chat_template import BUILTIN_TEMPLATE
from peer.data.sandbox import TemplateFailure, TemplateSandbox
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.model.build import portable_config
from peer.model.device import quiet
from peer.model.files import (
    CONFIG,
    GENERATION,
    LICENCE_FILE,
    SENTENCEPIECE,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    Files,
    settings_of,
    with_settings,
)

MODELFILE = "Modelfile"

# Ollama's name for each setting of generation_config.json, and what transformers does without it.
_SAMPLING = {
    "temperature": ("temperature", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}
_PLACEHOLDER = re.compile(r"Placeholder(\d)Text")

# Each of the usual normalizers and pre-tokenizers treats some of this in its own way.
PROBE = "It's 12345  o'clock:\n\n\tcafe\u0301 (the END).\n\n1.  2 \ufb01 HE'S a_b"

# Beside some model types, such as qwen2, transformers 5 keeps only the vocabulary of tokenizer.json, and
# splits text in that family's way. In tokenizer_config.json, this key makes it read the whole file. It does
# not permit code: only the argument of `from_pretrained` can, and an export holds none.
_READ_WHOLE_TOKENIZER = {"trust_remote_code": True}
_NO_DEFAULT_TOKENS = dict.fromkeys(["bos_token", "pad_token", "unk_token"])  # which that family would add


@dataclass(frozen=True)
class ExportFiles:
    """Chooses and edits an export's config, generation settings and tokenizer. Notes go to `say`."""

    tokenizer: Tokenizer
    base: Files  # empty for a model that was trained from random weights
    pretrained: bool
    had_chats: bool
    say: Callable[[str], None]

    @property
    def template(self) -> str | None:
        """The chat template to export, or None if the model has never seen the tokenizer's."""
        own = self.pretrained and not self.tokenizer.chat_template.endswith(BUILTIN_TEMPLATE)
        return self.tokenizer.chat_template if own or self.had_chats else None

    def finish(self, folder: Path) -> None:
        """Edits a folder in which transformers has just saved a model, or an adapter, and its tokenizer."""
        names = {CONFIG, GENERATION, *TOKENIZER_FILES}
        saved = {path.name: path.read_bytes() for path in folder.iterdir() if path.name in names}
        _write(folder, {name: data for name, data in self.base.items() if LICENCE_FILE.fullmatch(name)})
        if CONFIG in saved:
            _write(folder, self._config(saved) | (generation := self._generation(saved)))
        tokenizer = self._write_tokenizer(folder, saved)
        if CONFIG in saved:
            self._write_modelfile(folder, generation | tokenizer)

    def _write_modelfile(self, folder: Path, files: Files) -> None:
        description = settings_of(files, TOKENIZER)
        merges = description["model"].get("merges")
        if SENTENCEPIECE not in files and not (merges and "ByteLevel" in str(description.get("decoder"))):
            return self.say(f"note: Ollama would misread this kind of tokenizer, so there is no {MODELFILE}")
        settings = settings_of(files, GENERATION), settings_of(files, TOKENIZER_CONFIG)
        # Ollama's own converter can't take a token for each byte, so that goes through llama.cpp's.
        source = "./model.gguf" if merges == [] else "."
        text = modelfile(source, self.tokenizer, self.template, *settings, self.say)
        _write(folder, {MODELFILE: text.encode()})

    def _config(self, saved: Files) -> Files:
        """The base's config.json if it describes the same model, or else ours. Both gain the older keys."""
        ours, theirs = settings_of(saved, CONFIG), settings_of(self.base, CONFIG)
        # These describe the weights that were just saved.
        facts = {key: ours.get(key) for key in ("architectures", "tie_word_embeddings", "dtype")}
        facts["torch_dtype"] = ours.get("dtype")
        edited = theirs | {
            key: value for key, value in facts.items() if key in theirs or key == "architectures"
        }
        files = with_settings(_only(self.base, {CONFIG}), CONFIG, edited)
        if not (theirs and _same_model(files[CONFIG], saved[CONFIG])):
            files, edited = _only(saved, {CONFIG}), ours
        return with_settings(files, CONFIG, _older_keys(edited) | edited)

    def _generation(self, saved: Files) -> Files:
        """The generation settings, made to stop at every end token that the run has taught."""
        files = _only(self.base if GENERATION in self.base else saved, {GENERATION})
        settings = settings_of(files, GENERATION)
        own = settings.get("eos_token_id")
        stops = [each for each in (own if isinstance(own, list) else [own]) if type(each) is int]
        taught = self.tokenizer.ends(chats=False)
        if self.template:  # Even plain text may have taught it, as chats that their user rendered.
            with suppress(BadInput):  # A template that a run never used may refuse any chat.
                taught = self.tokenizer.ends(chats=True)
        if not set(taught) <= set(stops):
            settings["eos_token_id"] = list(dict.fromkeys(stops + taught))
        return with_settings(files, GENERATION, settings)

    def _write_tokenizer(self, folder: Path, saved: Files) -> Files:
        """Write the first set of files from which AutoTokenizer, beside this config, gives the run's ids."""
        for files in self._tokenizer_choices(saved):
            _write(folder, files, replacing=TOKENIZER_FILES)
            if self._gives_the_runs_ids(folder, files):
                return files
        files = self._portable(_only(saved, TOKENIZER_FILES))
        _write(folder, files, replacing=TOKENIZER_FILES)
        self.say(
            "warning: for this model_type, AutoTokenizer gives other ids than the run trained on. "
            "Load the export's tokenizer with PreTrainedTokenizerFast.from_pretrained"
        )
        return files

    def _tokenizer_choices(self, saved: Files) -> Iterator[Files]:
        """The base's files before ours, and each as it is before it is made to be read whole."""
        sources = [saved if self.tokenizer.bundle else _with_bytes_for_llama_cpp(saved)]
        with suppress(Failure):
            check_growth(settings_of(self.base, TOKENIZER))  # It is about to be run.
            # Without a tokenizer.json, each program would convert the other files in its own way.
            sources[:0] = [_only(saved, {TOKENIZER}) | self.base] if self.base else []
        for source in sources:
            yield (files := self._portable(_only(source, TOKENIZER_FILES)))
            settings = _NO_DEFAULT_TOKENS | settings_of(files, TOKENIZER_CONFIG) | _READ_WHOLE_TOKENIZER
            yield with_settings(files, TOKENIZER_CONFIG, settings)

    def _portable(self, files: Files) -> Files:
        """With the run's template where Ollama looks for it, and in the words of transformers 4."""
        settings = settings_of(files, TOKENIZER_CONFIG)
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if self.template is None:
            settings.pop("chat_template", None)
        elif _default_template(settings.get("chat_template")) != self.template:
            settings["chat_template"] = self.template
        if self.template is None or files.get(TEMPLATE) != self.template.encode():
            files = _only(files, TOKENIZER_FILES - {TEMPLATE})  # It would come before the setting.
        return with_settings(files, TOKENIZER_CONFIG, settings)

    def _gives_the_runs_ids(self, folder: Path, files: Files) -> bool:
        def behaviour(tokenizer: Any) -> object:
            text = f"{PROBE}{tokenizer.eos_token}{PROBE}"
            ids = tokenizer.encode(text, add_special_tokens=False)
            start = tokenizer.encode("a")[:1]
            splitter = tokenizer.backend_tokenizer.pre_tokenizer  # A small vocabulary hides what it does.
            words = splitter and splitter.pre_tokenize_str(PROBE)
            vocabulary = tokenizer.get_vocab().items() - unused
            return vocabulary, tokenizer.bos_token, tokenizer.eos_token, ids, start, words

        with suppress(Failure), blaming_the_tokenizer(), quiet():
            # A base may list tokens that have no embedding, which the run has left out.
            added, size = settings_of(files, TOKENIZER)["added_tokens"], self.tokenizer.size
            unused = {(each["content"], each["id"]) for each in added if each["id"] >= size}
            loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            return behaviour(loaded) == behaviour(self.tokenizer.pretrained(chats=True))
        return False


def _same_model(one: bytes, other: bytes) -> bool:
    try:
        first, second = portable_config(one.decode()), portable_config(other.decode())
    except Failure:
        return False
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers 5 has renamed, under its earlier names. Without these, programs use defaults."""
    if not isinstance(config.get("rope_parameters"), dict):
        return {}
    aliases = CONFIG_MAPPING[config["model_type"]].attribute_map
    rope = dict(config["rope_parameters"])
    keys = {alias: config[key] for alias, key in aliases.items() if key in config}
    if isinstance(rope.get("full_attention"), dict):  # Each kind of layer has its own.
        if str(config.get("model_type")).startswith("gemma3"):
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    names = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
    if str(config.get("model_type")).startswith("gpt_neox"):
        names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    keys |= {older: rope.pop(name) for name, older in names.items() if name in rope}
    if (kind := rope.get("rope_type", "default")) != "default":
        keys["rope_scaling"] = rope | {"type": kind}
    return keys


def _with_bytes_for_llama_cpp(files: Files) -> Files:
    """Its converter takes only the BPE tokenizers that it knows, but any SentencePiece model.

    In one of those, a space is a word of its own. SentencePiece also insists on a byte for it and on an
    unknown token. They come last, past the model's vocabulary, where the converter drops them.
    """
    model, settings = import_protobuf().ModelProto(), settings_of(files, TOKENIZER_CONFIG)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = "BPE", True
    pieces = [(f"<0x{byte:02X}>", "BYTE") for byte in range(256)]
    pieces += [(settings["eos_token"], "CONTROL"), pieces[ord(" ")], ("<unk>", "UNKNOWN")]
    pieces[ord(" ")] = "\N{LOWER ONE EIGHTH BLOCK}", "NORMAL"
    for piece, kind in pieces:
        model.pieces.add(piece=piece, type=kind)
    settings |= {"add_prefix_space": False, "add_bos_token": False}
    return with_settings(files, TOKENIZER_CONFIG, settings) | {SENTENCEPIECE: model.SerializeToString()}


def _default_template(setting: object) -> object:
    """The setting is one template, or a list of named ones."""
    if not isinstance(setting, list):
        return setting
    named = (each for each in setting if isinstance(each, dict) and each.get("name") == "default")
    return next(named, {}).get("template")


def _only(files: Files, names: set[str]) -> Files:
    return {name: data for name, data in files.items() if name in names}


def _write(folder: Path, files: Files, replacing: set[str] | None = None) -> None:
    for name in replacing or ():
        (folder / name).unlink(missing_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


# Ollama's Modelfile


def modelfile(
    source: str,
    tokenizer: Tokenizer,
    template: str | None,
    generation: Mapping[str, Any],
    tokenizer_config: Mapping[str, Any],
    say: Callable[[str], None],
) -> str:
    """The text of the Modelfile from which Ollama imports the weights at `source`.

    Ollama does not run a model's Jinja template. It takes the nearest of its own Go templates, or none, and
    so loses a default system prompt, or the turns altogether. It also has its own defaults for sampling. The
    Modelfile sets both as transformers has them.
    """
    start = "" if tokenizer.start_token is None else tokenizer.decode([tokenizer.start_token], special=True)
    # Ollama adds the start token by itself, but only where this setting says so.
    added = start if tokenizer_config.get("add_bos_token") is True else ""
    lines = [f"FROM {source}"]
    if template is None:
        lines.append(f'TEMPLATE """{_literal(start.removeprefix(added))}{{{{ .Prompt }}}}"""')
    else:
        try:
            lines.append(f'TEMPLATE """{_go_template(template, tokenizer, added)}"""')
        except TemplateFailure as refusal:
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
    """The chat template in Go's syntax, for system, user and assistant turns.

    Jinja can't be translated in general. So the template renders a few chats of placeholders, in its sandbox,
    and the text that it puts around them becomes the Go template.
    """
    named = tokenizer.pretrained().special_tokens_map
    with closing(TemplateSandbox(template)) as sandbox:

        def around(*roles: str) -> list[str]:
            """The text before, between and after the turns of such a chat, which ends with a question."""
            turns = [{"role": role, "content": f"Placeholder{at}Text"} for at, role in enumerate(roles)]
            variables = {"messages": turns, "add_generation_prompt": True, "tools": None, "documents": None}
            parts = _PLACEHOLDER.split(sandbox.render(named | variables).removeprefix(added))
            if parts[1::2] != [str(at) for at in range(len(roles))]:
                raise TemplateFailure("it drops, repeats or moves a turn")
            return [_literal(part) for part in parts[::2]]

        opening, before_reply, after_reply, asking = around("user", "assistant", "user")
        before_system, after_system = opening, "\n\n"  # Without a system turn, it opens the user's first.
        with suppress(TemplateFailure):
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
