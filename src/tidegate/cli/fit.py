"""`tidegate fit`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import uvloop
from msgspec import structs

from tidegate.cli import replay, traffic
from tidegate.config.errors import ConfigError
from tidegate.config.urls import canonical_url
from tidegate.core.types.numbers import Count
from tidegate.live.replay import open_sender
from tidegate.sim.profile import DEFAULT_PRESET, Profile, load_profile
from tidegate.sim.traces.reading import read_trace
from tidegate.sim.traces.rows import Row

if TYPE_CHECKING:
    from tidegate.live.fit import Episode

USUAL_STEP_TOKENS = (2048, 256, 512, 8192)
# A small cache is modelled in the engines' own blocks. In a large one, they would only cost time.
SMALL_BLOCK_TOKENS, SMALL_CACHE_TOKENS = 16, 131_072
_CAPACITY_FLAGS = {
    "kv_tokens": ("--kv-tokens", "Size of the KV cache."),
    "max_sequences": ("--max-num-seqs", "Sequences run at once."),
    "context_tokens": ("--max-model-len", "Longest prompt plus answer."),
    "step_tokens": (
        "--max-num-batched-tokens",
        "Tokens in one step. Default: the usual value that fits best.",
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("log", nargs="?", metavar="LOG", help="A file that `serve --request-log` wrote.")
    help = (
        "Without LOG, an idle engine to send about a minute of load. With it, the engine in the log to fit."
    )
    parser.add_argument("--url", help=help)
    parser.add_argument("--output", metavar="FILE", help="Where the profile goes. Default: standard output.")
    replay.add_server_flags(parser)
    add = traffic.checked_flags(
        parser, f"capacity; by default as the engine reports, or as in {DEFAULT_PRESET}"
    )
    for field, (flag, help) in _CAPACITY_FLAGS.items():
        add(flag, Count, "N", help, dest=field)


def run(flags: Namespace) -> int:
    if flags.log is None and flags.url is None:
        raise ConfigError("Give a request LOG, or the --url of an engine. See `tidegate fit --help`.")
    traffic.check_output(flags.output, "--output")
    traffic.require_extra("A fit", "scipy", "fit")
    from tidegate.live.fit import fit_profile

    shape, episodes = _from_log(flags) if flags.log else uvloop.run(_from_engine(flags))
    if shape.kv_tokens < SMALL_CACHE_TOKENS:
        shape = structs.replace(shape, block_tokens=SMALL_BLOCK_TOKENS)
    step_tokens = [flags.step_tokens] if flags.step_tokens else USUAL_STEP_TOKENS
    print("Fitting the step costs", file=sys.stderr)
    fit = fit_profile(episodes, [structs.replace(shape, step_tokens=tokens) for tokens in step_tokens])
    source = f"Fitted to {fit.requests} requests {shape.source}, with a mean error of {fit.mean_error:.1%}."
    text = msgspec.toml.encode(structs.replace(fit.profile, basis="measured", source=source)).decode()
    if flags.output is None:
        print(text, end="")
    else:
        print(source, file=sys.stderr)
        traffic.write_output(flags.output, text)
    return 0


def _from_log(flags: Namespace) -> tuple[Profile, list[Episode]]:
    from tidegate.live.fit import episode_from_log

    rows = read_trace(flags.log)
    served = Counter(row.timing.engine for row in rows if row.timing is not None)
    if not served:
        raise ConfigError(f"{flags.log}: it has no engine's times. A fit needs Tidegate's own request log.")
    engine = canonical_url(flags.url, "--url") if flags.url else served.most_common(1)[0][0]
    if engine not in served:
        raise ConfigError(f"--url: the log's engines are {', '.join(served)}.")
    episode = episode_from_log(rows, engine)
    name, source = episode[0].row.model, f"in {Path(flags.log).name}"
    return _with_flags(structs.replace(load_profile(DEFAULT_PRESET), name=name, source=source), flags), [
        episode
    ]


async def _from_engine(flags: Namespace) -> tuple[Profile, list[Episode]]:
    from tidegate.live.survey import reported_capacity, survey

    server = replay.target(flags)
    shape = structs.replace(load_profile(DEFAULT_PRESET), source="sent to the engine")
    shape = _with_flags(await reported_capacity(server.url, server.config.api_key, shape), flags)
    print(f"Timing {server.url}", file=sys.stderr)
    async with open_sender(server, Row(0.0, 1, 1)) as sender:
        return shape, await survey(sender, shape)


def _with_flags(shape: Profile, flags: Namespace) -> Profile:
    return structs.replace(
        shape, **{field: getattr(flags, field) or getattr(shape, field) for field in _CAPACITY_FLAGS}
    )
