import json

import pytest

from peer.protocol.invitations import PREFIX
from tests.processes.lab import LOOPBACK, spec, together

HERE = ["--threads=1", "--device=cpu"]


def test_a_check_foresees_a_live_runs_bytes_and_neither_joins_nor_uses_up_the_invitation(lab):
    stated = "--bandwidth-mbps=100"  # Otherwise they measure their links, in whichever round that falls.
    founder = lab.founder(
        "founder", *spec(model__config__hidden_size=128, outer__codec="fp32", swarm__access="invite"), stated
    )
    founder.await_event("round")
    invitation = lab.command("peer.admin", "--dir", founder.folder, "invite", "--name=a", "--uses=1").wait()
    invited = ["--invite", next(word for word in invitation.split() if word.startswith(PREFIX))]
    joining = ["--initial-peers", founder.address, *invited]
    found = json.loads(lab.command("peer.check", *joining, *HERE, "--json").wait().splitlines()[-1])
    assert found["run_id"] == founder.events("round")[0]["run_id"]
    assert found["reach"]["reachable"] is True
    assert found["obstacle"] is None
    assert "20 Mbit/s" in found["assumptions"][0]
    assert not (lab.root / "data").exists()
    assert json.loads((founder.folder / "memory.json").read_text())["known_peers"] == []

    joiner = lab.joiner("joiner", founder, *invited, stated)
    first = together([founder, joiner])["round"]
    real = joiner.await_event("round", round=together([founder, joiner], after=first + 1)["round"])
    for key in ("bytes_sent", "bytes_received"):
        assert found["predicted"][key] == pytest.approx(real[key], rel=0.1)


def test_chats_are_shown_with_what_is_learnt_and_a_link_that_is_too_slow_is_refused(lab):
    chat = [{"role": "user", "content": "Who?\x1b"}, {"role": "assistant", "content": "Me."}]
    (path := lab.root / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 20)
    flags = [
        *spec(swarm__max_sync_seconds=10, eval__prompts="Who?"),
        *HERE,
        "--host-maddrs",
        LOOPBACK,
        "--bandwidth-mbps=0.01",
    ]
    output = lab.command("peer.check", *flags, "--data", path).wait(1)
    assert "reads     23 tokens  User:\\nWho?\\x1b\\nAssistant:\\n\n" in output
    assert "learns     4 tokens  Me.<|endoftext|>\n  pads       5 tokens\n" in output
    assert "Reachable  not tested" in output
    assert "error: at 0.01 Mbit/s a sync takes" in output
    assert "can take part" not in output


def test_an_organiser_gets_a_forecast_for_a_model_that_no_machine_here_could_build(lab):
    model = spec(
        model__config__hidden_size=8192,
        model__config__intermediate_size=2**15,
        model__config__num_hidden_layers=64,
    )
    swarm = [
        "--peers=200",
        "--reachable=8",
        "--core-mbps=10000",
        "--bandwidth-mbps=1000",
        "--set=outer.codec=topk",
    ]
    output = lab.command("peer.check", *model, *swarm, *HERE, "--host-maddrs", LOOPBACK, "--json").wait()
    found = json.loads(output.splitlines()[-1])
    assert found["measured"]["parameters"] > 6e10
    update, predicted = found["measured"]["gradient_bytes"], found["predicted"]
    assert (predicted["tier"], predicted["core_peers"], predicted["bytes_sent"]) == ("edge", 8, update)
    assert predicted["core_disk_bytes"] == 24 * update
