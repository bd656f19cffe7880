from random import Random
from statistics import fmean

import pytest
from msgspec import structs

from tidegate.config.errors import ConfigError
from tidegate.engine.scheduler import Scheduler
from tidegate.live.fit import Observation, fit_profile, predict
from tidegate.sim.profile import DEFAULT_PRESET, load_profile, preset_names
from tidegate.sim.traces.rows import Row
from tidegate.sim.traces.synthetic import chat_traffic

H100 = load_profile(DEFAULT_PRESET)


def test_a_lone_request_takes_what_its_steps_cost():
    ((first_token_s, end_s),) = predict(H100, [Row(5.0, 1000, 101)])
    bare_s = H100.step_s + H100.sequence_s
    assert first_token_s == pytest.approx(bare_s + 999 * H100.prefill_token_s)
    assert end_s - first_token_s == pytest.approx(
        100 * bare_s + sum(range(1000, 1100)) * H100.context_token_s
    )


def test_only_a_shared_prefix_is_free():
    blocks = [(1, 2, 3, 4), (1, 2, 3, 9), (5, 6, 7, 8), (), ()]
    rows = [Row(float(index), 2048, 1, ids) for index, ids in enumerate(blocks)]
    cold, warm, *others = (times.first_token_s for times in predict(H100, rows))
    assert cold - warm == pytest.approx(1536 * H100.prefill_token_s, rel=0.01)
    assert others == pytest.approx([cold] * 3)


@pytest.mark.parametrize("kv_tokens", [430_000, 20_000])
def test_skipping_ahead_changes_no_time(monkeypatch, kv_tokens):
    profile = structs.replace(H100, kv_tokens=kv_tokens)
    rows = [row for row in chat_traffic(5, 10, Random(1)) if row.prompt_tokens < 15_000]
    skipping = predict(profile, rows)
    monkeypatch.setattr(Scheduler, "steady_steps", lambda _: 0)
    for skipped, stepped in zip(skipping, predict(profile, rows), strict=True):
        assert skipped == pytest.approx(stepped, abs=1e-9)


def test_a_fit_predicts_traffic_that_it_has_not_seen():
    truth = structs.replace(H100, step_s=0.02, sequence_s=3e-4, context_token_s=4e-7, prefill_token_s=1e-4)
    truth, rng = structs.replace(truth, step_tokens=512), Random(0)

    def traffic():
        arrivals_s = sorted(rng.uniform(0, 20) for _ in range(50))
        return [Row(arrival_s, rng.choice((50, 500, 4000)), rng.randint(5, 60)) for arrival_s in arrivals_s]

    def mean_times(profile):
        return [fmean(column) for column in zip(*predict(profile, unseen), strict=True)]

    seen, unseen = traffic(), traffic()
    episode = list(map(Observation, seen, predict(truth, seen)))
    fit = fit_profile([episode], [structs.replace(H100, step_tokens=tokens) for tokens in (2048, 512)])
    assert fit.profile.step_tokens == 512
    assert mean_times(fit.profile) == pytest.approx(mean_times(truth), rel=0.05)


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_says_where_its_figures_come_from(name):
    profile = load_profile(name)
    assert {"estimated": "estimate", "measured": "Fitted"}[profile.basis] in profile.source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version"),
        ('version = 1\nname = "x"\nstep_ms = 6', "step_ms"),
        ("version 1", "line 1"),
    ],
)
def test_a_bad_profile_is_explained(tmp_path, text, message):
    (path := tmp_path / "profile.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_profile(str(path))
