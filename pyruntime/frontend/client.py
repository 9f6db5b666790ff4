"""From prompts and options to jobs in flight."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyruntime.checks import Names
from pyruntime.decoding.bias import checked_bias
from pyruntime.decoding.settings import DecodeSettings
from pyruntime.decoding.words import Words, checked_words
from pyruntime.dtypes import FLOAT32
from pyruntime.errors import InvalidArgument, QueueFull
from pyruntime.executor.executor import Connection
from pyruntime.executor.receiver import Receiver
from pyruntime.frontend.completion import CompletionMaker
from pyruntime.frontend.generation import Generation
from pyruntime.frontend.options import TO_THE_END, CheckedOptions, checkpoint_sampling
from pyruntime.frontend.prompts import Prompt, check_size, encode_prompt, is_conversation
from pyruntime.frontend.stop_checker import StopChecker
from pyruntime.frontend.structure import AnswerStructure
from pyruntime.lora.adapter import Adapter
from pyruntime.lora.folders import AdapterFolders
from pyruntime.models.stored_model import StoredModel
from pyruntime.requests.fields import Field
from pyruntime.requests.job import Job, ScoredTokens
from pyruntime.text.stream import TextStream
from pyruntime.text.tokenizer import Tokenizer

_FIRST_REQUEST_ID = 2**63  # far from the ids that callers of the executor pick
_NAMES = Names(stop_words="stop")
_BIAS_ROW = Field(FLOAT32, "vocabulary", name="embedding_bias")
_FULL_QUEUE_POLL_SECONDS = 0.01


class Prepared(NamedTuple):
    """A checked prompt that has not started. Cancelling it does nothing until it has."""

    jobs: list[tuple[Job, Receiver]]  # one for each sample
    generation: Generation


class Client:
    """What `LLM`, the command line and the server send their requests through.

    Each request keeps `owner` alive.
    """

    def __init__(self, connection: Connection, message_format: str | None, owner: object) -> None:
        self._owner = owner
        self._dispatcher, self.limits, limits, self._stored, masks = connection
        self._tokenizer = tokenizer = open_tokenizer(self._stored)
        self._end_ids = (tokenizer or self._stored.architecture).end_ids
        if tokenizer:
            self._structure = AnswerStructure(
                tokenizer, message_format, self.limits.vocab_size, masks
            )
        self._adapters = AdapterFolders(self._stored, self.limits.dtype, limits.max_adapters)
        self._request_ids = itertools.count(_FIRST_REQUEST_ID)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            folder = self._stored.folder
            raise InvalidArgument(f"model: {folder} has no tokenizer.json, which text needs")
        return self._tokenizer

    @property
    def structure(self) -> AnswerStructure:
        self.tokenizer()  # refuses a model that has none
        return self._structure

    def sampling_defaults(self) -> dict[str, Any]:
        """The options that the checkpoint's generation_config.json asks for."""
        return checkpoint_sampling(self._stored.generation_config)

    def submit(self, prompts: Sequence[Prompt], options: CheckedOptions) -> list[Generation]:
        return self.start(self.prepare(prompts, options))

    def prepare(self, prompts: Sequence[Prompt], options: CheckedOptions) -> list[Prepared]:
        jobs = self.first_jobs(prompts, options, self.encode)
        return [
            self._with_readers(job, options, is_conversation(prompt))
            for prompt, job in zip(prompts, jobs, strict=True)
        ]

    def first_jobs(
        self,
        prompts: Sequence[Prompt],
        options: CheckedOptions,
        encode: Callable[[Prompt, CheckedOptions], np.ndarray],
    ) -> list[Job]:
        """The checked job of each prompt's first sample."""
        if options.stop or options.shapes_answer:
            self.tokenizer()
        adapter = None if options.lora is None else self._adapters.load(options.lora)
        grammar_for = self.structure.grammar_maker(options) if options.shapes_answer else None
        jobs: list[Job] = []
        for prompt, settings in zip(prompts, self._settings(options, len(prompts)), strict=True):
            try:
                job = self._first_job(encode(prompt, options), settings, options, adapter)
                if grammar := grammar_for and grammar_for(job, is_conversation(prompt)):
                    options.check_allows_grammar(settings.beam_width)
                    job = replace(job, grammar=grammar)
            except InvalidArgument as error:
                where = f" (prompt {len(jobs) + 1} of {len(prompts)})" * (len(prompts) > 1)
                raise InvalidArgument(f"{error}{where}") from None
            jobs.append(job)
        return jobs

    def samples(self, first: Job, count: int) -> list[Job]:
        return [first, *(self._sample(first, index) for index in range(1, count))]

    def start(self, prepared: Sequence[Prepared]) -> list[Generation]:
        """Queue the jobs together, waiting for room if need be."""
        try:
            self.send([pair for each in prepared for pair in each.jobs])
            return [each.generation for each in prepared]
        except BaseException:
            cancel_all(prepared)
            raise

    async def start_async(self, prepared: Sequence[Prepared]) -> list[Generation]:
        """After an exception, the caller must cancel them."""
        import asyncio  # slow to import, and only callers that already have it come here

        jobs, sent = [pair for each in prepared for pair in each.jobs], 0
        with self._dispatcher.same_weights():
            while True:
                try:
                    self._dispatcher.submit(jobs[sent:], wait=False)
                    return [each.generation for each in prepared]
                except QueueFull:
                    sent += sum(bool(receiver.submitted_at) for _, receiver in jobs[sent:])
                    await asyncio.sleep(_FULL_QUEUE_POLL_SECONDS)

    # The steps of a request, for `score`.

    def encode(self, prompt: Prompt, options: CheckedOptions) -> np.ndarray:
        length = self.limits.max_sequence_length
        return encode_prompt(prompt, options.template_args, self.tokenizer, length)

    def check_text_size(self, text: str) -> None:
        check_size(len(text), self.limits.max_sequence_length)

    def job(self, prompt: np.ndarray, options: CheckedOptions, scored: ScoredTokens) -> Job:
        adapter = None if options.lora is None else self._adapters.load(options.lora)
        (settings,) = self._settings(options, 1)
        return replace(self._first_job(prompt, settings, options, adapter), scored=scored)

    def receiver(self, job: Job) -> Receiver:
        return Receiver(job.request_id, self._dispatcher.check_may_wait, self._owner)

    def send(self, jobs: Sequence[tuple[Job, Receiver]]) -> None:
        with self._dispatcher.same_weights():
            self._dispatcher.submit(jobs, wait=True)

    def cancel(self, receivers: Iterable[Receiver]) -> None:
        for receiver in receivers:
            self._dispatcher.end(receiver)

    @functools.cached_property
    def _stop_checker(self) -> StopChecker:
        return StopChecker(self._dispatcher)

    def _first_job(
        self,
        prompt: np.ndarray,
        settings: DecodeSettings,
        options: CheckedOptions,
        adapter: Adapter | None,
    ) -> Job:
        if options.max_new_tokens == TO_THE_END:
            room = self.limits.most_new_tokens(len(prompt), settings.beam_width)
            settings = replace(settings, max_new_tokens=room)
        return self.limits.checked_job(
            next(self._request_ids),
            prompt,
            settings,
            _NAMES,
            paced=bool(options.stop) and settings.beam_width == 1,
            top_log_probs=min(options.top_log_probs, self.limits.vocab_size),
            scored=ScoredTokens(0, prompt[1:].tolist()) if options.prompt_log_probs else None,
            callback=options.logits_post_processor,
            prompt_lookup=options.prompt_lookup,
            adapter=adapter,
        )

    def _with_readers(self, first: Job, options: CheckedOptions, is_chat: bool) -> Prepared:
        jobs = self.samples(first, options.n)
        receivers, new_stream = [self.receiver(job) for job in jobs], None
        if self._tokenizer:
            new_stream = functools.partial(
                TextStream, self._tokenizer, first.prompt, options.stop, options.skip_special_tokens
            )
            for receiver in receivers if first.paced else ():
                self._stop_checker.follow(receiver, new_stream())
        parse = functools.partial(self.structure.parse, first.prompt, options) if is_chat else None
        maker = CompletionMaker(
            len(first.prompt),
            options.return_log_probs,
            bool(first.top_log_probs),
            new_stream,
            parse,
        )
        generation = Generation(receivers, self._dispatcher, maker)
        return Prepared(list(zip(jobs, receivers, strict=True)), generation)

    def _sample(self, first: Job, index: int) -> Job:
        """A further sample. It finds the first one's prompt in the prefix cache."""
        sampling = first.settings.sampling
        digest = hashlib.sha256(f"{sampling['random_seed']} {index}".encode()).digest()
        settings = replace(
            first.settings, sampling={**sampling, "random_seed": int.from_bytes(digest[:8])}
        )
        return replace(first, request_id=next(self._request_ids), settings=settings, scored=None)

    def _settings(self, options: CheckedOptions, count: int) -> list[DecodeSettings]:
        vocab_size, bias = self.limits.vocab_size, options.embedding_bias
        if not isinstance(bias, Mapping | None):
            bias = _BIAS_ROW.convert(bias)
        banned = [form for word in options.bad_words for form in self.tokenizer().word_forms(word)]
        suppressed = [(token,) for token in self._stored.architecture.suppressed_ids]
        shared: dict[str, Any] = {
            "vocab_size": vocab_size,
            "max_new_tokens": max(options.max_new_tokens, 1),
            "end_ids": () if options.ignore_eos else self._end_ids,
            "bad_words": checked_words([*banned, *suppressed], "bad_words"),
            "stops_span_prompt": False,
            "embedding_bias": checked_bias(bias, vocab_size),
            "names": _NAMES,
        }
        stop_words = functools.cache(lambda: self._stop_words(options.stop))
        rows = [options.sampling.row(index, count) for index in range(count)]
        return [
            DecodeSettings.create(
                vars(row), stop_words=() if row.beam_width in (None, 1) else stop_words(), **shared
            )
            for row in rows
        ]

    def _stop_words(self, stops: Sequence[str]) -> Words:
        """A search runs on the device, where there is no text, so it stops at these tokens."""
        forms = [form for stop in stops for form in _stop_forms(self.tokenizer(), stop)]
        return checked_words(forms, "stop")


def open_tokenizer(stored: StoredModel) -> Tokenizer | None:
    if not Tokenizer.exists_in(stored.folder):
        return None
    architecture = stored.architecture
    return Tokenizer(
        stored.folder,
        architecture.end_ids,
        architecture.family.tokenizer_class,
        force_class=architecture.family.forces_tokenizer_class,
        vocab_size=architecture.sizes.vocabulary,
    )


def cancel_all(prepared: Sequence[Prepared]) -> None:
    for each in prepared:
        each.generation.cancel()


def _stop_forms(tokenizer: Tokenizer, stop: str) -> list[list[int]]:
    pieces, forms = tokenizer.pieces_with_specials, tokenizer.word_forms(stop)
    return [form for form in forms if stop.encode() in b"".join(map(pieces.__getitem__, form))]
