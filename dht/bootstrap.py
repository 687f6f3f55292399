"""A light meeting point that holds no model. It prints the addresses to give as --initial-peers."""

# The docstring above is the command's --help. The command is a DHT node that belongs to no run. Peers that
# are given its address find each other through it, so a run can keep one stable address while its peers come
# and go. It runs on the main thread until it is interrupted. Only the addresses go to standard output, so
# that a script can read them.

import argparse
import asyncio
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dht import __version__, addresses
from dht.channel import DaemonError, IdentityError
from dht.thread import silence_task_errors

REJOIN_SECONDS = 60


def _checked(check: Callable[[str], str]) -> Callable[[str], str]:
    """argparse shows an error's own text only if it is an ArgumentTypeError."""

    def convert(text: str) -> str:
        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _peer_address(text: str) -> str:
    """This node has no use for an invitation, so one that follows the address is dropped."""
    return addresses.check_peer_address(addresses.split_invitation(text)[0])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m dht.bootstrap", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"diloco-peer {__version__}")

    def add(name: str, meaning: str, **options: Any) -> None:
        """hivemind spells its flags with underscores, so that spelling works too."""
        parser.add_argument(f"--{name}", help=meaning, **options)
        parser.add_argument(f"--{name.replace('-', '_')}", help=argparse.SUPPRESS, **options)

    def add_addresses(name: str, check: Callable[[str], str], meaning: str) -> None:
        add(name, meaning, nargs="+", action="extend", default=[], type=_checked(check), metavar="ADDR")

    meaning = "where to listen (default: all interfaces, any free port)"
    add_addresses("host-maddrs", addresses.check_host_address, meaning)
    add_addresses("announce-maddrs", addresses.check_announce_address, "public addresses to tell others")
    add_addresses("initial-peers", _peer_address, "nodes of an existing DHT to join")
    meaning = "the libp2p key, created if missing (default: a new identity at each start)"
    add("identity-path", meaning, type=lambda text: Path(text).expanduser(), metavar="FILE")
    return parser


async def _serve(args: argparse.Namespace) -> int:
    from dht.node import Node  # Loads torch, which --help should not wait for.

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    silence_task_errors(loop)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    hosts = args.host_maddrs or [addresses.default_host(args.initial_peers)]
    async with await Node.start(hosts, args.announce_maddrs, args.identity_path) as node:
        if args.initial_peers and not await node.join(args.initial_peers):
            return _fail(addresses.none_answered(args.initial_peers), 1)
        shared, reach = addresses.farthest_reaching(node.addresses)
        print(*shared, sep="\n", flush=True)
        print(reach, file=sys.stderr, flush=True)
        ends = [asyncio.create_task(stop.wait()), asyncio.create_task(node.wait_for_exit())]
        while not (await asyncio.wait(ends, timeout=REJOIN_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            await node.join(args.initial_peers)
        with suppress(TimeoutError):  # Ctrl-C reaches the daemon too, and may reach it first.
            await asyncio.wait_for(stop.wait(), 0.5)
        return 0 if stop.is_set() else _fail("the libp2p daemon died. Start this command again", 1)


def _fail(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return asyncio.run(_serve(args))
    except KeyboardInterrupt:
        return 0
    except (IdentityError, OSError) as error:
        return _fail(str(error), 2)
    except DaemonError as error:
        return _fail(f"cannot listen: {error}. Check --host-maddrs and --identity-path", 2)


if __name__ == "__main__":
    sys.exit(main())
