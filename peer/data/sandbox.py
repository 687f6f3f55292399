"""Renders a chat template, which is an untrusted Jinja program, in a process of its own.

chat_template.py uses it to tokenize chats, and export to check the templates that it writes. Jinja's sandbox
keeps a template away from Python. It does not keep it from looping for ever or filling the memory, so the
process has limits, and dies at them. The two sides exchange one line of JSON at a time.

This file is also that process's script, so it imports nothing from the project.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import IO, Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_SECONDS = 5.0  # for one rendering
MEMORY_BYTES = 1 << 30
# A rendering may be four times as long as its input, as indented tools are, and this much more.
SPARE_CHARACTERS = 1 << 15

# Some templates write today's date, and peers must get the same tokens on any day.
TODAY = datetime(2025, 1, 1)


class TemplateFailure(Exception):
    """The template rejected a chat, is malformed, or ran into a limit."""


class TemplateSandbox:
    """Any thread may call `render`. Once the process has died at a limit, every later call fails too."""

    def __init__(self, template: str) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for us. The process ends when its input does.
        )
        assert process.stdin is not None
        assert process.stdout is not None
        self._requests, self._replies = process.stdin, process.stdout
        self._lock = threading.Lock()
        _send(self._requests, [template, CPU_SECONDS])

    def render(self, variables: Mapping[str, object]) -> str:
        with self._lock:
            with suppress(BrokenPipeError):
                _send(self._requests, variables)
            reply = self._replies.readline()
        if not reply.endswith(b"\n"):
            raise TemplateFailure(f"it needs over {CPU_SECONDS:g} s or {MEMORY_BYTES >> 20} MiB")
        text, problem = json.loads(reply)
        if problem is not None:
            raise TemplateFailure(problem)
        return str(text)

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass


def _send(pipe: IO[bytes], value: object) -> None:
    pipe.write(json.dumps(value).encode() + b"\n")
    pipe.flush()


class _Generation(Extension):
    """transformers' mark around the assistant's text, which we find in another way."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str) -> Template:
    """With the settings and helpers that transformers gives a template."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": TODAY.strftime}
    del environment.filters["random"], environment.globals["lipsum"]
    return environment.from_string(source)


def _rendered(template: Template, request: bytes) -> str:
    pieces, room = [], 4 * len(request) + SPARE_CHARACTERS
    for piece in template.generate(json.loads(request)):
        pieces.append(piece)
        if (room := room - len(piece)) < 0:
            raise TemplateError("it writes far more than the chat holds")
    return "".join(pieces).encode().decode()  # Half a character fails here.


def _serve() -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    source, seconds = json.loads(sys.stdin.buffer.readline())
    template = None
    for request in sys.stdin.buffer:
        # Nothing handles this timer's signal, so it ends the process even inside one long operation.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            template = template or _compile(source)
            _send(sys.stdout.buffer, [_rendered(template, request), None])
        except Exception as error:
            _send(sys.stdout.buffer, [None, str(error)[:300] or type(error).__name__])


if __name__ == "__main__":
    _serve()
