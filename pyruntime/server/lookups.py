"""The routes that generate nothing: /v1/models, and vLLM's /tokenize and /detokenize."""

from msgspec import Struct

from pyruntime.errors import InvalidArgument
from pyruntime.server.chat import ChatReply
from pyruntime.server.errors import refusal, translated
from pyruntime.server.request import Json, Unsupported, read_body, typed
from pyruntime.server.service import Service

_UNSUPPORTED: Unsupported = {"return_token_strs": (False,)}


class _Text(Struct):
    prompt: str | None = None
    messages: list[Json] | None = None
    model: str | None = None
    add_special_tokens: bool = True


class _Tokens(Struct):
    tokens: list[int]
    model: str | None = None


def describe_model(service: Service, name: str) -> Json:
    return {
        "id": service.model_name(name),
        "object": "model",
        "created": service.started,
        "owned_by": "pyruntime",
        "parent": service.config.name if name in service.config.adapters else None,
        "max_model_len": service.context,
    }


def list_models(service: Service) -> Json:
    names = [service.config.name, *service.config.adapters]
    return {"object": "list", "data": [describe_model(service, name) for name in names]}


def tokenize(service: Service, fields: Json) -> Json:
    body = read_body(fields, _Text, _UNSUPPORTED)
    if (body.prompt is None) == (body.messages is None):
        raise refusal("prompt", "expected either it or messages")
    if body.prompt is None:
        tokens = service.encode(ChatReply(fields).request)
    else:
        service.model_name(body.model)
        try:
            service.client.check_text_size(body.prompt)
            tokens = service.client.tokenizer().encode(body.prompt, body.add_special_tokens)
        except InvalidArgument as error:
            raise translated(error, {}) from None
    return {"count": len(tokens), "max_model_len": service.context, "tokens": tokens}


def detokenize(service: Service, fields: Json) -> Json:
    body = typed(fields, _Tokens)
    service.model_name(body.model)
    if len(body.tokens) > service.context:
        raise refusal("tokens", f"expected at most {service.context}, the model's context")
    try:
        return {"prompt": service.client.tokenizer().decode(body.tokens, skip_special_tokens=False)}
    except InvalidArgument as error:
        raise translated(error, {"ids": "tokens"}) from None
