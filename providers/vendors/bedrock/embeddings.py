"""OpenAI's embeddings by way of InvokeModel, for Titan and Cohere."""

import json
from collections.abc import Iterator

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Exchange, Request, encode_json
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import envelopes
from llmconform.providers.vendors.bedrock.errors import BedrockTranslator
from llmconform.providers.vendors.bedrock.request import model_path

TOKEN_COUNT = "x-amzn-bedrock-input-token-count"
OPENAI_ONLY = ("model", "input", "dimensions", "encoding_format", "user")


def invoke_request(request: Request) -> Request:
    """Titan takes one text a call, so for several the body is a list, with an item a call."""
    params = request.params
    model, texts = params["model"], params["input"]
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts[0], str):
        raise ApiError("Token ids as 'input' are not supported by Bedrock.", param="input")
    if params.get("user"):
        raise ApiError("'user' is not supported by Bedrock's embeddings.", param="user")
    rest = {name: value for name, value in params.items() if name not in OPENAI_ONLY}
    if "cohere.embed" in model:
        size = {"output_dimension": params["dimensions"]} if params.get("dimensions") else {}
        bodies = [{"texts": texts, "input_type": "search_document", **size, **rest}]
    elif "amazon.titan-embed" in model:
        size = {"dimensions": params["dimensions"]} if params.get("dimensions") else {}
        bodies = [{"inputText": text, **size, **rest} for text in texts]
    else:
        message = f"Embeddings with {model!r} are not supported. Use a Titan or Cohere model."
        raise ApiError(message, status=404, param="model", code="model_not_found")
    body = bodies[0] if len(bodies) == 1 else bodies
    return Request(model_path(model, "invoke"), body, api_key=request.api_key)


class EmbeddingsTranslator(BedrockTranslator):
    def is_stream(self, native: Exchange) -> bool:
        return False

    def body(self, native: Exchange) -> bytes:
        replies = list(_json_values(native.body.decode()))
        vectors = [vector for reply in replies for vector in _vectors(reply)]
        tokens = sum(reply.get("inputTextTokenCount", 0) for reply in replies)
        tokens = tokens or int(native.headers.get(TOKEN_COUNT, 0))
        return encode_json(envelopes.embeddings(self.request.params, vectors, tokens))


def _json_values(text: str) -> Iterator[Json]:
    """The bodies of several calls, one after another."""
    while text := text.lstrip():
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


def _vectors(reply: Json) -> list[list[float]]:
    if "embedding" in reply:
        return [reply["embedding"]]
    found = reply["embeddings"]
    return list(found["float"] if isinstance(found, dict) else found)
