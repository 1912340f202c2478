import pytest

from fanfold.models.prices import has_price, price, provider_at

ARN = "arn:aws:bedrock:us-east-1:123456789012:"


def dollars(model, provider=None):
    return price(model, input_tokens=1000, output_tokens=1000, provider=provider)


def test_the_host_decides_whose_prices_apply():
    assert provider_at("https://openrouter.ai/api/v1") == "openrouter"
    assert price("claude-haiku-4-5", input_tokens=10**6, output_tokens=0) == 1
    assert dollars("claude-haiku-4-5", "openai") is None


@pytest.mark.parametrize(
    ("model", "same_as", "premium"),
    [
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5", 1),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5", 1.1),
        ("eu.anthropic.claude-opus-4-6-v1[1m]", "claude-opus-4-6", 1.1),
        ("anthropic.claude-3-5-haiku-20241022-v1:0", "claude-3-5-haiku", 1),
        ("mars.anthropic.claude-sonnet-4-20250514-v1:0", "claude-sonnet-4-0", 1),
        (ARN + "inference-profile/apac.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5", 1.1),
        (ARN + "foundation-model/anthropic.claude-opus-4-1-20250805-v1:0", "claude-opus-4-1", 1),
        ("claude-opus-4@20250514", "claude-opus-4-0", 1),
        ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet", 1),
        ("publishers/anthropic/models/claude-haiku-4-5@20251001", "claude-haiku-4-5", 1),
        ("prod-Claude-Opus-4-1", "claude-opus-4-1", 1),
        ("claude-opus-5[1m]", "claude-opus-5", 1),
        ("claude-haiku-4-9", "claude-haiku-4-5", 1),
        ("claude-haiku-4-9@20270101", "claude-haiku-4-5", 1),
        ("us.anthropic.claude-haiku-4-9-20270101-v1:0", "claude-haiku-4-5", 1),
    ],
)
def test_claude_has_its_price_under_every_sellers_id(model, same_as, premium):
    assert dollars(model) == pytest.approx(dollars(same_as) * premium)


def test_a_claude_newer_than_the_list_counts_as_the_latest_of_its_line():
    assert dollars("claude-opus-12") == dollars("claude-opus-11-99") is not None


@pytest.mark.parametrize(
    "model", ["no-such-model", "claude-ode-5", ARN + "application-inference-profile/a1b2"]
)
def test_an_unknown_price_is_none(model):
    assert (dollars(model), has_price(model)) == (None, False)
