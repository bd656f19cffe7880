"""One cell of the grid: a fleet, its traffic and its targets."""

from typing import Literal, NamedTuple

from msgspec import Struct

from tidegate.sim.profile import Profile

TrafficKind = Literal["chat", "shared", "embeddings", "bursts", "tenants"]
URGENT, QUIET, BULK = "urgent", "quiet", "bulk"
UNLIMITED_SLOTS = 4096  # more than any cell fills


class Targets(NamedTuple):
    first_token_s: float
    gap_s: float


class Lengths(Struct, frozen=True):
    """Log-normal, and cut off at the longest."""

    median_tokens: int
    spread: float  # the standard deviation of the logarithm
    longest_tokens: int


class Traffic(Struct, frozen=True, kw_only=True):
    kind: TrafficKind
    streams: bool
    prompts: Lengths  # without the shared prefix
    answers: Lengths
    max_output_tokens: int | None
    prefix_tokens: int = 0
    prefixes_per_engine: float = 0.0
    embedding_share: float = 0.0

    @property
    def longest_prompt_tokens(self) -> int:
        return self.prefix_tokens + self.prompts.longest_tokens


class Schedule(Struct, frozen=True, kw_only=True):
    """Its times count only while requests arrive. `clock_s` adds the silences."""

    requests_per_s: float
    warm_up_s: float
    scored_s: float
    cool_down_s: float  # the last scored requests must meet the same load as the others
    burst_s: float | None = None
    silence_s: float = 0.0

    @property
    def busy_s(self) -> float:
        return self.warm_up_s + self.scored_s + self.cool_down_s

    def clock_s(self, busy_s: float) -> float:
        return busy_s if self.burst_s is None else busy_s + busy_s // self.burst_s * self.silence_s


class Cell(Struct, frozen=True, kw_only=True):
    seed: int
    profiles: tuple[Profile, ...]  # engines take them in turn
    engines: int
    reports: bool
    traffic: Traffic
    targets: dict[str, Targets]  # by tenant; empty if there are none
    load: float  # the rate of arrivals over the capacity; with bursts, during one
    schedule: Schedule
    slowest_answer_s: float  # the longest prompt and answer, at capacity

    @property
    def fleet(self) -> list[Profile]:
        return [self.profiles[index % len(self.profiles)] for index in range(self.engines)]

    @property
    def signals(self) -> str:
        if self.traffic.streams:
            return "both" if self.reports else "streams"
        return "reports" if self.reports else "neither"

    def describe(self) -> str:
        traffic = self.traffic
        fleet = " + ".join(_describe_engines(each, self.fleet.count(each)) for each in self.profiles)
        prefix = f"{traffic.prefix_tokens}+" if traffic.prefix_tokens else ""
        lengths = f"{prefix}{traffic.prompts.median_tokens} in, {traffic.answers.median_tokens} out"
        targets = ", ".join(
            f"{each.first_token_s:.2f} s/{each.gap_s * 1000:.0f} ms"
            for each in dict.fromkeys(self.targets.values())
        )
        return (
            f"{self.load:.2f}x {traffic.kind} ({lengths}); signals {self.signals}; "
            f"targets {targets or 'none'}; {fleet}"
        )


def _describe_engines(profile: Profile, count: int) -> str:
    slots = "unlimited" if profile.max_sequences == UNLIMITED_SLOTS else profile.max_sequences
    traits = [
        f"step {profile.step_s * 1000:.0f} ms",
        f"prefill {1 / profile.prefill_token_s:.0f}/s",
        f"{slots} slots{' known' if profile.slots_known else ''}",
    ]
    if not profile.hosted:
        traits.append(f"KV {profile.kv_tokens / 1000:.0f}k")
    if profile.event_tokens > 1:
        traits.append(f"{profile.event_tokens} tokens an event")
    return f"{count} {profile.name} ({', '.join(traits)})"
