"""Which server, key and headers each model of a config ends up with."""

import pytest

from roundpen import SetupError, load_config
from roundpen.agent.config import build_client
from roundpen.agent.config.layers import models_in_order
from roundpen.agent.config.schema import ClientConfig
from roundpen.clients.options import ClientOptions

HERE, THERE = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"
CREDENTIALS = {"api_key_env": "MY_KEY", "headers": {"X-Gate": "${GATE}"}}


@pytest.fixture(autouse=True)
def no_gateway(monkeypatch):
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"):
        monkeypatch.delenv(name, raising=False)


def models(model, **flags):
    return models_in_order(load_config({"model": model}, model=flags).model.given())


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ({"name": "m", "base_url": HERE}, {"base_url": THERE}),
        ({"name": "openai/m"}, {"name": "ollama/m"}),
        ({"name": "gpt-x"}, {"name": "claude-x"}),
        ({"name": "claude-x"}, {"name": "openai/gpt-x"}),
        ({"name": "claude-x"}, {"name": "o9"}),
        ({"name": "claude-x"}, {"base_url": HERE}),
        ({"name": "anthropic/claude-x"}, {"name": "gemini-x"}),
    ],
)
def test_keys_and_headers_do_not_follow_to_another_server(model, flags):
    assert models(model | CREDENTIALS, **flags)[0].keys().isdisjoint(CREDENTIALS)
    assert models(model | CREDENTIALS | {"fallbacks": [flags]})[1].keys().isdisjoint(CREDENTIALS)


@pytest.mark.parametrize(
    ("model", "name", "provider"),
    [
        ({"name": "anthropic/claude-x"}, "claude-y", "anthropic"),
        ({"name": "responses/gpt-x"}, "gpt-y", "responses"),
        ({"name": "ollama/m"}, "gpt-oss", "ollama"),
        ({"name": "openai/gpt-x", "base_url": HERE}, "claude-x", "openai"),
    ],
)
def test_a_bare_name_stays_with_a_server_that_may_have_it(model, name, provider):
    [changed] = models(model | CREDENTIALS, name=name)
    assert changed == model | CREDENTIALS | {"provider": provider, "name": name}


def test_a_bare_name_leaves_a_rivals_service_but_not_a_gateway(monkeypatch):
    assert models("anthropic/claude-x", name="gpt-x") == [{"name": "gpt-x"}]
    monkeypatch.setenv("ANTHROPIC_BASE_URL", HERE)
    assert models("anthropic/claude-x", name="gpt-x") == [{"provider": "anthropic", "name": "gpt-x"}]


def test_a_fallback_starts_from_the_models_settings():
    shared = {"base_url": HERE, "temperature": 0, **CREDENTIALS}
    fallbacks = ["b", {"name": "ollama/c", "temperature": 1}]
    assert models({"name": "a", "context_window": 9, "fallbacks": fallbacks, **shared})[1:] == [
        {"name": "b", **shared},
        {"provider": "ollama", "name": "c", "temperature": 1},
    ]


def test_only_a_fallback_that_moves_with_its_model_loses_its_key():
    fallbacks = [{"name": "b", **CREDENTIALS}, {"name": "c", "base_url": HERE, **CREDENTIALS}]
    config = {
        "model": {"name": "a", "base_url": HERE, "fallbacks": fallbacks},
        "sub_agents": [{"name": "child", "model": {"fallbacks": fallbacks, **CREDENTIALS}}],
    }
    moved = load_config(config, model={"base_url": THERE}).given()
    assert moved["model"]["fallbacks"] == [{"name": "b"}, fallbacks[1]]
    assert moved["sub_agents"][0]["model"] == {"fallbacks": [{"name": "b"}, fallbacks[1]]}


def test_a_misspelt_provider_of_a_fallback_is_refused_before_it_is_needed(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "planted")
    with pytest.raises(SetupError, match="Unknown provider 'antropic'"):
        build_client(load_config({"model": {"name": "openai/gpt-x", "fallbacks": "antropic/claude-x"}}))


def test_fallbacks_stay_behind_with_their_provider():
    assert len(models({"name": "openai/a", "fallbacks": "b"}, name="ollama/c")) == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"headers": {"Authorization": "Bearer s3cret"}}, "looks like a secret"),
        ({"fallbacks": [{"name": "b", "headers": {"x-api-key": "s3cret"}}]}, "looks like a secret"),
        ({"headers": "X-Gate: s3cret"}, "model.headers: It should be a table"),
        ({"fallbacks": [{"temperature": 1}]}, "needs a name"),
        ({"fallbacks": [{"name": "b", "fallbacks": ["c"]}]}, "no key 'fallbacks'"),
        ({"fallback_models": ["b"]}, "Did you mean 'fallbacks'"),
    ],
)
def test_a_bad_header_or_fallback_is_explained_without_the_secret(model, message):
    with pytest.raises(SetupError, match=message) as raised:
        load_config({"model": model})
    assert "s3cret" not in str(raised.value)


def test_a_config_takes_every_option_of_a_client_but_the_key():
    assert ClientOptions.__annotations__.keys() - ClientConfig.model_fields.keys() == {"api_key"}


def test_a_config_does_not_show_its_headers():
    assert "s3cret" not in repr(load_config({"model": {"headers": {"X-Gate": "s3cret"}}}))
