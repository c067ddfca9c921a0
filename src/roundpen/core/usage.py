"""What model calls consumed."""

from roundpen.core.record import Record


class Usage(Record):
    """Tokens, calls and cost. Usages add up with `+`.

    Attributes:
        input_tokens: All tokens that the model read, including the next two.
        cached_tokens: Those that came from the provider's cache.
        cache_write_tokens: Those that were written to that cache.
        output_tokens: All tokens that the model wrote, including its reasoning.
        reasoning_tokens: Those that were reasoning.
        calls: The number of model calls.
        cost: US dollars, or None unless the price of every call is known.
    """

    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    calls: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [usage.cost for usage in (self, other) if usage.calls or usage.cost is not None]
        known = [cost for cost in costs if cost is not None]
        counts = {name: count + getattr(other, name) for name, count in self if name != "cost"}
        return Usage(**counts, cost=sum(known) if known and len(known) == len(costs) else None)
