"""Talk to a trained model. Each line of standard input is a turn, and the reply goes to standard output."""

# runtime/inference.py loads the model and keeps the history. All but the replies goes to standard error.

import argparse
import io
import sys
from collections.abc import Sequence

from peer.cli.exits import exit_status
from peer.cli.flags import add_model_flags, check_model_flags, machine_settings, new_parser, whole_number
from peer.report.display import Display, SafeStream

MAX_TOKENS = 512


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("chat", __doc__)
    parser.add_argument("--system", metavar="TEXT", help="A system prompt. Default: the chat template's own.")
    parser.add_argument(
        "--max-tokens",
        type=whole_number(1, 10**6, "is not a length. Give a whole number of tokens"),
        default=MAX_TOKENS,
        metavar="N",
        help=f"The longest reply. Default: {MAX_TOKENS}.",
    )
    add_model_flags(parser)
    return parser


def _chat(args: argparse.Namespace) -> None:
    settings, aside, replies = machine_settings(args), SafeStream(sys.stderr), SafeStream(sys.stdout)
    check_model_flags(args)
    from peer.runtime.inference import Chat, open_model

    display = Display(0, aside)
    with open_model(settings, args.model, args.round, display) as trained:
        chat = Chat(trained, args.system, args.max_tokens)
    if not trained.knows_chats:
        display.say("note: this model has not been trained on chats, so it continues each line instead.")
    lines, prompt = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "replace"), "> " * sys.stdin.isatty()
    if prompt:
        display.say(f"Talking to {trained.name}. Ctrl-D ends the chat.")
    aside.write(prompt)
    for line in lines:
        if line.strip():
            chat.reply(line.strip(), replies.write)
            replies.write("\n")
        aside.write(prompt)
    aside.write("\n" * bool(prompt))


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _chat(args))


if __name__ == "__main__":
    sys.exit(main())
