"""A model that is ready to run, as the parts without torch see it."""

from collections.abc import Callable
from dataclasses import dataclass

from tidegate.engine.chat.template import ChatTemplate
from tidegate.engine.constraint import Grammars
from tidegate.engine.scheduler import SchedulerConfig
from tidegate.engine.tokenizer import Tokenizer
from tidegate.engine.work import Sample, Span


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    name: str
    adapters: list[str]
    run: Callable[[list[Span]], list[Sample]]
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: Grammars
    calls_tools_unasked: bool
    separates_reasoning: bool
    scheduler_config: SchedulerConfig
    max_model_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]
