import pytest

from tidegate.core.queue.bounds import Places
from tidegate.core.queue.quotas import Quotas
from tidegate.sim.chaos import run_chaos


# Seeds 15 and 82 have prefill engines with a longer context than any decode engine.
@pytest.mark.parametrize("seed", [*range(30), 82])
def test_the_books_balance_under_faults_and_everything_drains(seed):
    assert run_chaos(seed)[-1].in_time


@pytest.mark.parametrize(("part", "method"), [(Places, "give_back"), (Quotas, "settle")])
def test_a_leak_is_found_and_the_command_to_repeat_it_is_printed(tidegate, monkeypatch, part, method):
    assert tidegate("simulate", "--chaos", "--seed", 15).status == 0
    monkeypatch.setattr(part, method, lambda *_: None)
    failed = tidegate("simulate", "--chaos", "--seed", 15)
    assert failed.status == 1
    assert failed.err.endswith("tidegate simulate --chaos --seed 15\n")
