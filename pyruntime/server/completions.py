"""OpenAI's /v1/completions."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta

from pyruntime.server.choice import Choice, Update
from pyruntime.server.errors import refusal
from pyruntime.server.openai import UNSUPPORTED, ChoicesReply, SharedBody, TopCount, finite
from pyruntime.server.request import Json, Request, Unsupported, read_body

_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    "suffix": ("",),
    "prompt_embeds": (),
    "thinking_token_budget": (),
    "add_special_tokens": (True,),
}
# A token, its log prob and the likeliest at its place. A prompt's first token has neither.
_Entry = tuple[int, float | None, dict[int, float] | None]


class _Body(SharedBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    logprobs: TopCount | bool = False
    echo: bool = False


class CompletionsReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, fields: Json) -> None:
        super().__init__(body := read_body(fields, _Body, _UNSUPPORTED))
        if not (body.max_tokens or body.echo):
            raise refusal("max_tokens", "expected at least 1, or echo")
        top_log_probs = None if body.logprobs is False else int(body.logprobs)
        self._echo = body.echo
        self._begun: set[int] = set()
        self._offsets = Counter[int]()  # of each choice's next token in its text
        self.request = Request(
            model=body.model,
            prompts=_listed(body.prompt),
            options=body.options() | {"prompt_log_probs": body.echo and top_log_probs is not None},
            names=body.names(),
            stream=body.stream,
            max_tokens=body.max_tokens,
            top_log_probs=top_log_probs,
        )

    def whole_choice(self, choice: Choice) -> Json:
        return self._part(choice, choice.text, slice(choice.num_tokens))

    def opening(self) -> bytes:
        return b""

    def chunk_choice(self, update: Update) -> Json:
        return self._part(update.choice, update.text, update.tokens)

    def _part(self, choice: Choice, text: str, tokens: slice) -> Json:
        echoes = self._echo and choice.index not in self._begun
        if echoes:
            self._begun.add(choice.index)
            text = self._prompt_text(choice) + text
        if self.request.top_log_probs is None:
            return {"text": text, "logprobs": None}
        entries = [*(self._prompt_entries(choice) if echoes else ()), *choice.log_probs[tokens]]
        return {"text": text, "logprobs": self._log_probs(choice, entries)}

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self.request.prompts[choice.index // self.request.options["n"]]
        if isinstance(prompt, str):
            return prompt
        return self.tokenizer.decode(choice.job.prompt, False) if self.tokenizer else ""

    def _prompt_entries(self, choice: Choice) -> list[_Entry]:
        first = self.first_samples[choice.index // self.request.options["n"]]
        prompt, scores = choice.job.prompt, first.receiver.prompt_scores
        scored = zip(prompt[1:], scores.log_probs, scores.top, strict=True) if scores else ()
        return [(prompt[0], None, None), *scored]

    def _log_probs(self, choice: Choice, entries: Sequence[_Entry]) -> Json:
        names = [self._name(token) for token, _, _ in entries]
        lengths = list(map(len, names))
        if entries and entries[0][1] is None and not self._prompt_text(choice).startswith(names[0]):
            lengths[0] = 0  # a start token that the tokenizer has added is not in the text
        offsets = list(itertools.accumulate(lengths, initial=self._offsets[choice.index]))
        self._offsets[choice.index] = offsets.pop()
        return {
            "tokens": names,
            "token_logprobs": [None if each is None else finite(each) for _, each, _ in entries],
            "top_logprobs": list(itertools.starmap(self._top, entries)),
            "text_offset": offsets,
        }

    def _top(self, token: int, log_prob: float | None, top: dict[int, float] | None) -> Json | None:
        if log_prob is None or top is None:
            return None
        named: Json = {}
        best = itertools.islice(top.items(), self.request.top_log_probs)
        for each, value in (*best, (token, log_prob)):
            named.setdefault(self._name(each), finite(value))  # of two spelled alike, the likelier
        return named

    def _name(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")


def _listed(prompt: Any) -> list[Any]:
    if isinstance(prompt, str) or all(isinstance(each, int) for each in prompt):
        return [prompt]
    if any(isinstance(each, int) for each in prompt):
        raise refusal("prompt", "expected a text, token ids, or a list of either")
    return prompt
