"""Shows that LoRA teaches a real base model to end its replies, and what adapters alone do.

Tunes HuggingFaceTB/SmolLM2-135M with its instruct version's chat template, with and without
model.lora.trainable_tokens. Plain transformers then asks the export questions that it was not tuned on.
It downloads 270 MB, and takes about 4 CPU minutes.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import peer.model  # noqa: F401  It must load before transformers does.

# isort: split
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.data.conversations import conversation
from peer.data.packing import SequencePacker
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.model.adapters import chance_of, finished
from peer.model.export import ModelExport, TrainingRecord
from peer.report.display import Display, SafeStream
from peer.runtime.assets import ModelLoader
from peer.runtime.launch import complete

BASE = "HuggingFaceTB/SmolLM2-135M"
STEPS, SEQ_LEN, MAX_ANSWER, SAMPLES = 40, 96, 16, 10
QUESTIONS = ["What is 31 plus 4?", "What is the capital of France?", "What colour is grass?", "Who are you?"]


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def tune(folder: Path, *sets: str) -> None:
    keys = [f"model.pretrained={BASE}", f"tokenizer={BASE}-Instruct", f"data.seq_len={SEQ_LEN}", *sets]
    spec, bundle = complete(load_spec("finetune", keys), own_data=True)
    print(f"data.packing: {spec.data.packing}; model.lora: {spec.model.lora}", flush=True)
    tokenizer = Tokenizer(bundle)
    chats = [
        conversation(
            [*asking(f"What is {a} plus {b}?"), {"role": "assistant", "content": f"It is {a + b}."}], ""
        )
        for a, b in np.random.default_rng(0).integers(10, size=(4 * STEPS, 2))
    ]
    sequences = np.concatenate(list(SequencePacker(tokenizer, SEQ_LEN, spec.data.packing).lay_out(chats)))
    built = ModelLoader(spec, folder / "frozen", Display(0, SafeStream(None)), read_only=True).initial()
    loop = InnerLoop(built.model, spec, torch.device("cpu"), MachineSettings(), print)
    for step, batch in enumerate(sequences.reshape(-1, 1, SEQ_LEN)[:STEPS].astype(np.int64)):
        loss = loop.step(batch, *divmod(step / spec.inner.steps, 1), lambda: False)
    print(f"  the last step's loss: {loss:.3f}")
    model = finished(built.adapted, spec.model, merge=True)
    ModelExport(spec, model, tokenizer, TrainingRecord(1, "", 0, {}, {}, {}, True)).export(folder, print)


def answers_that_stop(folder: Path) -> int:
    """Of those that are sampled, as chat programs do."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    end, stopped = tokenizer.convert_tokens_to_ids("<|im_end|>"), 0
    torch.manual_seed(0)
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            asking(question), add_generation_prompt=True, return_tensors="pt"
        )
        write = partial(model.generate, **prompt, max_new_tokens=MAX_ANSWER, pad_token_id=end)
        asked, greedy = prompt["input_ids"].shape[1], write(do_sample=False)[0].tolist()
        chance = chance_of(model, end, greedy[:-1])
        samples = write(do_sample=True, temperature=0.8, top_k=40, num_return_sequences=SAMPLES)[:, asked:]
        stopped += int((samples == end).any(dim=1).sum())
        print(f"  {question}\n    greedy: {tokenizer.decode(greedy[asked:])!r}, chance to end {chance:.3f}")
        print(f"    sampled: {tokenizer.decode(samples[0])!r}", flush=True)
    return stopped


def main() -> int:
    torch.set_num_threads(1)
    stopped = []
    for sets in ([], ["model.lora.trainable_tokens=[]"]):
        with tempfile.TemporaryDirectory() as folder:
            tune(Path(folder), *sets)
            stopped.append(answers_that_stop(Path(folder)))
    asked = SAMPLES * len(QUESTIONS)
    print(f"Of {asked} answers, {stopped[0]} stop with the tokens' rows, and {stopped[1]} without.")
    return int(stopped[0] < 0.9 * asked)


if __name__ == "__main__":
    sys.exit(main())
