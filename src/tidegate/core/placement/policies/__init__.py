"""Placement policies, by name."""

from tidegate.core.placement.policies.auto import Auto
from tidegate.core.placement.policies.cache_aware import CacheAware
from tidegate.core.placement.policies.contract import Policy
from tidegate.core.placement.policies.power_of_two import PowerOfTwo
from tidegate.core.placement.policies.random_choice import RandomChoice
from tidegate.core.placement.policies.round_robin import RoundRobin
from tidegate.core.placement.policies.session_aware import SessionAware
from tidegate.core.settings import PolicyName

POLICIES: dict[PolicyName, type[Policy]] = {
    "auto": Auto,
    "power_of_two": PowerOfTwo,
    "session_aware": SessionAware,
    "cache_aware": CacheAware,
    "round_robin": RoundRobin,
    "random": RandomChoice,
}
