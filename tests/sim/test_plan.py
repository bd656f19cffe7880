import tomllib

import pytest

TARGETS = ("--ttft-slo-ms", 1000, "--tpot-slo-ms", 50)


def test_it_finds_the_fewest_engines_and_writes_a_configuration(tidegate, write_trace, tmp_path):
    trace, output = write_trace(300, 50, prompt=8000, output=5), tmp_path / "planned.toml"
    flags = (*TARGETS, "--policy", "power_of_two", "--api-key", "hush", "--max-num-seqs", 64)
    plan = tidegate("plan", trace, *flags, "--output", output, "--json").json
    assert plan["engines"] == 5  # 20 prompts a second, of 0.22 s each

    def in_time(engines):
        return tidegate("simulate", trace, "--config", output, "--engines", engines, "--json").json["in_time"]

    assert in_time(4) < 0.99 <= in_time(5)
    assert tomllib.loads(output.read_text()) == {
        "ttft_slo_ms": 1000,
        "tpot_slo_ms": 50,
        "policy": "power_of_two",
    }
    assert tidegate("check", output).status == 0


def test_it_finds_the_most_traffic_also_from_a_short_trace(tidegate, write_trace):
    plan = tidegate(
        "plan", write_trace(10, 400, prompt=8000, output=2), *TARGETS, "--engines", 1, "--json"
    ).json
    assert plan["offered_requests_s"] == pytest.approx(1 / 0.225, rel=0.08)


def test_the_answer_and_the_configuration_are_printed(tidegate, write_trace):
    printed = tidegate("plan", write_trace(5, 1000), *TARGETS).out
    assert printed.startswith("One engine serves")
    assert "ttft_slo_ms = 1000" in printed


@pytest.mark.parametrize(
    ("flags", "message"), [((), "needs a target"), (("--tpot-slo-ms", 1), "has the fleet to itself")]
)
def test_a_question_without_an_answer_is_explained(tidegate, write_trace, flags, message):
    status, _, err = tidegate("plan", write_trace(5, 1000), *flags)
    assert status == 2 and message in err
