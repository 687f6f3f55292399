"""Starts real peer processes, each with its own libp2p daemon, and watches their metrics.

Importing torch and transformers takes each process some five seconds, so peers are forked from a server that
has done so once. `fresh=True` starts a new interpreter instead, as a user would. Even a forked peer costs
about a second of CPU, most of it in its daemon's start, so a test should start no more than it needs.

Most test runs are endless, and their rounds are so short that each peer would keep a core busy while the test
waits for something else. So under pytest a peer of an endless run pauses before each round that the test has
not asked for. `together` and `await_event(..., round=N)` ask for the rounds that they need. A test that waits
for rounds in another way, or that depends on how fast they go, calls `Lab.hurry`.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from torch.distributed import TCPStore

from peer.faults import inject

REPOSITORY = Path(__file__).resolve().parents[2]
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
PATIENCE = 240  # only to end a hang, so far beyond what a busy machine needs
TESTING = "PYTEST_VERSION" in os.environ  # Scripts measure peers, so theirs take no short cuts.
NEVER = 3600  # seconds, for a limit that a test must not run into
ENDLESS = 10_000  # rounds
PAUSE_SECONDS = 0.5  # well within a round's default grace

# About 30,000 parameters, which is two chunks of gradient, and a round of a few hundredths of a second.
SMALL = {
    "model.config.hidden_size": 32,
    "model.config.intermediate_size": 96,
    "model.config.num_hidden_layers": 1,
    "data.seq_len": 32,
    "inner.batch_size": 4,
    "inner.steps": 4,
    "inner.optimizer": "adamw",
    "inner.warmup_steps": 4,
    "eval.every_rounds": 1000,
    "rounds": ENDLESS,
}

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "peer.model",
        "peer.run",
        "peer.runtime.trainer",
        "peer.inner.island_loop",
        "peer.runtime.export",
        "transformers.models.llama.modeling_llama",
        "transformers.models.gpt2.modeling_gpt2",
        "torch._dynamo",
        *["tests.processes.warm"] * TESTING,
    ]
)


def spec(**keys):
    """Flags for the small test run. Write inner__steps for inner.steps."""
    keys = SMALL | {key.replace("__", "."): value for key, value in keys.items()}
    return ["--config", "tiny", *(f"--set={key}={value}" for key, value in keys.items())]


def until(condition, what, patience=None):
    deadline = time.monotonic() + (patience or PATIENCE)
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def _pause_beyond(wanted_round):
    @inject("step")
    def _(worker):
        runtime, deadline = worker.runtime, time.monotonic() + PAUSE_SECONDS
        if worker.progress.steps or runtime.sync.rules.rounds != ENDLESS:
            return
        while runtime.round >= wanted_round.value and runtime.events.empty() and time.monotonic() < deadline:
            if runtime.leaving.wait(0.02):
                return


def _child(module, args, log, environment, sabotage, wanted_round):
    os.setsid()
    os.environ.update(environment)
    if TESTING:
        _pause_beyond(wanted_round)
        # The Hub's client read its variables as it loaded.
        hub = importlib.reload(sys.modules["huggingface_hub.constants"])
        importlib.import_module("huggingface_hub.hf_api").api.endpoint = hub.ENDPOINT
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    for change in sabotage:
        change()
    sys.exit(importlib.import_module(module).main(args))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:  # It may end between any two questions.
        return False


class Command:
    """One of our commands, in a process group of its own. It first calls each function in `sabotage`."""

    def __init__(self, lab, module, args, log, environment, sabotage=(), fresh=False):
        self.lab, self.log, args = lab, log, list(map(str, args))
        log.write_bytes(b"")
        if fresh:
            environment = os.environ | {"PYTHONPATH": str(REPOSITORY)} | environment
            with log.open("ab") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", module, *args],
                    stdout=output,
                    stderr=output,
                    env=environment,
                    cwd=log.parent,
                    start_new_session=True,
                )
        else:
            sabotage = [*lab.sabotage, *sabotage]
            self._process = _forks.Process(
                target=_child, args=(module, args, log, environment, sabotage, lab.wanted_round)
            )
            self._process.start()
        self.pid = self._process.pid

    @property
    def status(self):
        return self._process.poll() if isinstance(self._process, subprocess.Popen) else self._process.exitcode

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self, expected=0):
        until(lambda: self.status is not None, f"{self.log} to end")
        assert self.status == expected, f"exit status {self.status}:\n{self.output[-3000:]}"
        assert "Traceback" not in self.output, self.output
        return self.output

    def family(self):
        return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]

    def signal(self, number):
        """To the Python process alone."""
        os.kill(self.pid, number)

    def signal_group(self, number):
        """To its daemon too, as Ctrl-C or a sleeping laptop does."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):  # It may have ended just now.
                self.signal(signal.SIGKILL)
        until(lambda: self.status is not None, "a killed process to end")

    def leave(self):
        self.signal(signal.SIGTERM)
        return self.wait()


class Peer(Command):
    """A command with a peer's folder, whose metrics it follows."""

    def __init__(self, lab, folder, args, *rest, device="cpu", script=None, **options):
        self.folder = folder
        self._offset, self._records = 0, []
        self._read_on()
        self._records.clear()
        module = "tests.processes.scripts" if script else "peer.run"
        first = [script, folder] if script else ["--dir", folder, "--threads", 1, "--device", device]
        super().__init__(lab, module, [*first, *args], *rest, **options)

    def _read_on(self):
        """Only the new lines, since parsing them all at each look would take a core from the peers."""
        with contextlib.suppress(FileNotFoundError), (self.folder / "metrics.jsonl").open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # torn by a kill
                    self._records.append(json.loads(line))

    def events(self, kind, /, **fields):
        """Those of this start of the peer."""
        self._read_on()
        return [
            r for r in self._records if r["event"] == kind and all(r[key] == v for key, v in fields.items())
        ]

    def await_event(self, kind, where=lambda _: True, /, **fields):
        def found():
            ended = self.status is not None
            event = next(filter(where, self.events(kind, **fields)), None)
            assert event or not ended, (
                f"{self.folder.name} ended without {kind} {fields}:\n{self.output[-3000:]}"
            )
            return event

        self.lab.hurry(to_round=fields.get("round", 0))
        return until(found, f"{kind} {fields} in {self.log}")

    @property
    def id(self):
        return self.await_event("start")["peer_id"]

    @property
    def address(self):
        return self.await_event("start")["addresses"][0]

    @property
    def round(self):
        return max((event["round"] for event in self.events("round") + self.events("adopt")), default=0)


class Lab(contextlib.AbstractContextManager):
    """Starts commands whose files and logs are all in `root`, and kills them all at the end."""

    def __init__(self, root, sabotage=()):
        self.root, self.commands = root, []
        self.sabotage = list(sabotage)  # for every command that is forked
        self.wanted_round = _forks.RawValue("q", 3)  # shared with the peers. Most faults strike in round 3.
        # A worker's tests prepare the builtin text once.
        cache = (root.parent if TESTING else root) / "cache"
        self.environment = {"XDG_DATA_HOME": str(root / "data"), "XDG_CACHE_HOME": str(cache)}
        self.environment["HF_HUB_OFFLINE"] = "1"

    def __exit__(self, *_):
        for command in self.commands:
            command.signal_group(signal.SIGKILL)
            command.kill()

    def hurry(self, to_round=ENDLESS):
        """The peers make no pause until they have applied this round."""
        self.wanted_round.value = max(self.wanted_round.value, to_round)

    def _log(self, name):
        return self.root / f"{len(self.commands)}-{name}.log"

    def command(self, module, *args, environment=None, **options):
        environment = self.environment | (environment or {})
        self.commands.append(Command(self, module, args, self._log(module), environment, **options))
        return self.commands[-1]

    def peer(self, name, *args, environment=None, **options):
        environment = self.environment | (environment or {})
        self.commands.append(Peer(self, self.root / name, args, self._log(name), environment, **options))
        return self.commands[-1]

    def island(self, name, ranks, *args, sabotage=lambda _: (), **options):
        """Rank 0, with the others in `.ranks`. We stand in for torchrun, which listens on all interfaces."""
        from tests.processes import faults  # Slow to load.

        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        peers = []
        for rank in range(ranks):
            variables = {
                key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()
            }
            planted = [faults.forbid_coalesced_gathers(), *sabotage(rank)]
            peers.append(self.peer(name, *args, environment=variables, sabotage=planted, **options))
        peers[0].ranks, peers[0].store = peers[1:], store
        return peers[0]

    def script(self, name, function, sabotage=(), **options):
        """A peer that is one of the functions in scripts.py."""
        return self.peer(name, json.dumps(options), script=function, sabotage=sabotage)

    def using(self, hub, name):
        """Options for a peer with caches of its own, and a stand-in for the Hub."""
        environment = hub.environment(self.root / f"hub-{name}", name)
        environment |= {"HF_HUB_OFFLINE": "0", "XDG_CACHE_HOME": str(self.root / f"cache-{name}")}
        return {"environment": environment, "fresh": not TESTING}

    def founder(self, name, *args, **options):
        return self.peer(name, "--host-maddrs", LOOPBACK, *args, **options)

    def joiner(self, name, through, *args, **options):
        return self.peer(name, "--initial-peers", getattr(through, "address", through), *args, **options)

    def swarm(self, size, flags, sabotage=lambda _: ()):
        """A founder and its joiners, which take their first step together."""
        together = ["--start-peers", size]
        founder = self.founder("p0", *flags, *together, "--name", "first", sabotage=sabotage(0))
        return [
            founder,
            *(self.joiner(f"p{i}", founder, *together, sabotage=sabotage(i)) for i in range(1, size)),
        ]

    def bootstrap(self, *args, **options):
        node = self.command("dht.bootstrap", "--host-maddrs", LOOPBACK, *args, **options)
        node.address = until(
            lambda: "\n" in node.output and node.output.split()[0], "the bootstrap's address"
        )
        return node


def together(peers, after=0):
    """Waits for a round after `after` that all these peers applied, as its only members, to one state."""
    ids = sorted(peer.id for peer in peers)
    # A newcomer may take two rounds to become a member.
    peers[0].lab.hurry(to_round=max(after + 1, *(peer.round + 3 for peer in peers)))

    def shared_round():
        for peer in peers:
            assert peer.status in (None, 0), f"{peer.folder.name} failed:\n{peer.output[-3000:]}"
        logs = [
            {e["commit"]: e for e in peer.events("round", members=ids) if e["round"] > after}
            for peer in peers
        ]
        return next(
            ([log[commit] for log in logs] for commit in logs[0] if all(commit in log for log in logs)), None
        )

    events = until(shared_round, f"a round of {[peer.log for peer in peers]} after {after}")
    assert len({event["state_hash"] for event in events}) == 1
    return events[0]


def struck(peers, marker):
    """Waits for a planted strike, and returns its victim, its round and the other peers."""
    who, round, _ = until(lambda: marker.exists() and marker.read_text().split(), "the strike")
    victim = next(peer for peer in peers if peer.id == who)
    return victim, int(round), [peer for peer in peers if peer is not victim]


def assert_one_history(peers):
    heads = {}
    for peer in peers:
        for event in peer.events("round"):
            head = event["commit"], event["state_hash"]
            assert heads.setdefault(event["round"], head) == head, f"round {event['round']} differs"
        assert not (peer.folder / "forks").exists()
