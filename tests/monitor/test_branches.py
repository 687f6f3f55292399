"""What the page says when rounds and tokens that it has shown go away."""

from dataclasses import replace

import pytest

from peer.monitor.dashboard import BranchChanges
from peer.net.metrics_gossip import Mark
from peer.net.summary import ContributorSummary, Rollback
from tests.golden.samples import SUMMARY
from tests.protocol.samples import STATE, A, B, digest


def at(round, ours, theirs, branch="", **changes):
    """A summary with A's and B's tokens, which marks the last three rounds."""
    marks = tuple(Mark(n, digest(f"{branch}{n}")[:12], STATE) for n in range(round - 2, round + 1))
    head = replace(SUMMARY.head, round=round, total_tokens=ours + theirs)
    credits = ContributorSummary(A, "", ours), ContributorSummary(B, "", theirs)
    return replace(SUMMARY, head=head, marks=marks, credits=credits, **changes)


@pytest.mark.parametrize(
    "later", [at(10, 50, 50), at(11, 50, 60), at(99, 500, 500), replace(SUMMARY, head=None)]
)
def test_a_run_that_goes_on_needs_no_word(later):
    assert BranchChanges(at(10, 50, 50)).after(later, 0) == ""


@pytest.mark.parametrize(
    ("later", "said"),
    [
        (at(11, 55, 55, "other"), "changed to another branch at round 11."),
        (at(9, 45, 45, "other"), "changed to another branch at round 9."),
        (at(99, 40, 900, "other"), "changed to another branch at round 99."),
        (at(5, 25, 25, rollback=Rollback(1, 4)), "rolled the run back to round 4."),
        (at(99, 500, 500, "other", rollback=Rollback(1, 4)), "rolled the run back to round 4."),
    ],
)
def test_a_change_of_branch_is_said_and_stays(later, said):
    changes = BranchChanges(at(10, 50, 50))
    assert said in (first := changes.after(later, 0))
    assert changes.after(later, 120) == first


def test_a_peer_that_is_behind_is_said_to_be_until_it_has_caught_up():
    changes = BranchChanges(at(10, 50, 50, rollback=Rollback(1, 4)))
    said = [changes.after(at(n, 5 * n, 5 * n, rollback=Rollback(1, 4)), 0) for n in (5, 9, 10)]
    assert ["had reached round 10" in each for each in said[:2]] == [True, True]
    assert said[2] == ""
