"""Turns a chat or completions request into sequences for the engine, or refuses it."""

from dataclasses import dataclass

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Writer
from llmconform.providers.dialects.chat.request import (
    ToolOffer,
    refuse_custom_tools,
    stop_strings,
    texts_or_tokens,
    token_limit,
)
from llmconform.providers.dialects.chat.writer import (
    CompletionWriter,
    context_overflow,
)
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.local import params as checks
from llmconform.providers.local.chat_template import ChatTemplate
from llmconform.providers.local.choices import ChatChoiceWriter, ChoiceWriter, TextChoiceWriter
from llmconform.providers.local.compiler import Compiler
from llmconform.providers.local.constraints.decoder import Constraint
from llmconform.providers.local.engine.batch import Capacity, ImageInput
from llmconform.providers.local.engine.sampling import Sampler, SamplingParams
from llmconform.providers.local.engine.sequence import Sequence
from llmconform.providers.local.images.processor import ImageProcessor
from llmconform.providers.local.output import OutputParser
from llmconform.providers.local.tools.parser import CallParser

DEFAULT_COMPLETION_TOKENS = 16


@dataclass
class Generation:
    """One request's choices, and the writer of its reply."""

    writer: Writer | CompletionWriter
    choices: list[ChoiceWriter]
    per_prompt: int  # a prompt's choices are neighbours, and it is counted once


class Planner:
    def __init__(
        self,
        model: str,
        chat_template: ChatTemplate,
        compiler: Compiler,
        capacity: Capacity,
        images: ImageProcessor | None,
        store: ResponseStore,
    ) -> None:
        self._model, self._chat_template, self._compiler = model, chat_template, compiler
        self._capacity, self._vocabulary = capacity, chat_template.vocabulary
        self._image_processor, self._store = images, store

    def plan(self, request: Request, accepted: Request) -> Generation:
        """Plans `request`. `accepted` is the same request, as its dialect translated it."""
        try:
            if accepted.endpoint is Endpoint.COMPLETIONS:
                return self._completion(accepted)
            return self._chat(request, accepted)
        except RecursionError as error:
            raise ApiError("The request is nested too deeply.") from error

    def count(self, request: Request, accepted: Request) -> int:
        """Counts the tokens in the prompt of a conversation."""
        return len(self._prompt(_chat_params(request, accepted))[1])

    def _prompt(self, params: Json) -> tuple[ToolOffer, list[int], list[ImageInput]]:
        refuse_custom_tools(params)
        offer = ToolOffer.read(params)
        text = self._chat_template.render(
            params["messages"], offer.functions.values(), _schema(params), forced=offer.forced
        )
        prompt = self._vocabulary.encode(text)
        if not self._image_processor:
            return offer, prompt, []
        context = self._capacity.context
        return offer, *self._image_processor.insert(prompt, params["messages"], context)

    def _chat(self, request: Request, accepted: Request) -> Generation:
        dialect, params = dialect_of(request), _chat_params(request, accepted)
        writer = dialect.writer(request, self._model, self._store)
        offer, prompt, images = self._prompt(params)
        requested = token_limit(params)
        if requested == 0:
            raise ApiError("The token limit must be at least 1.", param="max_tokens")
        if requested and dialect.limit_may_pass_window:
            requested = min(requested, self._fit_limit(prompt, None, "messages"))
        limit = self._fit_limit(prompt, requested, "messages")
        grammar = self._compiler.content(params)
        constraint: Constraint | None = grammar
        if offer.functions:
            constraint = self._compiler.with_tools(offer, grammar)
        elif offer.withheld and not grammar:
            constraint = self._compiler.without_calls(offer.withheld)
        top_logprobs = params.get("top_logprobs", 0) if params.get("logprobs") else None

        plan = Generation(writer, [], params.get("n", 1))
        for index in range(plan.per_prompt):
            sampler = self._sampler(params, index, limit, constraint)
            sequence = Sequence(prompt, limit, sampler, top_logprobs, images=images)
            parser = None
            if offer.functions:
                parser = CallParser(self._chat_template.tool_format, offer, exclusive=bool(grammar))
            output = OutputParser(stop_strings(params), parser)
            plan.choices.append(
                ChatChoiceWriter(index, sequence, self._vocabulary, output, grammar, writer)
            )
        return plan

    def _completion(self, request: Request) -> Generation:
        params = checks.supported(request.params, checks.COMPLETIONS)
        grammar = self._compiler.content(params)
        echo, top_logprobs = params.get("echo", False), params.get("logprobs")
        plan = Generation(writer := CompletionWriter(request, self._model), [], params.get("n", 1))
        for given in texts_or_tokens(params["prompt"]):
            text, prompt = self._text_and_tokens(given)
            limit = self._fit_limit(
                prompt, params.get("max_tokens", DEFAULT_COMPLETION_TOKENS), "prompt"
            )
            for index in range(plan.per_prompt):
                sampler = self._sampler(params, index, limit, grammar)
                sequence = Sequence(
                    prompt, limit, sampler, top_logprobs, echo and top_logprobs is not None
                )
                output = OutputParser(stop_strings(params))
                common = (len(plan.choices), sequence, self._vocabulary, output, grammar)
                plan.choices.append(TextChoiceWriter(*common, writer, text, echo))
        return plan

    def _text_and_tokens(self, prompt: str | list[int]) -> tuple[str, list[int]]:
        if isinstance(prompt, str):
            return prompt, self._vocabulary.encode_document(prompt)
        checks.check_tokens(prompt, self._capacity.vocabulary, "prompt")
        return b"".join(map(self._vocabulary.piece, prompt)).decode(errors="replace"), prompt

    def _fit_limit(self, prompt: list[int], limit: int | None, param: str) -> int:
        """Returns the token limit, or raises an ApiError if it does not fit the context."""
        available = self._capacity.context - len(prompt)
        if available < (limit or 1):
            detail = (
                f"you requested {len(prompt) + (limit or 1)} tokens ({len(prompt)} in the {param}, "
                f"{limit or 1} in the completion). Please reduce the length of either"
            )
            raise context_overflow(self._capacity.context, detail, param)
        return available if limit is None else limit

    def _sampler(
        self, params: Json, index: int, limit: int, constraint: Constraint | None
    ) -> Sampler:
        bias = {int(token): amount for token, amount in params.get("logit_bias", {}).items()}
        checks.check_tokens(list(bias), self._capacity.vocabulary, "logit_bias")
        settings = SamplingParams(
            temperature=params.get("temperature", 1),
            top_p=params.get("top_p", 1),
            top_k=max(params.get("top_k", 0), 0),
            seed=f"{params['seed']}/{index}" if "seed" in params else None,
            frequency_penalty=params.get("frequency_penalty", 0),
            presence_penalty=params.get("presence_penalty", 0),
            logit_bias=bias,
            min_tokens=limit if params.get("ignore_eos") else params.get("min_tokens", 0),
        )
        return Sampler(settings, self._vocabulary.end_tokens, constraint and constraint.copy())


def _chat_params(request: Request, accepted: Request) -> Json:
    params = dict(accepted.params)
    if dialect_of(request).may_skip_reasoning(request):
        params.pop("reasoning_effort", None)
    return checks.supported(params, checks.CHAT)


def _schema(params: Json) -> Json | None:
    """Returns the schema to put in the prompt, as a decoder cannot say what the fields mean."""
    match params.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **spec}}:
            description = spec.get("description")
            return {"description": description, **schema} if description else schema
    return None
