"""Generated traffic, for when there is no trace."""

from random import Random

from tidegate.sim.traces.rows import MOONCAKE_BLOCK_TOKENS, Row

# Name, priority and share of the traffic.
TENANTS = (("support", 0, 0.1), ("search", 1, 0.1), ("crawler", 1, 0.8))
SYSTEM_PROMPTS = 8


def chat_traffic(rate: float, seconds: float, rng: Random) -> list[Row]:
    """Poisson arrivals, log-normal lengths (about 4,000 tokens in and 200 out), and a tenant that floods."""
    rows: list[Row] = []
    now = 0.0
    while now < seconds:
        ((tenant, priority, _),) = rng.choices(TENANTS, [share for _, _, share in TENANTS])
        prompt_tokens = MOONCAKE_BLOCK_TOKENS + min(round(rng.lognormvariate(7.9, 0.7)), 30_000)
        output_tokens = min(1 + round(rng.lognormvariate(5.1, 0.6)), 1000)
        system_prompt = (rng.randrange(SYSTEM_PROMPTS),)
        rows.append(Row(now, prompt_tokens, output_tokens, system_prompt, tenant=tenant, priority=priority))
        now += rng.expovariate(rate)
    return rows
