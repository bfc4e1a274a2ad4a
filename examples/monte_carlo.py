"""Prices an Asian call option by simulation, with the very numbers that NumPy would draw."""

import math

import numpy as np

import modelbuilder as mb

SPOT, STRIKE, RATE, VOLATILITY = 100.0, 100.0, 0.05, 0.2


@mb.kernel
def asian_call(rng, paths, steps):
    """The option pays what the year's average price exceeds the strike by."""
    drift, spread = (RATE - VOLATILITY**2 / 2) / steps, VOLATILITY / math.sqrt(steps)
    payoffs = 0.0
    for _ in range(paths):
        price, total = SPOT, 0.0
        for _ in range(steps):
            price *= math.exp(drift + spread * rng.standard_normal())
            total += price
        payoffs += max(total / steps - STRIKE, 0.0)
    return math.exp(-RATE) * payoffs / paths


@mb.kernel
def asian_call_in_parallel(seed, paths, steps):
    """Each path has its own stream, so the answer does not depend on the number of threads."""
    drift, spread = (RATE - VOLATILITY**2 / 2) / steps, VOLATILITY / math.sqrt(steps)
    averages = np.empty(paths)
    for i in mb.prange(paths):
        rng = np.random.default_rng([seed, i])
        averages[i] = SPOT * np.exp(rng.normal(drift, spread, steps).cumsum()).mean()
    return math.exp(-RATE) * np.maximum(averages - STRIKE, 0).mean()


if __name__ == "__main__":
    print(f"one stream:          {asian_call(np.random.default_rng(0), 100_000, 250):.2f}")
    print(f"a stream for a path: {asian_call_in_parallel(0, 100_000, 250):.2f}")
