"""Every constant of pacing, with its reason. docs/pacing.md explains the method.

None of them describes an engine or a kind of traffic: those are learned. `benchmarks.grid` judges a change.
"""

# Learning.

MEMORY_SAMPLES = 64
"""What is learned rests on about this many recent samples: enough to average noise, few enough to follow."""

FEW_SAMPLES = 8
"""So many samples are enough for a first opinion, and to outvote an odd one."""

MEMORY_S = 60.0
"""What has not been seen for this long is in doubt. It outlasts the pauses of people who chat."""

KEPT_LENGTHS = 256
"""Recent answers whose lengths are kept. With fewer, a chance of 1% could not be told from none."""

TICK_S = 0.025
"""How often waiters are tried again and an engine is sampled. Holding back cannot save a shorter wait."""

RIDGE = 0.2
"""The share of a sample that pulls each cost toward zero, so that costs that rise together split the time."""

RIDGE_RATIO = 4
"""Time that cannot be attributed goes to the step first, then to load, last to latency, by this factor."""

ERROR_MARGIN = 2.0
"""A difference counts once it is this many times the usual error."""

NOISE = 0.03
"""Times vary by this share for no visible reason. What is explained within it needs no other cause."""

SMALL_PART = 1 / 8
"""Where the ordinary ends: an outlier among requests, the depth of a probe, a large part of a cache."""

# Holding.

BACKLOG_STEPS = 4
"""Steps' worth of prompts that an engine gets ahead. More would be a queue that we cannot reorder."""

SPARE_SEQUENCES = 2
"""What may wait on a full engine, so that a slot does not stay empty while we learn that it is free."""

KV_SHARE = 0.93
"""Above it nothing starts: running answers still grow, and preempting them wastes their work."""

BATCH_SHARE = 0.95
"""Batch work leaves the rest of every limit to the next chat."""

RISK_PER_GAIN = 0.5
"""Late answers that we accept for one more answer served. A late one is worse than a refusal."""

PREFIX_WAIT_S = 1.0
"""The wait for the engine that caches a prefix, unless reading it again would stall others for longer."""

# Refusing.

QUEUE_SHARE = 0.2
"""The share of a target that is set aside for waiting under overload. A longer queue serves no more."""

SCARCE_SHARE = 0.25
"""With this share of requests lost, capacity is plainly short. With none, each request gets every chance."""

STRETCH_WAITS = 20
"""A queue that was lengthened for bursts shrinks back over so many waits, if it never empties again."""

DRAIN_MEMORY_S = 5.0
"""The drain rate follows the last seconds, or the last wait if that is longer, to forecast the next."""

KEEP = 1 - 1 / MEMORY_SAMPLES  # of the earlier samples, at each new one
