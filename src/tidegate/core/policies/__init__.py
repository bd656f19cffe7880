"""Placement policies, by name."""

from tidegate.core.policies.auto import Auto
from tidegate.core.policies.cache_aware import CacheAware
from tidegate.core.policies.contract import Policy
from tidegate.core.policies.power_of_two import PowerOfTwo
from tidegate.core.policies.random_choice import RandomChoice
from tidegate.core.policies.round_robin import RoundRobin
from tidegate.core.policies.session_aware import SessionAware
from tidegate.core.settings import PolicyName

POLICIES: dict[PolicyName, type[Policy]] = {
    "auto": Auto,
    "power_of_two": PowerOfTwo,
    "session_aware": SessionAware,
    "cache_aware": CacheAware,
    "round_robin": RoundRobin,
    "random": RandomChoice,
}
