"""Token costs at list prices, from the table bundled with genai-prices."""

from decimal import Decimal

lazy import genai_prices

from evalfleet.records.evidence import Usage


def compute_cost(usage_by_model: dict[str, Usage]) -> float | None:
    """Return the cost in US dollars, or None unless every model has a price."""
    prices = [_compute_model_cost(model, usage) for model, usage in usage_by_model.items()]
    return float(sum(filter(None, prices))) if prices and all(prices) else None


def compute_call_cost(model: str, usage: Usage, long_cache_writes: int = 0) -> float | None:
    """Return the cost of one request, at the rate for its context length."""
    price = _look_up_price(model, usage, Decimal(1), long_cache_writes)
    return float(price) if price else None


def _compute_model_cost(model: str, usage: Usage) -> Decimal | None:
    # Long requests have a higher rate, so price a run's total as many short requests.
    return _look_up_price(model, usage, Decimal(10) ** len(str(usage.total // 10_000)))


def _look_up_price(model: str, usage: Usage, request_count: Decimal, long_cache_writes: int = 0) -> Decimal | None:
    counts = {"input_tokens": usage.total - usage.output, "output_tokens": usage.output}
    counts |= {"cache_read_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
    counts |= {"cache_write_1h_tokens": long_cache_writes} if long_cache_writes else {}
    try:
        request_usage = genai_prices.Usage(**{name: count / request_count for name, count in counts.items()})
        return genai_prices.calc_price(request_usage, model.rpartition("/")[2]).total_price * request_count
    except LookupError, ValueError:
        return None
