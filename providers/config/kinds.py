"""Lists the built-in kinds of provider, with what is known of each without importing its class."""

from dataclasses import dataclass

from llmconform.providers.config.fields import ProviderConfig


@dataclass(frozen=True)
class ProviderKind:
    """Facts about one class of provider. A kind that another package adds has the defaults."""

    class_path: str = ""  # under llmconform.providers
    in_process: bool = False  # so that no key or header is meant for it
    reads_options: bool = True
    holds_weights: bool = False  # so that one copy should serve every worker
    replays_a_run: bool = False  # so that it stands for that run's targets
    has_own_address: bool = False  # it finds a URL itself, which `NAME:URL` overrides
    credentials: str | None = None  # what it signs in with when no key is named
    credential_variables: tuple[str, ...] = ()  # where it looks for them, in order


KINDS = {
    "http": ProviderKind("remote:RemoteProvider", reads_options=False),
    "local": ProviderKind("local.provider:LocalProvider", in_process=True, holds_weights=True),
    "scripted": ProviderKind("scripted.provider:ScriptedProvider", in_process=True),
    "replay": ProviderKind("replay:ReplayProvider", in_process=True, replays_a_run=True),
    "openai": ProviderKind("vendors.sdks:OpenAIProvider", reads_options=False),
    "groq": ProviderKind("vendors.sdks:GroqProvider", reads_options=False),
    "centml": ProviderKind("vendors.centml:CentMLProvider", reads_options=False),
    "bedrock": ProviderKind(
        "vendors.bedrock.provider:BedrockProvider",
        has_own_address=True,
        credentials="the AWS credentials",
        credential_variables=("AWS_BEARER_TOKEN_BEDROCK", "AWS_ACCESS_KEY_ID", "AWS_PROFILE"),
    ),
}


def kind_of(config: ProviderConfig) -> ProviderKind:
    return KINDS.get(config.kind, ProviderKind())
