"""Uses boto3 for credentials, region, endpoint, serialising, signing and the retry policy.

Each call is stopped just before boto3 would send it, and our own transport carries it. boto3's
would hold a thread for each stream, could not be cancelled, and would read errors without limit.
"""

import base64
import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.awsrequest import AWSResponse
from botocore.compat import HTTPHeaders
from botocore.config import Config

from llmconform.providers.core.errors import ApiError, SetupError
from llmconform.providers.core.exchange import Request, Response
from llmconform.providers.http.transport import Prepared, RequestBuilt, intercept
from llmconform.providers.vendors.bedrock.reply import error_code

# The transport sets or leaves out these itself, and none is signed.
UNSIGNED_HEADERS = ("content-length", "expect")


class Boto3Client:
    """A boto3 client that builds requests and sends none. Any method may block on credentials."""

    def __init__(self, url: str | None, options: dict[str, Any], *, signed: bool) -> None:
        with _as_setup_error():
            core = botocore.session.get_session()
            session = boto3.Session(botocore_session=core, profile_name=options.get("profile"))
            region = options.get("region") or os.environ.get("AWS_REGION") or None
            retries = _retries(options, core.get_scoped_config())
            config = Config(signature_version="v4" if signed else UNSIGNED, retries=retries)
            self._client: Any = session.client(
                "bedrock-runtime", region_name=region, endpoint_url=url, config=config
            )
            self._credentials = session.get_credentials() if signed else None
        if signed and self._credentials is None:
            raise SetupError(
                "No AWS credentials were found. Set AWS_PROFILE, AWS_BEARER_TOKEN_BEDROCK, or "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self._client.meta.events.register_last("before-send", intercept)
        self.url: str = self._client.meta.endpoint_url
        self.ca_bundle: str | None = core.get_config_variable("ca_bundle")
        self.secrets: frozenset[str] = frozenset()
        self._note_secrets()

    def prepare(self, native: Request) -> Prepared:
        _, _, model, operation = native.path.split("/")
        if operation == "invoke":
            method = "invoke_model"
            arguments = {"body": native.encode(), "contentType": "application/json"}
        else:
            method, arguments = operation.replace("-", "_"), _with_raw_media(native.params)
        try:
            with _as_setup_error():
                getattr(self._client, method)(modelId=unquote(model), **arguments)
        except RequestBuilt as built:
            request = built.request
        self._note_secrets()
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in UNSIGNED_HEADERS
        }
        return Prepared(request.method, request.url, headers, request.body)

    def retry_delay(self, attempt: int, response: Response | None) -> float | None:
        """Returns the seconds to wait before retrying, or None. No `response` means a failure."""
        if self._client.meta.config.retries.get("total_max_attempts") == 1:
            return None
        try:
            return self._ask_retry_handlers(attempt, response)
        except (AttributeError, KeyError, TypeError) as error:  # their arguments are not public
            raise SetupError(
                f"Retries do not work with botocore {botocore.__version__}. Set max_attempts to 1."
            ) from error

    def _ask_retry_handlers(self, attempt: int, response: Response | None) -> float | None:
        events, context = self._client.meta.events, {"client_config": self._client.meta.config}
        reply = failure = None
        if response:
            headers = HTTPHeaders.from_dict(response.headers)
            reply = AWSResponse(self.url, response.status, headers, None)
        else:
            failure = exceptions.ConnectionClosedError(endpoint_url=self.url)
        answers = events.emit(
            "needs-retry.bedrock-runtime.Converse",
            response=response and (reply, {"Error": {"Code": error_code(response.headers)}}),
            caught_exception=failure,
            operation=self._client.meta.service_model.operation_model("Converse"),
            attempts=attempt,
            request_dict={"context": context},
            endpoint=None,
        )
        if reply:  # a success refills the quota of retries
            events.emit("after-call.bedrock-runtime.Converse", http_response=reply, context=context)
        delays = (answer for _, answer in answers if answer is not None and answer is not False)
        return next(delays, None)

    def _note_secrets(self) -> None:
        """Adds the current credentials to `secrets`. Temporary ones are renewed during a run."""
        if self._credentials:
            with _as_setup_error():
                now = self._credentials.get_frozen_credentials()
            self.secrets |= {part for part in (now.access_key, now.secret_key, now.token) if part}


def _retries(options: dict[str, Any], profile: dict[str, Any]) -> Any:
    """Returns one attempt, unless the user has set retries for AWS, since a retry hides a fault."""
    keys = {"retry_mode": "mode", "max_attempts": "total_max_attempts"}
    if any(key in options or key in profile or f"AWS_{key.upper()}" in os.environ for key in keys):
        return {theirs: options[ours] for ours, theirs in keys.items() if ours in options}
    return {"total_max_attempts": 1}


def _with_raw_media(body: dict[str, Any]) -> dict[str, Any]:
    """Returns `body` with its images and documents decoded, since boto3 encodes them itself."""
    body = copy.deepcopy(body)
    for turn in body["messages"]:
        for block in turn["content"]:
            source = (block.get("image") or block.get("document") or {}).get("source", {})
            if "bytes" in source:
                source["bytes"] = base64.b64decode(source["bytes"])
    return body


@contextmanager
def _as_setup_error() -> Iterator[None]:
    try:
        yield
    except exceptions.ParamValidationError as error:
        raise ApiError(" ".join(str(error).split())[:500]) from error
    except exceptions.NoRegionError:
        message = "Bedrock needs a region. Set AWS_REGION, or write bedrock:REGION."
        raise SetupError(message) from None
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise SetupError(f"AWS: {error}") from error
