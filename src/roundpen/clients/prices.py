"""What a model costs and how much it can read, from the table that genai-prices bundles."""

import math
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from roundpen.clients.endpoint import Endpoint
from roundpen.core.errors import SetupError
from roundpen.core.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# Nobody can run these at home, so an unknown server that offers one is a gateway to its maker.
_CLOSED_WEIGHTS = re.compile(r"gpt-\d|o\d(-|$)|claude-|gemini-|grok-", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Prices:
    """What a model costs, in US dollars for a million tokens. Give it to a client as `prices`.

    Args:
        input: The price of input tokens.
        output: The price of output tokens, which include thinking.
        cached: The price of input tokens that are read from the provider's cache. The default is `input`.
        cache_write: The price of input tokens that are written to that cache. The default is `input`.

    Raises:
        SetupError: A price is not a finite number of 0 or more.
    """

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, price in asdict(self).items():
            if price is None and name.startswith("cache"):
                continue
            if not isinstance(price, int | float) or not 0 <= price < math.inf:
                raise SetupError(f"The {name} price must be a number of 0 or more. It is {price!r}.")

    def cost(self, usage: Usage) -> float:
        """Compute what some tokens cost at these prices. Each token is priced once.

        Args:
            usage: The token counts. Cached and cache-write tokens are part of its `input_tokens`.

        Returns:
            The cost in US dollars.
        """
        fresh = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
        return (
            fresh * self.input
            + usage.cached_tokens * (self.input if self.cached is None else self.cached)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


@dataclass(frozen=True)
class Listing:
    """A model's entry in the table."""

    provider: "Provider"
    model: "ModelInfo"

    def cost(self, usage: Usage) -> float | None:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
        )
        with suppress(ValueError, LookupError):
            return float(self.model.calc_price(counts, self.provider).total_price)
        return None


def find_listing(model: str, *, provider: str | None = None, url: str | None = None) -> Listing | None:
    """Look a model up at the server that offers it, or else at its provider. The first call takes a while."""
    places = [] if Endpoint(url=url).is_loopback else [(None, url) if url else (provider, None)]
    if _CLOSED_WEIGHTS.match(model):
        places.append((None, None))
    for provider_id, provider_url in places:
        from genai_prices.data_snapshot import get_snapshot

        with suppress(LookupError):
            return Listing(*get_snapshot().find_provider_model(model, None, provider_id, provider_url))
    return None
