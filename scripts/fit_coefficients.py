"""Derive the polynomials and constants of the float functions. Needs mpmath.

    python scripts/fit_coefficients.py > rocroller/passes/expansions/coefficients.py && ruff format

Each polynomial is the shortest whose largest weighted error is within its goal, found by Remez exchange on a grid."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.prec = 1400
GRID_POINTS = 600
QUARTER_ULP = {"float32": 2.0**-26, "float64": 2.0**-55}


class Fit(NamedTuple):
    """`weight` turns an error of the polynomial into the relative error of the function that it serves."""

    name: str
    meaning: str
    function: Callable
    weight: Callable
    interval: tuple[float, float]
    goals: dict[str, float]


def odd(name, function, largest, goals=QUARTER_ULP):
    def excess(z):
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    meaning = f"{name.lower()}(x) = x + x**3 * P(x**2), for |x| <= {largest}"
    return Fit(name, meaning, excess, lambda z: z / (1 + z * excess(z)), (0, largest**2), goals)


def erfc_tail(dtype, end):
    goal = QUARTER_ULP[dtype]
    return Fit(
        "ERFC",
        "erfc(1 + t) = 2**P(t), until erf rounds to 1",
        lambda t: mp.log(mp.erfc(1 + t), 2),
        lambda t: max(mp.erfc(1 + t), 16 * goal),
        (0, end - 1),
        {dtype: goal},
    )


def fits():
    yield Fit(
        "EXPM1",
        "expm1(x) = x + x**2 * P(x), for |x| <= 0.35",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: max(abs(x), 0.05),
        (-0.35, 0.35),
        QUARTER_ULP,
    )
    yield Fit(
        "LOG1P",
        "log1p(x) = x + x**2 * P(x), for 0 <= x <= 1",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x * x / mp.log1p(x),
        (0, 1),
        {"float32": 2.0**-24},
    )
    yield odd("ATANH", mp.atanh, 0.172)
    yield Fit(
        "ATANH_BEYOND_CUBE",
        "atanh(x) = x + x**3 / 3 + x**5 * P(x**2), for |x| <= 0.172",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z * z,
        (0, 0.172**2),
        {"float64": 2.0**-66},
    )
    yield odd("SIN", mp.sin, 0.8)
    yield Fit(
        "COS",
        "cos(x) = 1 + x**2 * P(x**2), for |x| <= 0.8",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        (0, 0.64),
        QUARTER_ULP,
    )
    yield odd("ARCSIN", mp.asin, 0.5)
    yield odd("ARCTAN", mp.atan, 1)
    yield odd("SINH", mp.sinh, 1)
    yield odd("TANH", mp.tanh, 1)
    yield Fit(
        "ERF",
        "erf(x) = x + x * P(x**2), for |x| <= 1",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: 1,
        (0, 1),
        QUARTER_ULP,
    )
    yield erfc_tail("float32", 4)
    yield erfc_tail("float64", 6)
    yield Fit(
        "REDUCED_ERFC",
        "erfc(x) = 2**(x * P(x)), for x >= 0",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        lambda x: mp.ln2 * x * max(mp.erfc(x) / mp.erf(x), 2.0**-14),
        (0, 4),
        {"float32": 2.0**-17},
    )


def minimax(points, values, weights, terms):
    """The coefficients, the constant term first, and their largest weighted error."""
    reference = [round((k + 0.5) * len(points) / (terms + 1)) for k in range(terms + 1)]
    for _ in range(8):
        rows = [[points[i] ** k for k in range(terms)] + [(-1) ** n / weights[i]] for n, i in enumerate(reference)]
        coefficients = list(mp.lu_solve(rows, [values[i] for i in reference]))[:terms]
        errors = [
            (mp.fdot(coefficients, [x**k for k in range(terms)]) - value) * weight
            for x, value, weight in zip(points, values, weights, strict=True)
        ]
        runs = itertools.groupby(range(len(points)), lambda i: errors[i] > 0)  # noqa: B023
        reference = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if abs(errors[reference[0]]) < abs(errors[reference[-1]]) else -1)
    return coefficients, max(map(abs, errors))


@mp.workprec(256)
def shortest(fit, goal):
    low, high = map(mpf, fit.interval)
    points = [low + (high - low) * mp.sinpi(mpf(k + 0.5) / (2 * GRID_POINTS)) ** 2 for k in range(GRID_POINTS)]
    values, weights = [fit.function(x) for x in points], [mpf(fit.weight(x)) for x in points]
    attempts = (minimax(points, values, weights, terms) for terms in itertools.count(2))
    return next(coefficients for coefficients, error in attempts if error <= goal)


def head_and_tail(number):
    return float(number), float(number - float(number))


def window_of_two_over_pi(exponent):
    """Less the bits that add only whole turns to its product with a float32 of at least 2**exponent."""
    unit = mpf(2) ** (25 - exponent)
    return head_and_tail(2 / mp.pi - unit * mp.nint(2 / mp.pi / unit))


def main():
    print('"""Made by scripts/fit_coefficients.py. Polynomials start with their constant term."""\n')
    print("from rocroller.ir.dtypes import float32, float64\n")
    print("# Each is the sum of two float64s.")
    constants = {"LN2": mp.ln2, "LOG2_E": 1 / mp.ln2, "LOG10_E": 1 / mp.ln10, "LOG10_2": mp.ln2 / mp.ln10}
    for name, number in (constants | {"HALF_PI": mp.pi / 2, "THIRD": mpf(1) / 3}).items():
        print(f"{name} = {head_and_tail(+number)}")
    print("\n# 2 / pi for float32s of at least 2**key, less the bits that add only whole turns to their product.")
    print("TWO_OVER_PI =", {exponent: window_of_two_over_pi(exponent) for exponent in (0, 45, 66, 87, 108)})
    print("# The first 1216 bits of 1 / (2 * pi) after the point, in 64-bit words.")
    words = [int(mp.ldexp(1 / (2 * mp.pi), 64 * place)) % 2**64 for place in range(1, 20)]
    print(f"TURNS_PER_RADIAN = ({', '.join(map(hex, words))})")
    for name, group in itertools.groupby(fits(), lambda fit: fit.name):
        entries = []
        for fit in group:
            for dtype, goal in fit.goals.items():
                spelled = [str(np.dtype(dtype).type(float(coefficient))) for coefficient in shortest(fit, goal)]
                entries.append(f"{dtype}: ({', '.join(spelled)})")
        print(f"\n# {fit.meaning}\n{name} = {{{', '.join(entries)}}}")


if __name__ == "__main__":
    main()
