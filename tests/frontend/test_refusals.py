"""What a kernel cannot do is refused with the user's line and the cause, and changes nothing."""

import re
import textwrap
import threading
import traceback
import types

import numpy as np
import pytest

import rocroller as rr
from tests.frontend.tracing import assert_matches, evaluated, sample

# Bodies of `def body(x, a, out, n)`, under a heading with the error and a phrase of it. `#!` marks each line that the
# message must name. x and out have 6 elements, `a` is 5 by 3, and n is 4.
CASES = """
== TypeError: covers one axis
for m, k in rr.grid(6, 4):  #!
    out[m] = 1
== TraceError: does not outlive one run
total = 0
for i in rr.range(n):
    total = total + x[i]  #!
out[0] = total
== TraceError: does not outlive one run
for m in rr.grid(6, 4):
    peak = rr.zeros(m, x.dtype)
    for i in rr.range(n):
        higher = np.maximum(peak, x[m])  #!
        peak = higher
== TraceError: does not outlive one run
state = types.SimpleNamespace(peak=x[0])
for i in rr.range(n):
    state.peak = np.maximum(x[i], 0)  #!
out[0] = state.peak  #!
== TraceError: does not outlive one run
i = -1
for i in rr.range(n):  #!
    out[i] = 1
out[0] = i  #!
== TraceError: does not outlive one run
saved = []
for m in rr.grid(6, 4):
    saved.append(x[m] + 1)  #!
out[0] = saved[0].sum()  #!
== TraceError: does not outlive one run
for m in rr.tiles(6, 4):  #!
    pass
out[m] = 1  #!
== TraceError: does not outlive one run
saved = {}
rr.cond(x[0] > 0,
    lambda: saved.update(y=x + 1),  #!
    lambda: out.fill(saved["y"].sum()))  #!
== TraceError: only in a `for` statement
out[0] = sum(x[i] for i in rr.range(n))  #!
== TraceError: `count` is rebound
count = 0
for i in rr.range(n):  #!
    count += 1
out[0] = count
== TraceError: `offset` is rebound
offset = 0
for i in rr.range(2):  #!
    offset += n
out[0] = offset
== TraceError: `first` is rebound
first = True
for i in rr.range(n):  #!
    out[i] = 1 if first else 2
    first = False
== TraceError: `first` is rebound
first, count = True, rr.zeros((), np.int32)
for m in rr.grid(1):
    total = rr.zeros((), np.int32)
    for i in rr.range(n):  #!
        total += 1 if first else 2
        first = False
    out[m] = total
== TraceError: `first` is rebound
first, second = x, out
for i in rr.range(n):  #!
    first, second = second, first
first[0] = 1
== TraceError: `state.count` changes
state = types.SimpleNamespace(count=0)
for i in rr.range(n):  #!
    state.count += 1
out[0] = state.count
== TraceError: `counts` changes
counts = np.zeros(1)
for i in rr.range(n):  #!
    counts[0] += 1
out[0] = counts[0]
== TraceError: `items` changes
items = []
rr.cond(x[0] > 9, lambda: items.append(1), lambda: None)  #!
out[0] = len(items)
== TraceError: `value` is rebound
value = x[0]
@rr.when(value > 5)  #!
def _():
    nonlocal value
    value = 5
out[0] = value
== TraceError: changes from trip to trip
numbers = iter(range(9))
for i in rr.range(n):  #!
    out[i] = next(numbers)
== TraceError: `trip` counts trips
for trip, i in enumerate(rr.range(n)):  #!
    if trip == 3:
        out[i] = 1
== TraceError: left early
for i in rr.range(n):  #!
    out[i] = 1
    break
== TraceError: left early
for m in rr.grid(6, 2):
    for i in rr.range(n):  #!
        return
== TraceError: left early
for i, j in zip(rr.range(n), rr.range(n)):  #!
    out[i] = j
== TraceError: only in a `for` statement
out[0] = len(list(rr.range(n)))  #!
== TraceError: only in a `for` statement
out[0] = len([*(1 for _ in rr.range(n))])  #!
== TraceError: needs a function
for _ in rr.while_(x[0] > 0):  #!
    pass
== TraceError: share no tiles
for m in rr.grid(1):
    total = rr.zeros((), x.dtype)
    for k in rr.grid(6, 2):  #!
        total += x[k].sum()
== TraceError: a race
for m, k in rr.grid((5, 3), 2):
    out[m] = a[m, k].sum(1)  #!
== TraceError: also reads or assigns them
for m in rr.grid(6, 2):
    out[0] += x[m].sum()  #!
    x[m] /= out[0]
== TraceError: sizes that the host knows
np.sort(x[: x[0].astype(int)])  #!
== TraceError: sizes that the host knows
out[0] = rr.arange(x[0].astype(int)).sum()  #!
== TraceError: must have a bound
for m in rr.grid(1):
    out[0] = rr.arange(x[0].astype(int)).sum()  #!
== TraceError: return different things
rr.cond(x[0] > 0, lambda: (x, x), lambda: x)  #!
== TraceError: cannot branch on a device value
out[...] = x if x[0] > 0 else -x  #!
== TraceError: cannot branch on a device value
out[...] = 0 < x < 1  #!
== TraceError: cannot branch on a device value
for i in rr.range(n):
    out[i] = max(i, 2)  #!
== TraceError: cannot search
out[0] = 3 in x  #!
== TraceError: cannot be a key
for i in rr.range(n):
    out[i] = {1: 5}.get(i, 0)  #!
== TraceError: needs an int here
for i in rr.range(n):
    out[i] = [1, 2, 3, 4][i]  #!
== TraceError: needs an int here
for m in rr.grid(6, 4):
    out[m] = np.zeros(m)  #!
== TraceError: needs this tensor's value
out[0] = float(x[0])  #!
== TraceError: needs this tensor's value
out[...] = np.asarray(x)  #!
== TraceError: np.linalg.inv is not supported
np.linalg.inv(a)  #!
== TraceError: np.unique is not supported
np.unique(x)  #!
== TraceError: np.add.outer is not supported
np.add.outer(x, x)  #!
== TraceError: `tolist`
x.tolist()  #!
== TraceError: 'casting'
x.astype(int, casting="safe")  #!
== TraceError: A mask picks
x[x > 0]  #!
== TraceError: `minlength`
np.bincount(x.astype(int))  #!
== TraceError: counts on the host
np.repeat(x, x.astype(int))  #!
== TraceError: cannot be merged
for m in rr.grid(5, 2):
    a[m].reshape(-1)  #!
== TraceError: must be known before the kernel runs
for m in rr.grid(6, x[0].astype(int)):  #!
    pass
== TraceError: needs an explicit launch
rr.program_id(0)  #!
== TraceError: is a constant
total = np.zeros(6)
total += x  #!
== TraceError: only compute with its scalars
rr.reduce(lambda p, q: x[p.astype(int)], x)  #!
== ValueError: shapes (6,) (5, 3)
x + a  #!
== ValueError: (5, 3) and (5, 3) do not match
a @ a  #!
== ValueError: (5, 3) to (6,)
out[...] = a  #!
== ValueError: could not be broadcast
for m, k in rr.grid((6, 6), 4):
    x[m] + x[k]  #!
== ValueError: The spans run up to 6, and its size is 5
for m in rr.grid(6, 4):
    out[m] = a[m, 0]  #!
== ValueError: Cannot reshape (5, 3) into (4, 3)
a.reshape(n, -1)  #!
== ValueError: cannot be joined
np.concatenate([a, a.T])  #!
== ValueError: do not fit operands
np.einsum("ijk->i", a)  #!
== ValueError: out of bounds for a tensor of dimension 2
a.sum(2)  #!
== ValueError: must be a scalar
rr.cond(x > 0, lambda: 1, lambda: 2)  #!
== ValueError: its tile has 3
rr.grid(a.shape, (1, 2, 3))  #!
== ValueError: must be positive
rr.tiles(6, 0)  #!
== ValueError: read-only
np.broadcast_to(x, (2, 6))[0] = 1  #!
== ValueError: negative integer powers
x.astype(int) ** -1  #!
== ValueError: cannot be squeezed
a.squeeze(0)  #!
== ValueError: 4 equal parts
np.split(x, n)  #!
== ValueError: must not be zero
rr.range(0, 6, n - 4)  #!
== TraceError: cannot be reversed
reversed(rr.range(n))  #!
== TraceError: both add to and compare
small = rr.zeros(2, np.int8)
for m in rr.grid(6, 2):
    rr.atomic_add(small, 0, 100)
    rr.atomic_max(small, 0, 1)  #!
== TraceError: known only inside it
for m in rr.grid(1):
    rr.cond(n > 0, lambda: x[rr.span(0, 4, x[0].astype(int))], lambda: 0)  #!
== TypeError: this is a tile
for m in rr.grid(6, 2):
    rr.atomic_add(x[m], 0, 1)  #!
== ValueError: k is 7
rr.topk(x, 7)  #!
== IndexError: It is 6, and the size is 6
out[0] = x[6]  #!
== IndexError: Too many indices
x[0, 0]  #!
== IndexError: valid indices
x[x]  #!
== TypeError: complex64 is not supported
x.astype(np.complex64)  #!
== TypeError: A complex cannot be an operand
x * 1j  #!
== TypeError: not defined for float32
x << 1  #!
== TypeError: cannot be written in place
counts = rr.zeros(6, np.int32)
counts += x  #!
== TypeError: use its `.index`
for m in rr.grid(6, 4):
    x[m] + m  #!
== TypeError: must be an integer, not a float
rr.range(n / 2)  #!
== TypeError: cannot be interpreted as an integer
x.sum(axis=0.5)  #!
== TraceError: positional argument
x.cumsum(0, None, None, 3)  #!
"""


@pytest.mark.parametrize("case", CASES.split("\n== ")[1:], ids=lambda case: case.partition("\n")[0])
def test_a_mistake_is_named_with_its_line(case, tmp_path):
    heading, _, body = case.partition("\n")
    error, _, phrase = heading.partition(": ")
    path, source = tmp_path / "user.py", "def body(x, a, out, n):\n" + textwrap.indent(body, "    ")
    path.write_text(source)
    namespace = {"np": np, "rr": rr, "types": types}
    exec(compile(source, str(path), "exec"), namespace)
    out = np.zeros(6, np.float32)
    with pytest.raises(getattr(rr, error, None) or eval(error), match=re.escape(phrase)) as caught:
        rr.kernel(namespace["body"])(sample(6), sample((5, 3)), out, 4)
    marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("#!")]
    assert str(caught.value).startswith(f"{path}:{marked[-1]}: ")
    assert all(f"{path}:{number}" in str(caught.value) for number in marked)
    frames = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert len([name for name in frames if "/rocroller/frontend/" in name]) <= 2
    assert not out.any()


def test_a_value_cannot_leave_its_trace():
    saved = []

    def keep(x):
        saved.append(x + 1)
        return x * 2

    evaluated(keep, sample(3))
    for use in (
        lambda: saved[0] + 1,
        lambda: np.asarray(saved[0]),
        lambda: evaluated(lambda x: x + saved[0], sample(3)),
    ):
        with pytest.raises(rr.TraceError, match=r"test_refusals.py:\d+: This value, from .*test_refusals.py:\d+"):
            use()


@pytest.mark.parametrize(
    ("function", "grid", "phrase"),
    [
        (lambda x: types.SimpleNamespace(y=x + 1), None, "returned in a SimpleNamespace"),
        (lambda x: x[: x[0].astype(int)], None, "does not know its shape"),
        (lambda x: x[0], 2, "each program of a launch"),
    ],
)
def test_some_values_cannot_be_returned(function, grid, phrase):
    with pytest.raises(rr.TraceError, match=phrase):
        evaluated(function, sample(3), grid=grid)


def test_the_language_works_only_inside_a_kernel():
    with pytest.raises(rr.TraceError, match="only inside a kernel"):
        rr.zeros(3)


def test_a_kernel_that_stores_nothing_is_reported():
    def forgetful(x, out):
        out = x + 1  # noqa: F841

    with pytest.warns(UserWarning, match="forgetful stores nothing"):
        evaluated(forgetful, sample(3), sample(3))


def test_a_kernel_without_a_source_file_still_has_lines():
    namespace = {}
    exec("def f(x):\n    y = x + 1\n    return y if y else x", namespace)
    with pytest.raises(rr.TraceError, match=r"^<string>:3: "):
        evaluated(namespace["f"], sample(3))


def _doubled(x, pause=lambda: None):
    out = rr.zeros(x.shape, x.dtype)
    for m in rr.grid(x.shape[0], 4):
        for _ in rr.range(2):
            pause()
            out[m] += x[m]
    return out


def test_an_exception_in_a_body_leaves_no_state_behind():
    with pytest.raises(ZeroDivisionError) as kept_alive:
        evaluated(_doubled, sample(6), lambda: 1 / 0)
    assert_matches(evaluated(_doubled, sample(6)), 2 * sample(6))
    assert kept_alive.value


def test_two_threads_trace_at_once():
    barrier, results = threading.Barrier(2, timeout=30), {}

    def doubled(x):
        out = rr.zeros(x.shape, x.dtype)
        for _ in rr.range(2):
            barrier.wait()
            out += x
        return out

    def work(size):
        results[size] = evaluated(doubled, sample(size))

    threads = [threading.Thread(target=work, args=(size,)) for size in (5, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_matches([results[5], results[9]], [2 * sample(5), 2 * sample(9)])
