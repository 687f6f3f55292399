"""Notices when the run that a watcher sees is not a continuation of what it saw before, and says why.

The owner may have rolled the run back, another branch may have won a fork, or the only peers that answer may
be behind. Each takes rounds and tokens off the page. We compare summaries, rather than ask a peer what
happened to it, because the change may lie between two peers that we asked in turn.
"""

import time

from peer.storage.tally import MAX_ENTRIES
from peer.swarm.summary import Summary


class BranchChanges:
    def __init__(self, first: Summary) -> None:
        self._furthest = first  # of the branch that is shown
        self._change = ""  # the newest

    def after(self, summary: Summary, now: float) -> str:
        """Takes the newest summary and the Unix time, and returns what the page should say, if anything."""
        before, head = self._furthest.head, summary.head
        when = time.strftime("At %H:%M on %d %b", time.localtime(now))
        if before and head:
            lost, gained = (
                _has_more_tokens(self._furthest, summary),
                _has_more_tokens(summary, self._furthest),
            )
            if summary.rollback and summary.rollbacks > self._furthest.rollbacks:
                change = f"the owner rolled the run back to round {summary.rollback.round:,}"
                self._change = f"{when}, {change}. The later rounds and their tokens were dropped."
            elif _commits_differ(self._furthest, summary) or (lost and gained):
                change = f"the run had split, and this page changed to another branch at round {head.round:,}"
                self._change = f"{when}, {change}. Rounds and tokens that only the old one had were dropped."
            elif lost:
                return (
                    f"The run had reached round {before.round:,}, but the peers that answer are at round "
                    f"{head.round:,}. The later rounds and their tokens are not shown."
                )
        if head:
            self._furthest = summary
        return self._change


def _commits_differ(one: Summary, other: Summary) -> bool:
    commits = {mark.round: mark.commit for mark in one.marks}
    return any(commits.get(mark.round, mark.commit) != mark.commit for mark in other.marks)


def _has_more_tokens(one: Summary, other: Summary) -> bool:
    """In all, or for any contributor. Along one branch, none of these ever shrinks."""
    assert one.head
    assert other.head
    if one.head.total_tokens > other.head.total_tokens:
        return True
    if MAX_ENTRIES in (len(one.credits), len(other.credits)):  # A full list drops its smallest.
        return False
    tokens = {each.peer: each.tokens for each in other.credits}
    return any(each.tokens > tokens.get(each.peer, 0) for each in one.credits)
