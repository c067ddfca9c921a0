"""The names that OpenTelemetry's GenAI conventions give to the services that clients call."""

from urllib.parse import urlsplit

_BY_DOMAIN = {
    "anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "openai.azure.com": "azure.ai.openai",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "deepseek.com": "deepseek",
    "api.x.ai": "x_ai",
    "openrouter.ai": "openrouter",
}
_BY_PREFIX = {
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "google": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


def provider_at(url: str | None) -> str:
    """The service at a base URL. The conventions call any other server of OpenAI's APIs "openai"."""
    host = urlsplit(url or "").hostname or ""
    return next((name for domain, name in _BY_DOMAIN.items() if host.endswith(domain)), "openai")


def provider_named(prefix: str) -> str:
    """The service that a prefix of a model's name stands for, in Roundpen, LiteLLM or aisuite."""
    return _BY_PREFIX.get(prefix, prefix)
