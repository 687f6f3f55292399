"""What users' programs rely on. A later release may add to it, but takes nothing away and widens no type."""

import argparse
import json
import typing
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import peer
from dht import bootstrap
from peer import admin, chat, check, eval, export, local, merge, run, status
from peer.config.machine import MachineSettings
from peer.config.options import Options
from peer.config.spec import RunSpec, from_wire
from peer.monitor import session
from peer.monitor.check import CheckResult
from peer.monitor.overview import Overview, overview_of
from tests.golden import samples
from tests.storage.samples import wire_spec

HERE = Path(__file__).parent / "v1" / "interface"


def pinned(name):
    return (HERE / f"{name}.txt").read_text().splitlines()


def flags_of(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags_of(inner, f"{command} {name}")
        else:
            value = {0: "", "+": " VALUE..."}.get(action.nargs, " VALUE")
            yield from (f"{command} {flag}{value}" for flag in action.option_strings)


def types_in(kind):
    """Each place in the JSON of a class, as in `.peers[].name`, with a type that it may have."""
    schema = TypeAdapter(kind).json_schema()

    def walk(node, path):
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        for choice in node.get("anyOf", ()):
            yield from walk(choice, path)
        if "type" in node:
            yield path or ".", node["type"]
        for key, child in node.get("properties", {}).items():
            yield from walk(child, f"{path}.{key}")
        if node.get("items"):
            yield from walk(node["items"], f"{path}[]")

    return set(walk(schema, ""))


def types_of(value, path=""):
    """The same, for one value."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
    found = {(path or ".", names.get(type(value), "null"))}
    if isinstance(value, dict):
        return found.union(*(types_of(child, f"{path}.{key}") for key, child in value.items()))
    if isinstance(value, list):
        return found.union(*(types_of(child, f"{path}[]") for child in value))
    return found


def names():
    for command in (run, local, status, eval, chat, export, merge, check, admin, bootstrap):
        yield from flags_of(command.build_parser(), command.__name__)
    yield from (f"peer.admin set {key}" for key in admin.KEYS)
    yield from (f"spec {path}" for path, _ in types_in(RunSpec))
    yield from (f"machine {key}" for key in MachineSettings.model_fields)
    yield from (f"library option {key}" for key in typing.get_type_hints(Options))
    yield from (f"library {name}" for name in peer.__all__)
    yield from (f"library DiLoCo.{name}" for name in vars(peer.DiLoCo) if not name.startswith("_"))


def assert_kept(name, types):
    promised = {tuple(line.split()) for line in pinned(name)}
    places = {place for place, _ in promised}
    assert places - {place for place, _ in types} == set(), "these are gone"
    assert {each for each in types if each[0] in places} - promised == set(), "these types are new"


def test_flags_keys_and_the_librarys_names_stay():
    assert set(pinned("names")) - set(names()) == set()


@pytest.mark.parametrize(("name", "kind"), [("status", Overview), ("check", CheckResult)])
def test_the_fields_of_json_keep_their_types(name, kind):
    assert_kept(name, types_in(kind))


def test_peer_status_prints_those_fields_and_the_historys(monkeypatch, capsys):
    async def look_once(*_, **__):
        return overview_of(from_wire(wire_spec()), [samples.SUMMARY], lambda _: ()), samples.ROWS

    monkeypatch.setattr(session, "look_once", look_once)
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert status.main(["--initial-peers", samples.ADDRESS, "--json", "--history"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert_kept("history", types_of(printed.pop("history")))
    assert_kept("status", types_of(printed))
