"""What OpenAI's chat and text completions have in common, with vLLM's extensions."""

import abc
from typing import Annotated

from msgspec import Meta, Struct

from pyruntime.frontend.options import MAX_TOP_LOG_PROBS
from pyruntime.server.choice import Choice, Update
from pyruntime.server.config import MAX_SAMPLES
from pyruntime.server.errors import ApiError, openai_error, refusal
from pyruntime.server.reply import Reply, data_event, new_id
from pyruntime.server.request import (
    ANY_OBJECT,
    Json,
    Unsupported,
    schema_of,
    typed,
    without_nulls,
)

TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOG_PROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]

NAMES = {
    "embedding_bias": "logit_bias",
    "min_length": "min_tokens",
    "max_new_tokens": "max_tokens",
    "max_thinking_tokens": "thinking_token_budget",
    "template_args": "chat_template_kwargs",
    "json_schema": "response_format",
    "regex": "structured_outputs.regex",
    "choices": "structured_outputs.choice",
    "grammar": "structured_outputs.grammar",
}
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("stop_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("cache_salt", "moderation"), ()),
    "return_tokens_as_token_ids": (False,),
    "include_reasoning": (True,),
    "priority": (0,),
    "structured_outputs.structural_tag": (),
    "structured_outputs.whitespace_pattern": (),
    "structured_outputs.disable_any_whitespace": (False,),
    "structured_outputs.disable_additional_properties": (False,),
}
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_LOWEST_LOG_PROB = -9999.0  # JSON has no infinity
_DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingBody(Struct, kw_only=True):
    """The fields that Responses takes too."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | list[str] = []
    bad_words: list[str] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    def options(self) -> Json:
        same = ("temperature", "top_p", "min_p", "bad_words", "ignore_eos", "skip_special_tokens")
        penalties = ("presence_penalty", "frequency_penalty", "repetition_penalty")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return {
            **{name: getattr(self, name) for name in (*same, *penalties)},
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "random_seed": None if self.seed is None else self.seed % 2**64,
            "embedding_bias": self.logit_bias or None,
            "stop": [stop for stop in stops if stop] or None,
            "min_length": self.min_tokens,
        }


class SharedBody(SamplingBody, kw_only=True):
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    response_format: Json | None = None
    structured_outputs: Json | None = None
    return_token_ids: bool = False

    def options(self) -> Json:
        return super().options() | {"n": self.n} | self._constraints()

    def names(self) -> dict[str, str]:
        is_extension = (self.structured_outputs or {}).get("json") is not None
        return NAMES | ({"json_schema": "structured_outputs.json"} if is_extension else {})

    def _constraints(self) -> Json:
        given = without_nulls(self.structured_outputs or {})
        if given.get("json_object"):
            given.setdefault("json", ANY_OBJECT)
        constraints = {ours: given[name] for name, ours in _CONSTRAINTS.items() if name in given}
        if self.response_format:
            inner = self.response_format.get("json_schema") or {}
            form = {**typed(inner, dict, "response_format.json_schema"), **self.response_format}
            if (schema := schema_of(form, "response_format")) is not None:
                if constraints:
                    raise refusal("response_format", "cannot be combined with structured_outputs")
                constraints["json_schema"] = schema
        return constraints


def finite(log_prob: float) -> float:
    return log_prob if log_prob > _LOWEST_LOG_PROB else _LOWEST_LOG_PROB


class ChoicesReply(Reply):
    """An answer that is a list of choices, whole or in chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: SharedBody) -> None:
        self._id, self._with_token_ids = new_id(self.id_prefix), body.return_token_ids
        self._stream_options = body.stream_options or StreamOptions()

    @abc.abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abc.abstractmethod
    def chunk_choice(self, update: Update) -> Json | None:
        """None if there is nothing to tell."""

    def whole(self) -> Json:
        choices = [
            self._completed(self.whole_choice(choice), choice, slice(choice.num_tokens))
            for choice in self.choices
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def events(self, update: Update) -> bytes:
        if (fields := self.chunk_choice(update)) is None:
            return b""
        return self.chunk(self._completed(fields, update.choice, update.tokens))

    def chunk(self, choice: Json) -> bytes:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return data_event(chunk)

    def closing(self) -> bytes:
        if not self._stream_options.include_usage:
            return _DONE
        return data_event(self._envelope(self.chunk_object, []) | {"usage": self._usage()}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return data_event(openai_error(error)) + _DONE

    def token_bytes(self, token: int) -> bytes:
        if self.tokenizer is None:
            return b"token_id:%d" % token
        return self.tokenizer.pieces_with_specials[token]

    def _completed(self, fields: Json, choice: Choice, tokens: slice) -> Json:
        fields["index"], fields["finish_reason"] = choice.index, choice.ending
        if self._with_token_ids:
            fields["token_ids"] = choice.receiver.tokens[tokens]
        return fields

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
