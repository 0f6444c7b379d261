"""The log, and the count of reuse that is taken from it."""

import itertools

import pytest

from llmhelper.server.usage import Usage
from llmhelper.status import Reuse
from llmhelper.supervisor import journal
from llmhelper.telemetry.ledger import Ledger


def test_the_log_rotates_and_a_follower_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_ROTATE_AT", 100)
    log, lines = journal.Journal(tmp_path), [f"line {n:04}" for n in range(36)]
    log.write("first\n")
    follower = journal.read_log(tmp_path, last=1, follow=True)
    assert next(follower) == "first"

    for start in range(0, len(lines), 9):
        batch = lines[start : start + 9]
        for line in batch:
            log.write(line + "\n")
        assert list(itertools.islice(follower, len(batch))) == batch

    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 250
    assert list(journal.read_log(tmp_path, last=12, follow=False)) == lines[-12:]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_our_own_request_is_left_out_whichever_report_comes_first(order):
    ledger, same = Ledger(), Usage(100, 8)
    events = [lambda: ledger.own(same), lambda: ledger.logged(same), lambda: ledger.logged(same)]

    for index in order:
        events[index]()

    assert ledger.totals == Reuse(requests=1, reused_tokens=100, read_tokens=8)
