"""Writes core/gradwire/cpu/polynomials.py: `python tools/fit_polynomials.py`, then `ruff format`.

Each polynomial is the shortest weighted least-squares fit, at Chebyshev nodes, whose error moves
the function that uses it by less than a fraction of an ulp.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mpmath import mp

mp.dps = 80
NODES = 160
OUTPUT = Path(__file__).parents[1] / "core/gradwire/cpu/polynomials.py"


class Fit(NamedTuple):
    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]  # The result's relative error for each unit of error in the fit.
    low: float
    high: float


def odd(function: Callable[[Any], Any], high: float) -> Fit:
    """Fit P in function(x) = x + x**3 * P(x**2)."""
    return Fit(lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z, 0, high**2)


def scaled_erfc(t: Any) -> Any:
    a = 2.5 * (1 + t) / (1 - t)
    return mp.erfc(a) * mp.exp(a * a) * (a + 2.5)


def relative(function: Callable[[Any], Any], low: float, high: float) -> Fit:
    return Fit(function, lambda t: 1 / function(t), low, high)


def bessel_fits(order: int) -> dict[str, Fit]:
    def near(t: Any) -> Any:
        a = 8 * (1 + t) / (3 - t)
        return mp.besseli(order, a) * mp.exp(-a) * (a + 8) * ((a + 8) / a) ** order

    def far(t: Any) -> Any:
        a = 16 / (1 + t)
        return mp.besseli(order, a) * mp.exp(-a) * mp.sqrt(a)

    return {f"i{order}e_near": relative(near, -1, 1), f"i{order}e_far": relative(far, -1, 1)}


def from_1_to_8(function: Callable[[Any], Any]) -> Fit:
    return relative(lambda t: function(3 * (1 + t) / (1 - t)), -1 / 2, 5 / 11)


def from_8_on(function: Callable[[Any], Any], weight: float) -> Fit:
    return Fit(lambda z: function(1 / mp.sqrt(z)), lambda z: weight, 0, 1 / 64)


def special_fits() -> dict[str, Fit]:
    """These are evaluated in float64, and leave float32 results all but correctly rounded."""
    root = mp.findroot(mp.digamma, 1.5)
    return {
        **bessel_fits(0),
        **bessel_fits(1),
        "lgamma_near": from_1_to_8(lambda x: mp.loggamma(x) / (x - 1) / (x - 2)),
        "lgamma_far": from_8_on(
            lambda x: x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2),
            1 / 64,
        ),
        "digamma_near": from_1_to_8(lambda x: mp.digamma(x) / (x - root)),
        "digamma_far": from_8_on(lambda x: x * x * (mp.log(x) - 0.5 / x - mp.digamma(x)), 1 / 128),
        "trigamma_near": from_1_to_8(lambda x: x * mp.psi(1, x)),
        "trigamma_far": from_8_on(lambda x: x * mp.psi(1, x) - 0.5 / x, 1),
    }


def fits(bits: int) -> dict[str, Fit]:
    erf_end, erfc_end = (4, 10.5) if bits == 32 else (6, 28)
    log = odd(mp.atanh, 0.1716)
    return {
        "exp": Fit(lambda r: (mp.expm1(r) - r) / r**2, abs, -0.3466, 0.3466),
        # pow multiplies this one's error by up to 64.
        "log": log._replace(function=lambda z: 2 * log.function(z), weight=lambda z: 8 * z),
        "sin": odd(mp.sin, 0.795),
        "cos": Fit(lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, lambda z: z * z, 0, 0.795**2),
        "atan": odd(mp.atan, 1),
        "asin": odd(mp.asin, 0.5),
        "erf_near": Fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, 0, 1),
        "erf_far": Fit(lambda u: mp.log(mp.erfc(u + 2)), lambda u: mp.erfc(u + 2), -1, erf_end - 2),
        "erfc": Fit(
            scaled_erfc, lambda t: 1 / scaled_erfc(t), -1, (erfc_end - 2.5) / (erfc_end + 2.5)
        ),
    }


def shortest(fit: Fit, tolerance: float) -> list[float]:
    middle, radius = (fit.high + fit.low) / 2, (fit.high - fit.low) / 2
    xs = [middle + radius * mp.cos(mp.pi * (k + 0.5) / NODES) for k in range(NODES)]
    weights = [fit.weight(x) for x in xs]
    wanted = mp.matrix([w * fit.function(x) for x, w in zip(xs, weights, strict=True)])
    for count in range(2, 40):
        powers = mp.matrix(
            [[w * x**n for n in range(count)] for x, w in zip(xs, weights, strict=True)]
        )
        coefficients = mp.lu_solve(powers.T * powers, powers.T * wanted)
        if mp.norm(powers * coefficients - wanted, mp.inf) < tolerance:
            return [float(c) for c in coefficients]
    raise ArithmeticError("no polynomial is close enough")


def main() -> None:
    table = {
        (name, bits): tuple(
            float(f"{c:.9g}") if bits == 32 else c for c in shortest(fit, 0.4 * ulp)
        )
        for bits, ulp in ((32, 2.0**-24), (64, 2.0**-53))
        for name, fit in fits(bits).items()
    }
    table |= {
        (name, bits): tuple(shortest(fit, tolerance))
        for bits, tolerance in ((32, 2.0**-29), (64, 2.0**-54))
        for name, fit in special_fits().items()
    }
    OUTPUT.write_text(
        '"""Coefficients from the constant term up, by name and bits. '
        'Made by tools/fit_polynomials.py."""\n\n'
        f"POLYNOMIALS: dict[tuple[str, int], tuple[float, ...]] = {table}\n"
    )


if __name__ == "__main__":
    main()
