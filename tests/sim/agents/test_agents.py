"""`simulate` and `plan` with `--agents`."""

import json
import tomllib

import pytest
from msgspec import structs, toml

from tests.promises.surface import STORED
from tests.support.sessions import session, write_lines
from tidegate.sim.profile import load_profile

SHORT = ("--duration-secs", 30)
# Engines then serve in the order of arrival, and refuse nothing.
UNPACED = ("--pacing", "off")


@pytest.fixture
def sessions(tmp_path):
    return write_lines(tmp_path, session(100, growth=64))


def test_agents_wait_for_answers_and_find_their_histories_cached(tidegate, sessions):
    report = tidegate("simulate", sessions, "--agents", 3, *SHORT, "--json").json
    assert report["turns_min"] == pytest.approx(3 * 60 / 1.08, rel=0.06)
    assert report["cached"] > 0.9
    assert (report["agents"], report["seconds"], report["errors_shown"]) == (3, 24, 0)


def test_a_request_log_plays_by_its_sessions_and_its_own_targets(tidegate, tmp_path):
    records = map(json.loads, (STORED / "requests.jsonl").read_text().splitlines())
    log = write_lines(
        tmp_path, *(each | {"session": 7 if each["tenant"] == "a" else None} for each in records)
    )
    done = tidegate("plan", log, "--agents", 2, "--duration-secs", 5, "--json")
    assert (done.json["engines"], done.json["in_time"]) == (1, 1)
    assert done.json["cached"] > 0.3 and "left out 6 requests" in done.err


def test_the_seed_fixes_the_run_and_sessions_are_generated_without_a_trace(tidegate):
    def printed(seed):
        return tidegate("simulate", "--agents", 3, *SHORT, "--seed", seed).out

    first = printed(1)
    assert first == printed(1) != printed(2)
    assert "generated" in first and "Slowest tenth" in first


def test_turns_name_their_session_to_the_core(tidegate, tmp_path):
    trace = write_lines(tmp_path, session(40, growth=6400 // 4, think_s=2))
    flags = ("simulate", trace, "--agents", 4, "--engines", 8, *SHORT, *UNPACED, "--policy", "session_aware")
    named, unnamed = (tidegate(*flags, "--json", *more).json for more in ((), ("--no-session-ids",)))
    assert named["cached"] > 0.8 > unnamed["cached"]


def test_a_sticky_router_spreads_sessions_and_keeps_each_on_its_engine(tidegate, tmp_path):
    trace = write_lines(tmp_path, session(300, first=110_080, growth=0))  # an engine holds three
    flags = ("--agents", 9, "--engines", 3, "--duration-secs", 40, "--warm-up-secs", 25, "--json")
    sticky, unlimited = tidegate("simulate", trace, *flags, "--compare").json["compared"]
    assert sticky["name"] == "sticky" and sticky["cached"] > 0.95
    assert sticky["turns_min"] > 2 * unlimited["turns_min"]


def test_a_sticky_session_leaves_an_engine_that_has_died(tidegate, sessions):
    flags = ("--agents", 4, "--engines", 2, *SHORT, "--fault", "die:0@4", "--compare", "sticky", "--json")
    (sticky,) = tidegate("simulate", sessions, *flags).json["compared"]
    assert sticky["slowest_tenth_turns_min"] > 30


def test_refusals_are_retried_until_the_fleet_returns(tidegate, sessions):
    def run(retries):
        outage = ("--fault", "die:0@10+5", "--max-waiting-queue-length", 0, "--retries", retries)
        return tidegate("simulate", sessions, "--agents", 2, *SHORT, *outage, "--json").json

    patient, impatient = run(20), run(0)
    assert patient["refusals"] > 0 and patient["errors_shown"] == 0
    assert impatient["errors_shown"] == 2 and impatient["turns"] < patient["turns"]


def test_a_fleet_that_never_answers_still_gives_a_report(tidegate, sessions, tmp_path):
    flags = ("--agents", 2, *SHORT, "--fault", "stall:0@0", "--html", tmp_path / "page.html", "--json")
    report = tidegate("simulate", sessions, *flags).json
    assert (report["turns"], report["longest_wait_s"], report["cached"]) == (0, 30, None)


def test_the_page_and_the_sweep_hold_every_rival(tidegate, sessions, tmp_path):
    page = tmp_path / "page.html"
    flags = ("--agents", 2, "--duration-secs", 10, "--compare", "sticky", "--sweep", 2, "--html", page)
    report = tidegate("simulate", sessions, *flags, "--json").json
    assert [(run["name"], run["agents"]) for (run,) in report["sweep"]] == [("tidegate", 4), ("sticky", 4)]
    text = page.read_text()
    assert text.count("<svg") == 4 and "Errors shown" in text and "sticky" in text


def test_a_plan_finds_the_most_agents_and_the_fewest_engines(tidegate, tmp_path):
    # Every prompt is new and takes an engine 0.22 s, and no agent pauses: the fifth in line is late.
    trace = write_lines(tmp_path, session(1, first=8000, think_s=0, output=1))
    flags = (trace, "--duration-secs", 10, "--ttft-slo-ms", 1000, *UNPACED, "--max-num-seqs", 1, "--json")
    most = tidegate("plan", *flags, "--engines", 1).json
    assert most["agents"] == 4 and 5 in [trial["agents"] for trial in most["tried"]]
    assert tidegate("plan", *flags, "--engines", 1, "--agents", "most").json == most
    fewest = tidegate("plan", *flags, "--agents", 7, "--output", tmp_path / "plan.toml").json
    assert (fewest["engines"], fewest["agents"]) == (2, 7)
    assert tomllib.loads((tmp_path / "plan.toml").read_text())["ttft_slo_ms"] == 1000


def test_long_histories_need_a_profile_with_the_cost_of_attention(tidegate, tmp_path):
    def warns(tokens, attention_s):
        profile = structs.replace(load_profile("h100-8b"), attention_s=attention_s)
        (path := tmp_path / "profile.toml").write_bytes(toml.encode(profile))
        flags = ("--agents", 1, "--duration-secs", 1, "--profile", path)
        return "attention_s" in tidegate("simulate", write_lines(tmp_path, session(first=tokens)), *flags).err

    assert [warns(64_000, 0.0), warns(64_000, 1e-9), warns(6400, 0.0)] == [True, False, False]


def test_a_plan_prints_its_answer(tidegate, sessions):
    printed = tidegate("plan", sessions, "--agents", 2, *SHORT, "--ttft-slo-ms", 5000).out
    assert printed.startswith("One engine carries 2 agents") and "Longest wait" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("simulate FILE", "holds sessions, which agents play"),
        ("simulate --retries 0", "--retries needs --agents"),
        ("simulate --compare sticky", "sticky needs --agents"),
        ("simulate --agents 0", "--agents: expected `int` >= 1"),
        ("simulate --agents 2 --rate 5", "--rate does not go with --agents"),
        ("simulate --agents 2 --warm-up-secs 600", "lasts only 600 s"),
        ("simulate --agents 2 --chaos", "no --agents"),
        ("plan", "Give a TRACE"),
        ("plan FILE", "--engines N --agents most"),
        ("plan FILE --agents most", "--engines N --agents most"),
        ("plan FILE --agents 2 --engines 2", "--engines N --agents most"),
        ("plan FILE --agents 2", "needs a target"),
        ("plan FILE --engines 1 --duration-secs 5 --tpot-slo-ms 1 --pacing off", "even for one agent"),
        ("plan FILE --agents 2 --duration-secs 5 --tpot-slo-ms 1 --pacing off", "even on a fleet of 2"),
    ],
)
def test_mistakes_are_explained(tidegate, sessions, words, message):
    done = tidegate(*(sessions if word == "FILE" else word for word in words.split()))
    assert done.status == 2 and message in done.err
