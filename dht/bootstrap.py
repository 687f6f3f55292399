"""A light meeting point that holds no model. It prints the addresses to give as --initial-peers."""

import argparse
import asyncio
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from dht import __version__, addresses
from dht.channel import DaemonError, IdentityError
from dht.thread import quieten

REJOIN_SECONDS = 60


def _checked(check: Callable[[str], str]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        try:
            return check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _peer_address(text: str) -> str:
    """A meeting point has no use for an invitation."""
    return addresses.check_peer_address(addresses.split_invitation(text)[0])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m dht.bootstrap", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"diloco-peer {__version__}")
    for name, check, meaning in [
        (
            "host-maddrs",
            addresses.check_host_address,
            "where to listen (default: all interfaces, any free port)",
        ),
        ("announce-maddrs", addresses.check_announce_address, "public addresses to tell others"),
        ("initial-peers", _peer_address, "nodes of an existing DHT to join"),
    ]:
        for flag, text in [(name, meaning), (name.replace("-", "_"), argparse.SUPPRESS)]:
            parser.add_argument(
                f"--{flag}",
                nargs="+",
                action="extend",
                default=[],
                type=_checked(check),
                metavar="ADDR",
                help=text,
            )
    meaning = "the libp2p key, created if missing (default: a new identity at each start)"
    for flag, text in [("identity-path", meaning), ("identity_path", argparse.SUPPRESS)]:
        parser.add_argument(f"--{flag}", type=lambda text: Path(text).expanduser(), metavar="FILE", help=text)
    return parser


async def _serve(args: argparse.Namespace) -> int:
    from dht.node import Node  # Loads torch, which --help should not wait for.

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    quieten(loop)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    hosts = args.host_maddrs or [addresses.default_host(args.initial_peers)]
    node = await Node.start(hosts, args.announce_maddrs, args.identity_path)
    try:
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
    finally:
        await node.close()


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
