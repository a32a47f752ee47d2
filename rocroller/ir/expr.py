"""Host and index expressions: sizes, strides, addresses, masks, and numbers that the host computes.

An `Index` is a plain int or an `Expr`. Integer expressions never wrap. They are kept as polynomials over atoms
(variables and calls), so like terms cancel and an address falls apart into host, workgroup and lane terms. Every
constructor simplifies, and gives a plain number where the result is constant. `==` compares structure; `equal` builds a
condition. Conditions are integers that are 0 or 1."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import gcd, inf
from typing import Any

from rocroller.ir.host_functions import function_named, spelling_of

type Index = int | Expr
type Number = float | Expr  # a host expression or a constant of any Python type
type Monomial = tuple[Expr, ...]
type Terms = dict[Monomial, int]  # the empty monomial holds the constant

_LONGEST_KEY = 240  # beyond this a key is a digest, since shared subexpressions make text grow exponentially
_MOST_TERMS = 64  # a larger product is left unexpanded
_NO_VARIABLES: frozenset[Var] = frozenset()


class Expr:
    """`key` identifies the expression, `lo` and `hi` bound it inclusively, and `free` holds its variables."""

    __slots__ = ("free", "hi", "key", "lo")
    key: str
    lo: float
    hi: float
    free: frozenset[Var]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.key == other.key)

    def __repr__(self) -> str:
        return self.key

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value at compile time")

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else total((self, other))

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else weighted_total((self, other), (1, -1))

    def __rsub__(self, other: Index) -> Index:
        return weighted_total((self, other), (-1, 1))

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: Index) -> Index:
        return _product(self, other)

    def __floordiv__(self, other: Index) -> Index:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return mod(self, other)

    def __rmod__(self, other: Index) -> Index:
        return mod(other, self)

    def __xor__(self, other: Index) -> Index:
        return xor(self, other)

    __radd__, __rmul__, __rxor__ = __add__, __mul__, __xor__


class Var(Expr):
    """A named unknown. The name is a Python identifier, unique within a program."""

    __slots__ = ()

    def __init__(self, name: str, lo: float = -inf, hi: float = inf) -> None:
        self.key, self.lo, self.hi = name, lo, hi
        self.free = frozenset((self,))


class Call(Expr):
    """A function of `host_functions` applied to numbers. Build one with `call`."""

    __slots__ = ("args", "function")

    def __init__(self, function: str, args: tuple[Any, ...], lo: float = -inf, hi: float = inf) -> None:
        self.function, self.args, self.lo, self.hi = function, args, lo, hi
        self.key = _shortened(spell_call(function, [repr(arg) for arg in args]))
        self.free = free_variables(args)


class Polynomial(Expr):
    """A sum of products of integer atoms, other than a lone atom. Build one with operators or `from_terms`."""

    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        lo: float = 0
        hi: float = 0
        free = _NO_VARIABLES
        for monomial, coefficient in terms.items():
            least: float = coefficient
            most: float = coefficient
            for atom in monomial:
                least, most = multiply_ranges(least, most, atom.lo, atom.hi)
                free |= atom.free
            lo += least
            hi += most
        self.lo, self.hi, self.free = lo, hi, free
        self.key = _shortened(spell_terms(terms, repr))


def _shortened(key: str) -> str:
    return key if len(key) <= _LONGEST_KEY else "e" + hashlib.blake2b(key.encode(), digest_size=12).hexdigest()


def spell_call(function: str, args: list[str]) -> str:
    return spelling_of(function, len(args)).format(*args)


def spell_terms(terms: Terms, name: Callable[[Expr], str]) -> str:
    products = []
    for monomial, coefficient in terms.items():
        factors = [name(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(str(coefficient))
        products.append("*".join(factors))
    return "(" + " + ".join(sorted(products, reverse=True)) + ")"


_POSITIONS = tuple(Var(f"p{axis}", 0) for axis in range(64))


def position(axis: int) -> Var:
    """An element's index along an axis of the value in whose attributes the expression stands."""
    return _POSITIONS[axis]


def positions(rank: int) -> tuple[Var, ...]:
    return _POSITIONS[:rank]


def free_variables(numbers: Iterable[Any]) -> frozenset[Var]:
    free = _NO_VARIABLES
    for number in numbers:
        if isinstance(number, Expr):
            free |= number.free
    return free


def lowest(x: Index) -> float:
    return x.lo if isinstance(x, Expr) else x


def highest(x: Index) -> float:
    return x.hi if isinstance(x, Expr) else x


def multiply_ranges(a_lo: float, a_hi: float, b_lo: float, b_hi: float) -> tuple[float, float]:
    if a_lo >= 0 and b_lo >= 0:
        return a_lo * b_lo, a_hi and b_hi and a_hi * b_hi
    corners = [a and b and a * b for a in (a_lo, a_hi) for b in (b_lo, b_hi)]  # zero times infinity is zero
    return min(corners), max(corners)


# Polynomials


def terms_of(x: Index) -> Terms:
    """The polynomial's terms, which the caller must not change."""
    if type(x) is Polynomial:
        return x.terms
    if isinstance(x, Expr):
        return {(x,): 1}
    return {(): int(x)} if x else {}


def from_terms(terms: Terms) -> Index:
    if 0 in terms.values():
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if len(terms) > 1:
        return Polynomial(terms)
    for monomial, coefficient in terms.items():
        if not monomial:
            return coefficient
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else Polynomial(terms)
    return 0


def total(addends: Iterable[Index]) -> Index:
    terms: Terms = {}
    for addend in addends:
        for monomial, coefficient in terms_of(addend).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def weighted_total(addends: Iterable[Index], weights: Iterable[Index]) -> Index:
    terms: Terms = {}
    for addend, weight in zip(addends, weights, strict=True):
        scaled, factor = (addend * weight, 1) if isinstance(weight, Expr) else (addend, int(weight))
        for monomial, coefficient in terms_of(scaled).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient * factor
    return from_terms(terms)


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def _product(a: Expr, b: Index) -> Index:
    if not isinstance(b, Expr):
        return a if b == 1 else from_terms({monomial: c * int(b) for monomial, c in terms_of(a).items()})
    left, right = terms_of(a), terms_of(b)
    if len(left) * len(right) > _MOST_TERMS or max(map(len, left)) + max(map(len, right)) > _MOST_TERMS:
        return Call("mul", (a, b), *multiply_ranges(a.lo, a.hi, b.lo, b.hi))
    terms: Terms = {}
    for first, c in left.items():
        for second, d in right.items():
            monomial = tuple(sorted(first + second, key=repr))
            terms[monomial] = terms.get(monomial, 0) + c * d
    return from_terms(terms)


def partition(x: Index, keep: Callable[[Monomial], bool]) -> tuple[Index, Index]:
    """The sum of the terms that `keep` accepts, and the sum of the others."""
    kept: Terms = {}
    others: Terms = {}
    for monomial, coefficient in terms_of(x).items():
        (kept if keep(monomial) else others)[monomial] = coefficient
    return (x, 0) if not others else (0, x) if not kept else (from_terms(kept), from_terms(others))


def slope(x: Index, variable: Var) -> Index | None:
    """What `x` gains per step of `variable`; None if that is not the same at every step."""
    terms: Terms = {}
    for monomial, coefficient in terms_of(x).items():
        dependent = [atom for atom in monomial if variable in atom.free]
        if dependent == [variable]:
            terms[tuple(atom for atom in monomial if atom != variable)] = coefficient
        elif dependent:
            return None
    return from_terms(terms)


# Division


def _divide_terms(x: Index, divisor: int) -> tuple[Index, Index]:
    """q and r such that x = q * divisor + r, with as much as possible in q."""
    quotient: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in terms_of(x).items():
        if not monomial:
            quotient[()], rest[()] = divmod(coefficient, divisor)
        elif coefficient % divisor:
            rest[monomial] = coefficient
        else:
            quotient[monomial] = coefficient // divisor
    return from_terms(quotient), from_terms(rest)


def _low_digit(x: Expr, divisor: int) -> tuple[int, Index, Index] | None:
    """A factor f of the divisor, and q and r such that x = q * f + r with 0 <= r < f."""
    for factor in sorted({gcd(c, divisor) for monomial, c in terms_of(x).items() if monomial} - {1}, reverse=True):
        quotient, rest = _divide_terms(x, factor)
        if lowest(rest) >= 0 and highest(rest) < factor:
            return factor, quotient, rest
    return None


def floordiv(x: Index, divisor: Index) -> Index:
    if isinstance(divisor, Expr) or divisor <= 0:
        if not isinstance(x, Expr) and not isinstance(divisor, Expr):
            return x // divisor
        if lowest(x) >= 0 and lowest(divisor) >= 0:
            return 0 if highest(x) < max(lowest(divisor), 1) else Call("floordiv", (x, divisor), 0, highest(x))
        return Call("floordiv", (x, divisor))
    if not isinstance(x, Expr):
        return x // divisor
    if divisor == 1 or (x.lo >= 0 and x.hi < divisor):
        return x if divisor == 1 else 0
    whole, rest = _divide_terms(x, divisor)
    if not isinstance(rest, Expr) or (rest.lo >= 0 and rest.hi < divisor):
        return whole
    if digit := _low_digit(rest, divisor):
        return whole + floordiv(digit[1], divisor // digit[0])
    if type(rest) is Call and rest.function == "floordiv" and type(rest.args[1]) is int and rest.args[1] > 0:
        return whole + floordiv(rest.args[0], rest.args[1] * divisor)
    lo, hi = (bound if abs(bound) == inf else bound // divisor for bound in (rest.lo, rest.hi))
    return whole + Call("floordiv", (rest, divisor), lo, hi)


def mod(x: Index, divisor: Index) -> Index:
    if isinstance(divisor, Expr) or divisor <= 0:
        if not isinstance(x, Expr) and not isinstance(divisor, Expr):
            return x % divisor
        if lowest(divisor) < 0:
            return Call("mod", (x, divisor))
        return 0 if x == 0 else Call("mod", (x, divisor), 0, max(highest(divisor) - 1, 0))
    if not isinstance(x, Expr):
        return x % divisor
    rest = x if type(x) is not Polynomial and divisor > 1 else _divide_terms(x, divisor)[1]
    if not isinstance(rest, Expr) or (rest.lo >= 0 and rest.hi < divisor):
        return rest
    if digit := _low_digit(rest, divisor):
        return mod(digit[1], divisor // digit[0]) * digit[0] + digit[2]
    if type(rest) is Call and rest.function == "mod" and type(rest.args[1]) is int and rest.args[1] % divisor == 0:
        return mod(rest.args[0], divisor)
    return Call("mod", (rest, divisor), 0, divisor - 1)


def cdiv(x: Index, divisor: Index) -> Index:
    """Division that rounds up, by a positive divisor."""
    return (x + divisor - 1) // divisor


# Other integer functions


def xor(a: Index, b: Index) -> Index:
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a ^ b
    if a == 0 or b == 0:
        return a + b
    if min(lowest(a), lowest(b)) < 0:
        return Call("xor", (a, b))
    top = max(highest(a), highest(b))
    return Call("xor", (a, b), 0, top if top == inf else (1 << int(top).bit_length()) - 1)


def minimum(a: Index, b: Index) -> Index:
    if highest(a) <= lowest(b) or highest(difference := a - b) <= 0:
        return a
    if highest(b) <= lowest(a) or lowest(difference) >= 0:
        return b
    return Call("min", tuple(sorted((a, b), key=repr)), min(lowest(a), lowest(b)), min(highest(a), highest(b)))


def maximum(a: Index, b: Index) -> Index:
    if lowest(a) >= highest(b) or lowest(difference := a - b) >= 0:
        return a
    if lowest(b) >= highest(a) or highest(difference) <= 0:
        return b
    return Call("max", tuple(sorted((a, b), key=repr)), max(lowest(a), lowest(b)), max(highest(a), highest(b)))


def select(condition: Index, if_true: Index, if_false: Index) -> Index:
    if not isinstance(condition, Expr) or if_true == if_false:
        return if_false if condition == 0 else if_true
    lo, hi = min(lowest(if_true), lowest(if_false)), max(highest(if_true), highest(if_false))
    return Call("select", (condition, if_true, if_false), lo, hi)


# Conditions


def negative(x: Index) -> Index:
    if not isinstance(x, Expr):
        return int(x < 0)
    return 1 if x.hi < 0 else 0 if x.lo >= 0 else Call("negative", (x,), 0, 1)


def zero(x: Index) -> Index:
    if not isinstance(x, Expr):
        return int(x == 0)
    return 0 if x.lo > 0 or x.hi < 0 else Call("zero", (min(x, -x, key=repr),), 0, 1)


def less(a: Index, b: Index) -> Index:
    if type(b) is Call and b.function == "min":  # an edge tile's size: one half is often known
        return all_of(less(a, bound) for bound in b.args)
    return negative(a - b)


def at_most(a: Index, b: Index) -> Index:
    return negative(a - b - 1)


def equal(a: Index, b: Index) -> Index:
    return zero(a - b)


def not_(condition: Index) -> Index:
    if not isinstance(condition, Expr):
        return int(not condition)
    if type(condition) is Call and condition.function == "negative":
        return negative(-condition.args[0] - 1)
    if type(condition) is Call and condition.function == "not":
        return condition.args[0]  # type: ignore[no-any-return]
    return Call("not", (condition,), 0, 1)


def conjuncts(condition: Index) -> tuple[Index, ...]:
    """Conditions that together say what this one does."""
    if type(condition) is Call and condition.function == "and":
        return condition.args
    return () if condition == 1 else (condition,)


def all_of(conditions: Iterable[Index]) -> Index:
    parts = {part for condition in conditions for part in conjuncts(condition)}
    if 0 in parts:
        return 0
    return Call("and", tuple(sorted(parts, key=repr)), 0, 1) if len(parts) > 1 else next(iter(parts), 1)


def any_of(conditions: Iterable[Index]) -> Index:
    return not_(all_of(not_(condition) for condition in conditions))


# Any function, and walks over expressions

_SIMPLIFIERS: dict[str, Callable[..., Index]] = {
    "floordiv": floordiv,
    "mod": mod,
    "xor": xor,
    "min": minimum,
    "max": maximum,
    "select": select,
    "negative": negative,
    "zero": zero,
    "not": not_,
    "and": lambda *conditions: all_of(conditions),
}
INDEX_FUNCTIONS = frozenset({*_SIMPLIFIERS, "mul"})  # those that a device can evaluate too


def call(function: str, *args: Any, lo: float = -inf, hi: float = inf) -> Any:
    """Apply a function of `host_functions` by name. Those outside INDEX_FUNCTIONS take host values only."""
    if function in _SIMPLIFIERS:
        return _SIMPLIFIERS[function](*args)
    implementation = function_named(function)
    if not any(isinstance(arg, Expr) for arg in args) and not function.startswith("np."):
        return implementation(*args)
    return Call(function, args, lo, hi)  # a NumPy scalar stays a call, so that constants are Python's own


def operands_of(x: Expr) -> Iterator[Expr]:
    if type(x) is Call:
        yield from (arg for arg in x.args if isinstance(arg, Expr))
    elif type(x) is Polynomial:
        for monomial in x.terms:
            yield from monomial


def substitute(x: Any, replacements: Mapping[Var, Any], memo: dict[Expr, Any] | None = None) -> Any:
    """Replace variables all at once, and simplify. `memo` may be shared among calls with the same replacements."""
    if not isinstance(x, Expr) or x.free.isdisjoint(replacements):
        return x
    if type(x) is Var:
        return replacements[x]
    if memo is None:
        memo = {}
    if x not in memo:
        memo[x] = rebuild(x, lambda operand: substitute(operand, replacements, memo))
    return memo[x]


def replaced(x: Any, old: Index, new: Index) -> Any:
    """Like `substitute`, for any subexpression."""
    if x == old:
        return new
    return rebuild(x, lambda y: replaced(y, old, new)) if isinstance(x, Expr) and type(x) is not Var else x


def rebuild(x: Expr, change: Callable[[Any], Any]) -> Any:
    """The same call or polynomial, on changed operands."""
    if type(x) is Call:
        return call(x.function, *map(change, x.args), lo=x.lo, hi=x.hi)
    return weighted_total([product(map(change, monomial)) for monomial in terms_of(x)], terms_of(x).values())


def evaluate(x: Any, values: Mapping[str, Any], memo: dict[Expr, Any] | None = None) -> Any:
    """The value, given numbers or integer arrays for the variables, by name."""
    if not isinstance(x, Expr):
        return x
    if type(x) is Var:
        return values[x.key]
    if memo is None:
        memo = {}
    if x in memo:
        return memo[x]
    result: Any = 0
    if type(x) is Call:
        result = function_named(x.function)(*[evaluate(arg, values, memo) for arg in x.args])
    else:
        for monomial, coefficient in terms_of(x).items():
            term: Any = coefficient
            for atom in monomial:
                term = term * evaluate(atom, values, memo)
            result = result + term
    memo[x] = result
    return result


class SourceWriter:
    """Python source for host expressions. Run it with `host_functions.NAMESPACE` as its globals.

    Each distinct subexpression is assigned once, by a statement appended to `lines`."""

    def __init__(self, prefix: str = "host") -> None:
        self.lines: list[str] = []
        self._prefix = prefix
        self._names: dict[Expr, str] = {}

    def name(self, x: Any) -> str:
        if not isinstance(x, Expr):
            return f"({x!r})"
        if type(x) is Var:
            return x.key
        if x not in self._names:
            if type(x) is Call:
                text = spell_call(x.function, [self.name(arg) for arg in x.args])
            else:
                text = spell_terms(terms_of(x), self.name)
            self._names[x] = f"{self._prefix}{len(self._names)}"
            self.lines.append(f"{self._names[x]} = {text}")
        return self._names[x]
