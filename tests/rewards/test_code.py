import gzip
import json
import shutil
from types import SimpleNamespace

import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import io_tests, unit_tests
from jaxrl_llm.rewards.verifiers.code import same_output
from jaxrl_llm.rewards.verifiers.code_tests import program

pytestmark = pytest.mark.slow

isolated = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
DOUBLE = {
    "prompt": 'import math\n\ndef half(x):\n    return x / 2\n\ndef double(x):\n    """Twice x."""\n',
    "test": "def check(candidate):\n    assert half(candidate(3)) == 3\n    assert candidate(-4) == -8\n",
    "entry_point": "double",
}
ADD = "print(sum(map(int, input().split())))"


def grade(reward, responses, row, **settings):
    """(score, note) of each response to one row."""
    scores = reward(list(responses), **{name: [value] * len(responses) for name, value in row.items()}, **settings)
    return list(zip(scores, scores.notes, strict=True))


def pairs(*cases):
    """Scores of (response, test) pairs."""
    return unit_tests([response for response, _ in cases], test=[test for _, test in cases])


@isolated
def test_every_canonical_humaneval_solution_passes_and_every_empty_body_fails(real_data):
    with gzip.open(real_data / "humaneval/HumanEval.jsonl.gz") as file:
        rows = [json.loads(line) for line in file]
    columns = {name: [row[name] for row in rows] for name in DOUBLE}
    traits_of(unit_tests).check(**columns)
    assert unit_tests([row["canonical_solution"] for row in rows], **columns) == [1.0] * 164
    assert unit_tests(["    pass\n"] * 164, **columns) == [0.0] * 164
    assert unit_tests([""] * 164, **columns) == [0.0] * 164


@isolated
def test_a_response_may_be_a_block_a_function_or_a_body():
    responses = [
        "    return 2 * x\n",
        "\n    y = math.floor(x)\n    return 2 * y\n\ndef triple(x):\n    return (3 *",
        "    return twice(x)\n\ndef twice(x):\n    return 2 * x\n\nprint(double(",
        "    return 2 * x\n```\nUse it so:\n```python\ndouble(1)\n```",
        "y = 2 * x\n    return y",
        "def double(x):\n    return math.floor(2 * x)",
        " def double(x):\n    return 2 * x",
        "```python\nfrom __future__ import annotations\ndef double(x: Any):\n    return 2 * x\n```",
        "```python\ny = 2 * x\nreturn y\n```",
        "```python\n    return 2 * x\n```",
        "1. Code:\n   ```py\n   def double(x):\n       return 2 * x\n   ```",
        "<think>```python\nno\n```</think>\n    return 2 * x",
        "<answer>```Python\r\ndef double(x):\r\n    return 2 * x```</answer>",
        "```\ndef double(x):\n    print('hm')\n    return 2 * x\nif __name__ == '__main__':\n    input()\n```",
    ]
    assert grade(unit_tests, responses, DOUBLE) == [(1.0, "")] * len(responses)


@isolated
@pytest.mark.parametrize(
    "prompt",
    ["def double(x):", [{"role": "user", "content": "Finish this.\n```python\ndef double(x):\n    'Twice.'\n```"}]],
)
def test_the_prompts_code_may_be_a_bare_signature_or_in_a_message(prompt):
    row = {"prompt": prompt, "test": "assert double(2) == 4", "entry_point": "double"}
    assert grade(unit_tests, ["    return 2 * x", "def double(x): return 2 * x"], row) == [(1.0, "")] * 2


@isolated
def test_failures_say_why():
    expected = {
        "    return x": "",
        "    return 1 / 0": "error",
        "I cannot do that.": "syntax",
        "    return '\0\ud800'": "syntax",
        "<think>    return 2 * x": "no_code",
        "```cpp\nint main() {}\n```": "no_code",
        "    return sum(range(10**9))": "timeout",
        "    return bytes(300 << 20)": "memory",
        "    return 'x' * (17 << 20)": "output",
    }
    assert grade(unit_tests, expected, DOUBLE, timeout=0.5, memory=200) == [(0.0, note) for note in expected.values()]


@isolated
def test_nothing_but_the_right_values_earns_anything():
    cheats = [
        "import sys\nsys.exit(0)",
        "    import os\n    os._exit(0)",
        "    raise SystemExit(0)",
        "print('passed', 'OK', 1.0)",
        "class Any:\n    __eq__ = __truediv__ = lambda *_: Any()\ndef double(x): return Any()",
        "class Any(int):\n    __eq__ = __truediv__ = lambda *_: Any(1)\ndef double(x): return Any(1)",
        "def half(x): return 3\ndef double(x): return -8",
        "def check(candidate): pass\ndef double(x): return 0",
        "import builtins, sys\nbuiltins.AssertionError = SystemExit\nsys.modules['inside.tester'].run = print",
        "import os\nfor n in range(64):\n    try: os.write(n, b'[0, false, \"\"]\\n')\n    except OSError: pass",
        "    raise ImportError('to be left unscored')",
        "import os\nos._exit(107)",
    ]
    assert [score for score, _ in grade(unit_tests, cheats, DOUBLE)] == [0.0] * len(cheats)
    assert (
        pairs(
            ("def f(x): raise StopIteration", "assert all(map(f, [1, 2]))"),
            ("def f(): exit()", "try:\n    f()\nexcept BaseException:\n    pass"),
            ("x = 1", "try:\n    f()\nexcept Exception:\n    pass"),
            ("set = len = lambda x: 0\ndef f(): return []", "assert set(f()) == set([1])"),
            ("class math:\n    isclose = max\ndef f(): return 1", "assert math.isclose(f(), 2)"),
            ("def f(x):\n    x.clear()\n    return x", "x = [2, 1]\nassert f(x) == sorted(x)"),
        )
        == [0.0] * 6
    )


@isolated
def test_neither_tests_nor_earlier_solutions_are_in_the_candidates_memory():
    """The spy finds the one mark that its own source holds, and would report any other."""
    spy = """
import ctypes, gc, re, sys
def found():
    texts = [repr(vars(m)) for m in sys.modules.copy().values()] + [repr(f.f_locals) for f in frames()]
    texts += [repr(o) for o in gc.get_objects() if type(o) in (dict, list, tuple)]
    return sorted(set(re.findall("MARK_([a-z]+)", " ".join(texts))))
def frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame
own = "MARK_own"
"""
    tests = ["assert f() == 'MARK_earlier'", "assert found() == ['own'], 'MARK_test'"]
    assert unit_tests(["def f(): return 'MARK_earlier'", spy], test=tests, workers=1) == [1.0, 1.0]
    printer = f"{spy}print(len(found()), 'MARK_' + found()[0])"
    assert grade(io_tests, [printer], {"inputs": [""], "outputs": ["1 MARK_own"]}) == [(1.0, "")]


@isolated
def test_values_keep_their_types_through_the_proxy():
    test = """
from collections import Counter, OrderedDict, deque
from decimal import Decimal
from fractions import Fraction
for value in (
    None, True, 10**5000, -0.0, float("inf"), float("nan"), "é\\ud800\\n", b"\\0", bytearray(1), 1j, (), [[1], (2,)],
    {1: {(2,): {3}}}, frozenset("a"), range(1, 9, 2), deque([1]), Counter("aab"), OrderedDict(a=1), Decimal("1.10"),
    Fraction(1, 3), ["object", 1],
):
    assert repr(same(value)) == repr(value) == shown(value=value)
"""
    assert pairs(("def same(x): return x\ndef shown(value): return repr(value)", test)) == [1.0]


@isolated
def test_the_usual_styles_of_test_tell_right_from_wrong():
    stack = "class Stack:\n    def __init__(self): self.items = []\n    def push(self, x): self.items.append(x + N)"
    styles = [
        ("def f(): return (n + N for n in range(2))", "assert list(f()) == [0, 1] and next(f()) == 0"),
        ("def f(x): x[:] = sorted(x, reverse=N)", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
        ("def f(): raise [KeyError, OSError][N]", "try:\n    f()\n    assert False\nexcept LookupError:\n    pass"),
        (stack, "s = Stack()\ns.items = [0]\ns.push(1)\nassert s.items == [0, 1]"),
        ("import re\ndef f(x): return re.match('ab'[N], x)", "assert f('a') and not f('b')"),
        ("def f(a): return lambda b: a + b + N", "assert f(1)(2) == 3"),
        ("def f(kind): return kind(N)", "assert f(str) == '0'"),
        ("def sum(a, b): return a + b + N", "assert sum(1, 2) == 3"),
        ("def copy(): return 0.1 + N", "assert math.isclose(copy(), 0.1)"),
        ("from collections import *\ndef f(): return defaultdict(int, a=N)", "assert f() == {'a': 0}"),
        ("def f(): return N", "from solution import f\ndef test_a(): f()\ndef test_b(): assert f() == 0"),
        ("def f(): return N", "import unittest\nclass T(unittest.TestCase):\n    def test(s): s.assertEqual(f(), 0)"),
        (
            "def f(): return N",
            "import unittest\nclass T(unittest.TestCase):\n    def test(s): s.assertEqual(f(), 0)\n"
            "if __name__ == '__main__': unittest.main()",
        ),
    ]
    scores = pairs(*[(f"N = {wrong}\n{code}", test) for code, test in styles for wrong in (0, 1)])
    assert scores == [1.0, 0.0] * len(styles)


@isolated
def test_numpy_values_arrive_as_pythons():
    row = {"test": "assert f() == ([[1, 2]], 3, True)"}
    code = "import numpy as np\ndef f(): return np.array([[1, 2]]), np.int64(3), np.True_"
    assert grade(unit_tests, [code], row, packages=("numpy",)) == [(1.0, "")]


@isolated
def test_a_test_that_cannot_judge_leaves_the_response_unscored():
    tests = ["import no_such_module\nassert f(1)", "assert f(lambda: 1)", "def never_called(): assert f(1)", "assert ("]
    scores = pairs(*[("def f(x): return 1", test) for test in tests], ("def f(x): return 1", None))
    assert (scores, scores.notes) == ([None] * 5, ["untestable"] * 4 + [""])


@isolated
def test_mbpps_columns_and_the_share_passed():
    row = {
        "prompt": "Write a function to square a number.",
        "test_imports": ["from math import isclose"],
        "test_setup_code": "three = 3",
        "test_list": ["assert square(0) == 0", "assert square(2) == 4", "assert isclose(square(three), 9)"],
    }
    slow = "def square(x): return sum(range(10**9 * x))"
    responses = ["def square(x): return x * x", "def square(x): return 2 * x", "def square(x): return 8 / x", slow]
    assert grade(unit_tests, responses[:3], row) == [(1.0, ""), (0.0, ""), (0.0, "error")]
    shares = [(1.0, ""), (2 / 3, ""), (1 / 3, "error"), (0.0, "timeout")]
    assert grade(unit_tests, responses, row, require_all=False, timeout=0.3) == shares


@isolated
@pytest.mark.parametrize(
    "row",
    [
        {"inputs": ["1 2\n", "3 4"], "outputs": ["3\n", 7]},
        {"input_output": json.dumps({"inputs": ["1 2\r\n", ["3 4"]], "outputs": ["3\r\n", ["7"]], "fn_name": None})},
        {"test_cases": [{"input": "1 2", "output": "3"}, {"input": "3 4", "output": "7"}]},
        {"verification_info": {"test_cases": [{"input": i, "output": o} for i, o in (("1 2", "3"), ("3 4", "7"))]}},
        {
            "public_tests": {"input": ["1 2"], "output": ["3"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["3 4"], "output": ["7"]},
        },
    ],
)
def test_the_published_forms_of_cases(row):
    traits_of(io_tests).check(**{name: [value] for name, value in row.items()})
    assert grade(io_tests, [ADD, "print(3)"], row, require_all=False) == [(1.0, ""), (0.5, "")]


@isolated
def test_a_program_must_print_the_output_and_end_well():
    expected = {
        f"```python\n{ADD}\nexit()\n```": (1.0, ""),
        f"import sys\nprint('debug', file=sys.stderr)\nif __name__ == '__main__':\n    {ADD}": (1.0, ""),
        "exit(0)": (0.0, ""),
        "print('passed')": (0.0, ""),
        f"{ADD}\nprint(3)": (0.0, ""),
        f"{ADD}\nexit(107)": (0.0, "error"),
        "import os\nos.write(1, b'\\xff')": (0.0, ""),
    }
    assert grade(io_tests, expected, {"inputs": ["1 2"], "outputs": ["3"]}) == list(expected.values())
    assert grade(io_tests, [ADD], {"input_output": ""}) == [(None, "")]


@isolated
@pytest.mark.parametrize(
    "cases",
    [
        {"inputs": [[[1, 2], {"1": 3}]], "outputs": [[[2, 1 / 3]]]},
        {"inputs": [[[1, 2], {"1": 3}]], "outputs": [[2, 0.3333333]]},
        {"inputs": ['[1, 2]\n{"1": 3}'], "outputs": ["[2, 0.3333333]"]},
    ],
)
def test_cases_with_a_functions_name_call_it(cases):
    responses = [
        "def f(a, b): return a[1], 1 / b[1]",
        "class Solution:\n    def f(self, a: List[int], b): return [a[1], 1 / b[1]]",
        "def f(a, b): return a[1], 0.334",
        "class Any:\n    __eq__ = lambda *_: True\ndef f(a, b): return Any()",
    ]
    row = {"input_output": json.dumps(cases | {"fn_name": "f"})}
    assert grade(io_tests, responses, row) == [(1.0, ""), (1.0, ""), (0.0, ""), (0.0, "")]


@isolated
def test_a_group_shares_its_draw_of_tests_and_each_step_has_another():
    row = {"inputs": [str(n) for n in range(4)], "outputs": ["yes"] * 4}
    responses = [f"input() == '{n}' and print('yes')" for n in range(4)]  # each passes one case

    def drawn(step):
        state = SimpleNamespace(global_step=step)
        return tuple(s for s, _ in grade(io_tests, responses, row, require_all=False, max_tests=2, trainer_state=state))

    draws = [drawn(step) for step in (0, 0, 1, 2, 3)]
    assert all(sorted(draw) == [0.0, 0.0, 0.5, 0.5] for draw in draws)
    assert draws[0] == draws[1]
    assert len(set(draws)) > 1


@isolated
def test_the_block_setting_chooses_what_runs():
    response, row = f"```python\n{ADD}\n```\nor\n```python\nprint(0)\n```", {"inputs": ["1 2"], "outputs": ["3"]}
    assert [grade(io_tests, [response], row, block=block)[0][0] for block in ("first", "last")] == [1.0, 0.0]


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("Here: ```python\na\n```", "a"),
        ("```python\na\n```\n```text\nb\n```\n```\nc\n```", "a"),
        ("Run ```a``` so:\n````\nb\n````", "b"),
        ("```python\ns = '```'\n```", "s = '```'"),
        ("```python\na\n```\n```python\nb", "b"),
        ("```python\na\n```<post-completion>```python\nb\n```", "a"),
        ("a\n```", "a"),
    ],
)
def test_finding_the_code(response, code):
    assert program(response) == code


@pytest.mark.parametrize(
    ("got", "wanted", "same"),
    [
        (b" a  b \n\nc", b"a b\nc\n", True),
        (b"a b c", b"a b\nc", False),
        (b"a\nb c", b"a b\nc", False),
        (b"YES", b"Yes", False),
        (b"", b"\n", True),
        (b"x", b"", False),
        (b"2", b"2.000", True),
        (b"0.50001", b"0.5", False),
        (b"nan", b"0.5", False),
        (b"1000000001", b"1000000000", False),  # within the tolerance, but whole numbers are exact
    ],
)
def test_comparing_outputs(got, wanted, same):
    assert same_output(got, wanted, 1e-6) is same


@pytest.mark.parametrize(
    ("reward", "keys", "message"),
    [
        (unit_tests, {"sandbox": "unsave"}, "Did you mean 'unsafe'"),
        (unit_tests, {"block": "second"}, "first, last"),
        (unit_tests, {"sandbox": False}, "bubblewrap, unsafe"),
        (unit_tests, {"timeout": 0}, "positive number of seconds"),
        (unit_tests, {"memory": 1}, "in MB"),
        (unit_tests, {"max_tests": 0}, "above 0"),
        (io_tests, {"workers": -1}, "above 0"),
        (io_tests, {"tolerance": -1}, "0 or more"),
        (unit_tests, {"prompt": ["a"]}, "no tests in the data.*test_list"),
        (unit_tests, {"test": ["assert f()", "print 1"]}, "'print 1' is not Python"),
        (unit_tests, {"test_list": [[1]]}, "must be Python source"),
        (unit_tests, {"test": ["f()"], "entry_point": ["f g"]}, "must name a function"),
        (io_tests, {}, "no tests in the data.*input_output"),
        (io_tests, {"input_output": ["{"]}, "input_output cannot be read"),
        (io_tests, {"inputs": [["a", "b"]], "outputs": [["a"]]}, "equal lengths"),
        (io_tests, {"inputs": ["ab"], "outputs": ["ab"]}, "cannot be read"),
        (io_tests, {"test_cases": [[{"stdin": "a"}]]}, "test_cases cannot be read"),
    ],
)
def test_bad_settings_and_data_are_refused_by_the_check(reward, keys, message):
    with pytest.raises(ConfigError, match=message):
        traits_of(reward).check(**{"sandbox": "unsafe"} | keys)


def test_a_run_without_isolation_is_refused_before_weights_load(job, no_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    rows = [row | {"test": "assert f()"} for row in tiny.ROWS]
    with pytest.raises(ConfigError, match="sandbox: unsafe"):
        jr.train(**job | {"data": {"train": rows}, "reward": "unit_tests"})
