def rate(currency: str) -> float:
    """The price of a currency in euros."""
    return {"USD": 0.5}[currency]
