"""The subcommands and flags of scripts/benchmark, check, faults, reproduce and generate.

A subcommand is a function that takes its flags as keyword arguments. It fails by returning False, and refuses
its arguments by raising `argparse.ArgumentError`. Its docstring is its `--help`, whose first line goes into
the command's list. To add one, write the function and give it a line in `COMMANDS`.

Docstrings are read from the source, and a module is imported only to run it, so no `--help` loads torch.
"""

import argparse
import ast
import importlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]

# These two packages always come from this checkout, even if PYTHONPATH names another for `peer` and `dht`.
# Forked peers run these lines too.
for package in ("scripts", "tests"):
    importlib.import_module(package).__path__ = [str(REPOSITORY / package)]


def flag(name: str, help: str, **options: Any) -> tuple[str, dict[str, Any]]:
    """The arguments of `add_argument`. A default is shown in the help, and gives the flag its type."""
    if (default := options.get("default")) not in (None, ""):
        options["type"] = type(default[0] if isinstance(default, list) else default)
        help += " Default: %(default)s"
    return name, options | {"help": help}


REPORT_ONLY = flag("--report-only", "Show what has finished, and run nothing.", action="store_true")
OUT = flag("--out", "Where the figures and plots are kept.", default=Path("runs/reproduction"))
DOCS = flag(
    "--docs",
    "Python's documentation in HTML, with its _sources.",
    default=Path("/usr/share/doc/python3.11/html"),
)
FAST = flag(
    "--fast", "Compile the passes, and compute in bf16 if the processor has that.", action="store_true"
)
ONLY = flag("--only", "A regular expression for the names of the tables to work on.", default="")
SUITE = [
    flag("--out", "Where the measurements are kept.", default=Path("runs/benchmark")),
    flag("--only", "A regular expression for their names, such as 'base, int8'.", default=""),
    flag("--jobs", "Measurements at once. Slow links leave cores idle.", default=1),
    REPORT_ONLY,
    flag("--measure", argparse.SUPPRESS),
    flag("--scratch", argparse.SUPPRESS, type=Path),
]

# By command and subcommand: the function, as a path inside scripts/, and then its flags.
COMMANDS: dict[str, dict[str, list[Any]]] = {
    "benchmark": {
        "sync": ["benchmarks.suite.run_sync", *SUITE],
        "overlap": ["benchmarks.suite.run_overlap", *SUITE],
        "inner": ["benchmarks.suite.run_inner", *SUITE],
        "memory": ["benchmarks.suite.run_memory", *SUITE],
        "frozen": ["benchmarks.memory.frozen"],
        "loss": ["benchmarks.memory.loss"],
        "estimates": ["benchmarks.memory.estimates", flag("--only", "Part of the cases' names.", default="")],
        "codecs": ["benchmarks.codecs.speeds"],
        "all": ["benchmarks.suite.run_all", *SUITE],
        "data": [
            "benchmarks.data.preparing",
            flag("--tokenizer", "bytes, a Hub id or a folder.", default="bytes"),
            flag("--megabytes", "The sizes of the files.", nargs="+", default=[100, 1000]),
        ],
        "data-wait": ["drills.loopback.data_wait"],
        "packing": [
            "benchmarks.inner.packing",
            flag("--config", "A preset or a file.", default="tiny"),
            flag("--device", "Such as cuda.", default="cpu"),
            flag("--compile", "As for peer.run.", action="store_true"),
            flag("--steps", "Timed steps of each layout.", default=20),
            flag("sets", "Changes to the spec.", nargs="*", metavar="KEY=VALUE"),
        ],
    },
    "check": {
        "export": [
            "checks.export.check",
            flag("--old-python", "Has transformers 4.57.", required=True, metavar="PYTHON"),
            flag("--converter", "llama.cpp's convert_hf_to_gguf.py.", required=True, type=Path),
            flag("--dtype", "As for peer.export.", default="fp32"),
            flag("--model", "An export to ask, instead of tuning one.", type=Path, metavar="FOLDER"),
        ],
        "finetune": [
            "checks.finetune.two_peers",
            flag("case", "Default: both.", nargs="?", choices=["lora", "full"]),
        ],
        "facts": ["checks.facts.check", flag("--seed", "The run's.", default=0)],
        "frozen": ["checks.finetune.frozen_dtypes"],
        "special-tokens": ["checks.finetune.special_tokens"],
        "experts": [
            "checks.experts.three_experts",
            flag("--out", "Where the models and their losses are kept.", default=Path("runs/experts")),
            DOCS,
            flag(
                "--german", "Quotations, as for fortune.", default=Path("/usr/share/games/fortunes/de/zitate")
            ),
        ],
        "templates": [
            "checks.templates.check",
            flag("folder", "It has .jinja files.", type=Path),
            flag("--only", "A regular expression for the templates' names.", default=""),
            flag("--verbose", "Show what is learnt of each chat.", action="store_true"),
        ],
        "forecast": ["checks.volunteer.forecast", flag("case", "See above.", choices=["config", "live"])],
        "caps": ["checks.volunteer.caps"],
        "idle": ["checks.volunteer.when_idle"],
        "nat": ["checks.volunteer.behind_nats"],
        "monitoring": [
            "checks.monitoring.check",
            flag("case", "See above.", choices=["frozen", "outage", "page", "rounds"]),
        ],
        "gpu": [
            "checks.gpu.check_gpu",
            flag(
                "--device", "cpu rehearses the checks without a GPU.", choices=["cuda", "cpu"], default="cuda"
            ),
            flag("--only", "Run the checks whose names contain this.", default="", metavar="TEXT"),
        ],
    },
    "faults": {
        "simulate": [
            "drills.simulate.run",
            flag("--seeds", "How many schedules.", default=1000),
            flag("--first", "The first seed.", default=0),
            flag("--peers", "A fixed swarm size. Default: 2 to 16, by the seed.", type=int),
            flag("--orders", "The owner gives orders, and a member forges some.", action="store_true"),
            flag("--changes", "Orders change the codec, the rounds and the batch.", action="store_true"),
            flag("--edge", "Only edge peers have faults, which may abort no attempt.", action="store_true"),
            flag("--forks", "Long partitions, whose branches must be merged.", action="store_true"),
            flag("--public", "A public run, with strangers who misbehave.", action="store_true"),
            flag("--jobs", "Processes. Default: one a core.", type=int),
            flag("--replay", "Print all that happens in one schedule.", type=int, metavar="SEED"),
        ],
        "simulate-large": [
            "drills.simulate.large",
            flag("--peers", "Online at any time.", default=1000),
            flag("--rounds", "How many.", default=12),
            flag("--core-trains", "Otherwise the core peers have --no-train.", action="store_true"),
        ],
        "fuzz": [
            "drills.fuzz.run",
            flag("--seconds", "For each parser.", default=10.0),
            flag("--seed", "It picks the changes.", default=0),
        ],
        "strangers": ["drills.strangers.run", flag("--keys", "In the crowd.", default=50)],
        "kills": ["drills.loopback.kills"],
        "freezes": ["drills.loopback.freezes"],
        "failed-rounds": ["drills.loopback.failed_rounds"],
        "founders": ["drills.loopback.founders"],
        "hub": ["drills.loopback.hub"],
        "random": [
            "drills.chaos.random_faults",
            flag("--minutes", "For how long.", default=30),
            flag("--seed", "It picks the faults.", default=0),
        ],
        "split": ["drills.chaos.split"],
        "newcomer": ["drills.chaos.newcomer"],
        "slow-links": ["drills.chaos.slow_links"],
        "edge-churn": ["drills.tiers.edge_churn"],
        "open-churn": ["drills.tiers.open_churn"],
        "one-slow-link": ["drills.tiers.one_slow_link"],
        "core-kills": ["drills.tiers.core_kills"],
        "many-peers": [
            "drills.many_peers.run",
            flag("--peers", "How many.", default=208),
            flag("--rounds", "Under churn.", default=20),
        ],
    },
    "reproduce": {
        "paper": [
            "reproduction.paper.reproduce",
            OUT,
            DOCS,
            ONLY,
            REPORT_ONLY,
            flag("--count-bytes", argparse.SUPPRESS, action="store_true"),
        ],
        "friends": ["reproduction.friends.run", OUT, DOCS, ONLY],
        "public": [
            "reproduction.public.run",
            OUT,
            DOCS,
            flag("--only", "A regular expression for the cases' names.", default=""),
            FAST,
            REPORT_ONLY,
        ],
        "grids": ["reproduction.grids.run", OUT, DOCS, ONLY, FAST, REPORT_ONLY],
        "sweep": [
            "reproduction.sweep.sweep",
            flag("grid", "A key, and its values with spaces between.", nargs="*", metavar="KEY=VALUES"),
            OUT,
            DOCS,
            FAST,
        ],
    },
    "generate": {
        "reference": ["generators.reference.write"],
        "folders": ["generators.folders.write", flag("out", "A folder that does not exist yet.", type=Path)],
        "screenshot": ["checks.monitoring.screenshot"],
    },
}


def docstring_of(function: str) -> str:
    *module, name = function.split(".")
    source = ast.parse(REPOSITORY.joinpath("scripts", *module).with_suffix(".py").read_bytes())
    (definition,) = [node for node in source.body if getattr(node, "name", None) == name]
    return ast.get_docstring(definition)


def main(command: str, *args: str) -> int:
    new_parser = partial(argparse.ArgumentParser, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser = new_parser(f"scripts/{command}", epilog="subcommands:\n")
    subparsers = parser.add_subparsers(
        required=True, metavar="SUBCOMMAND", help="each has its own --help", parser_class=new_parser
    )
    for name, (function, *flags) in COMMANDS[command].items():
        text = docstring_of(function)
        parser.epilog += f"  {name:16}{text.splitlines()[0]}\n"
        subparser = subparsers.add_parser(name, description=text)
        subparser.set_defaults(chosen=(function, subparser))
        for flag_name, options in flags:
            subparser.add_argument(flag_name, **options)

    arguments = vars(parser.parse_args(args or ["--help"]))
    function, subparser = arguments.pop("chosen")
    module, _, name = f"scripts.{function}".rpartition(".")
    try:
        return int(getattr(importlib.import_module(module), name)(**arguments) is False)
    except argparse.ArgumentError as error:
        subparser.error(str(error))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
