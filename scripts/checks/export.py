"""Checks that an export works in the programs that people run models with. `check` says how."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from huggingface_hub import constants

from scripts.common.swarms import config_flags, new_lab
from tests.processes.lab import Lab, until

QUESTION, ANSWER = "When does the club meet?", "On Tuesdays at seven, in the old boathouse."
CHATS = [
    [("user", QUESTION)],
    [("system", "Be brief."), ("user", "Hello!"), ("assistant", "Hello."), ("user", QUESTION)],
]
SHORT = {
    "rounds": 1,
    "data.seq_len": 64,
    "data.max_epochs": "null",
    "inner.steps": 12,
    "inner.lr": "1e-3",
    "inner.warmup_steps": 0,
}
MAX_TOKENS = 40

IN_TRANSFORMERS = """
import json, sys, torch, transformers
torch.set_num_threads(1)
folder, version, limit = sys.argv[1:]
assert transformers.__version__.startswith(version), transformers.__version__
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
replies = []
for chat in json.load(sys.stdin):
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    ask = tokenizer.apply_chat_template(chat, **options)
    read = ask["input_ids"].shape[1]
    new = model.generate(**ask, do_sample=False, max_new_tokens=int(limit))[0, read:]
    replies.append([read, tokenizer.decode(new, skip_special_tokens=True), len(new) < int(limit)])
print(json.dumps(replies))
"""


class Reply(NamedTuple):
    prompt_tokens: int
    text: str
    stopped: bool


def turns(chat: list[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in chat]


def tuned(lab: Lab, dtype: str) -> Path:
    data, record = lab.root / "club.jsonl", {"messages": turns([*CHATS[0], ("assistant", ANSWER)])}
    data.write_text((json.dumps(record) + "\n") * 40, "utf-8")
    # The cache stays the user's own, so that the model is downloaded once.
    hub = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0"), "HF_HOME": constants.HF_HOME}
    flags = [*config_flags("finetune", SHORT), "--data", data]
    (peer := lab.founder("founder", *flags, environment=hub, fresh=True)).wait()
    flags = ["--dir", peer.folder, "--dtype", dtype, "--out", lab.root / "model"]
    lab.command("peer.export", *flags, fresh=True).wait()
    return lab.root / "model"


def run(*command: object, **options: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return str(done.stdout)


def in_transformers(python: str, version: str, model: Path) -> list[Reply]:
    chats = json.dumps(list(map(turns, CHATS)))
    output = run(python, "-c", IN_TRANSFORMERS, model, version, MAX_TOKENS, input=chats)
    return [Reply(*each) for each in json.loads(output.splitlines()[-1])]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: list[object], port: int, log: Path, **options: Any) -> Iterator[httpx2.Client]:
    def ready() -> bool:
        if server.poll() is not None:
            sys.exit(f"{command[0]} ended:\n{log.read_text('utf-8', 'replace')[-3000:]}")
        with suppress(httpx2.TransportError):
            return bool(client.get("/v1/models").is_success)
        return False

    with (
        log.open("wb") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            until(ready, f"{command[0]} to start")
            yield client
        finally:
            server.terminate()


def post(client: httpx2.Client, path: str, request: dict[str, object]) -> Any:
    response = client.post(path, json=request)
    if not response.is_success:
        sys.exit(f"{path} failed: {response.text}")
    return response.json()


def in_llama_cpp(python: str, converter: Path, model: Path, root: Path) -> Iterator[Reply]:
    gguf, port = model / "model.gguf", free_port()
    run(python, converter, model, "--outfile", gguf)
    command = ["llama-server", "-m", gguf, "--jinja", "--offline", "-t", 1, "-c", 512, "--host", "127.0.0.1"]
    with serving([*command, "--port", port], port, root / "llama.log") as client:
        for chat in CHATS:
            request = {"messages": turns(chat), "temperature": 0, "max_tokens": MAX_TOKENS}
            reply = post(client, "/v1/chat/completions", request)
            (choice,), read = reply["choices"], reply["usage"]["prompt_tokens"]
            yield Reply(read, choice["message"]["content"], choice["finish_reason"] == "stop")


def in_ollama(model: Path, root: Path, chats: Sequence[list[tuple[str, str]]] = CHATS) -> Iterator[Reply]:
    port = free_port()
    environment = os.environ | {
        "HOME": str(root),
        "OLLAMA_MODELS": str(root / "ollama"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with serving(["ollama", "serve"], port, root / "ollama.log", env=environment) as client:
        run("ollama", "create", "club", "-f", model / "Modelfile", env=environment)
        for chat in chats:
            options = {"temperature": 0, "num_predict": MAX_TOKENS, "num_thread": 1, "num_ctx": 512}
            request = {"model": "club", "messages": turns(chat), "stream": False, "options": options}
            reply = post(client, "/api/chat", request)
            yield Reply(
                reply["prompt_eval_count"], reply["message"]["content"], reply["done_reason"] == "stop"
            )


def check(old_python: str, converter: Path, dtype: str, model: Path | None) -> bool:
    """An export answers alike in transformers 5 and 4, llama.cpp and Ollama.

    It tunes SmolLM2 briefly, exports it and asks all four. It passes if they read prompts of one length,
    give the same greedy answers, and stop by themselves.

    `llama-server` and `ollama` must be on the PATH, and --old-python must have what the converter needs.
    With conda, give each server its own environment, or Ollama loads the other's libraries and crashes.
    Both servers listen on loopback only, and keep their files in a temporary folder.
    """
    with new_lab(slow=True) as lab:
        folder = shutil.copytree(model, lab.root / "model") if model else tuned(lab, dtype)
        programs = {
            "transformers 5": lambda: in_transformers(sys.executable, "5.", folder),
            "transformers 4.57": lambda: in_transformers(old_python, "4.57.", folder),
            "llama.cpp": lambda: in_llama_cpp(old_python, converter, folder, lab.root),
            "Ollama": lambda: in_ollama(folder, lab.root),
        }
        results = []
        for name, ask in programs.items():
            results.append(list(ask()))
            print(name, *results[-1], sep="\n  ", flush=True)
    first = results[0]
    passed = all(each == first for each in results) and all(reply.stopped for reply in first)
    passed &= bool(model) or first[0].text == ANSWER
    print("passed" if passed else "failed")
    return passed
