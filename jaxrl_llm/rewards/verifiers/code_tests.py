"""Finding the program in a response. Generated text is only cut here: even compiling it is left to the sandbox.

A row's tests, from the columns that published datasets use.
"""

import functools
import json
import re
import reprlib
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.rewards.response_text import AFTERWORD, answer_part, last_block

_PYTHON = ("python", "python3", "py", "py3")
_UNINDENTED = re.compile(r"\n(?=[^\s#])")
_FILE = "<a dataset's code>"
warnings.filterwarnings("ignore", module=_FILE)  # catch_warnings is not safe among threads


def program(response: str, block: str = "last") -> str:
    r"""The first or last block marked as Python, else unmarked; with no fences, the whole answer, indentation kept.

    >>> program("<think>```py\na\n```</think>```py\nb\n```\nprints\n```\nc\n```"), program("    return 1\n```\nDone")
    ('b', '    return 1')
    """
    if not answer_part(response):
        return ""
    text = response.partition(AFTERWORD)[0].rpartition("</think>")[2]
    text = (last_block(text) or text).replace("\r\n", "\n")
    before, blocks, closed = _fenced(text)
    indented = before.lstrip("\n").startswith(("  ", "\t"))
    if not blocks or (before.strip() and not blocks[0][0] and (indented or not closed)):  # the prompt opened the fence
        return before[1:] if re.match(r" \S", before) else before
    found = [code for mark, code in blocks if mark in _PYTHON] or [code for mark, code in blocks if not mark] or [""]
    return found[0 if block == "first" else -1]


def readings(code: str, opening: str) -> list[str]:
    """The programs that `code` may stand for, likeliest first. `opening` is the prompt's code, if it has any."""
    if not opening:
        return [code, textwrap.dedent(code)]
    if not code.lstrip("\n").startswith((" ", "\t")):  # whole functions, or a body that lost some of its indentation
        whole = [completed(opening) + code, code]
        return [*whole, opening + textwrap.indent(code, "    "), f"{opening}    {code}"]
    # A base model goes on after the function, and is cut off somewhere.
    ends = [found.start() for found in _UNINDENTED.finditer(code, len(code) - len(code.lstrip()))]
    bodies = [opening + code[:end] for end in (len(code), *ends[-1:], *ends[:1])]
    if re.match(r"\s*(?:def|class|import|from) ", code) and _defines(textwrap.dedent(code), _last_name(opening)):
        return [completed(opening) + textwrap.dedent(code), *bodies]
    return bodies


def prompt_code(prompt: Any, entry_point: str) -> str:
    """The prompt, or else its last block of code, if that begins the entry point's definition."""
    turns = prompt if isinstance(prompt, list) else [{"content": prompt}]
    text = turns[-1].get("content") if turns and isinstance(turns[-1], dict) else None
    if not (entry_point and isinstance(text, str)):
        return ""
    pieces = [text, *(code for _, code in reversed(_fenced(text)[1]))]
    openings = (piece.rstrip() + "\n" for piece in pieces if _defines(piece, entry_point.rpartition(".")[2], r"[ \t]*"))
    return next(filter(completed, openings), "")


@functools.lru_cache(1024)
def completed(opening: str) -> str:
    """The prompt's code, with a body if it ends on a signature; nothing if it is not Python."""
    return next((code for code in (opening, f"{opening}{' ' * 32}pass\n") if not syntax_error(code)), "")


def syntax_error(source: str) -> str:
    """For the dataset's code, not a response's."""
    try:
        compile(source, _FILE, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error) or type(error).__name__
    return ""


def _defines(code: str, name: str, indent: str = "") -> bool:
    return bool(re.search(rf"(?m)^{indent}(?:def|class) {re.escape(name)}\b", code))


def _last_name(opening: str) -> str:
    return ["", *re.findall(r"(?m)^(?:def|class) (\w+)", opening)][-1]


def _fenced(text: str) -> tuple[str, list[tuple[str, str]], bool]:
    """What precedes the first fence, each block's (language, code), and whether any block is closed."""
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    margin, closed = None, False
    for line in text.split("\n"):
        head, fence, mark = line.rstrip().rpartition("```")
        head = head.rstrip("`")
        if margin is not None:
            ends = fence and not mark
            if head.strip() or not ends:
                blocks[-1][1].append((head if ends else line).removeprefix(margin))
            margin, closed = (None, True) if ends else (margin, closed)
        elif fence and "```" not in head and re.fullmatch(r"[\w+#-]*", mark := mark.strip()):
            before += [head] if head.strip() and not blocks else []
            blocks.append((mark.lower(), []))
            margin = head if head.isspace() and len(head) > 1 else ""
        elif not blocks:
            before.append(line)
    return "\n".join(before), [(mark, "\n".join(lines)) for mark, lines in blocks], closed


_CASES = (
    "It must hold {inputs: [...], outputs: [...]} of equal lengths, a list of {input, output}, or either as JSON. "
    "Convert it with data.map."
)


class Unit(NamedTuple):
    source: str
    entry_point: str


class Stream(NamedTuple):
    stdin: str
    wanted: str


class Call(NamedTuple):
    entry_point: str
    arguments: list[Any]
    wanted: Any


class Problem(NamedTuple):
    tests: list[Unit | Stream | Call]
    opening: str = ""  # the prompt's code


def unit_problem(row: Mapping[str, Any]) -> Problem:
    """Each line of `test_list` is a test, and so is the whole of `test`."""
    entry_point = row.get("entry_point") or ""
    if not (isinstance(entry_point, str) and re.fullmatch(r"(?:(?!\d)\w+(?:(?:\(\))?\.(?!\d)\w+)?)?", entry_point)):
        raise ConfigError(f"entry_point is {reprlib.repr(entry_point)}. It must name a function, as in f or Class().f.")
    setup = "".join(f"{line}\n" for name in ("test_imports", "test_setup_code") for line in _texts(row, name))
    sources = [source for name in ("test", "test_list") for source in _texts(row, name)]
    return Problem(
        [Unit(setup + source, entry_point) for source in sources], prompt_code(row.get("prompt"), entry_point)
    )


def check_syntax(problem: Problem) -> None:
    for test in problem.tests:
        if isinstance(test, Unit) and (error := syntax_error(test.source)):
            raise ConfigError(f"The test {reprlib.repr(test.source)} is not Python: {error}. Mend it, or drop its row.")


def io_problem(row: Mapping[str, Any]) -> Problem:
    """The cases of all of the row's columns."""
    columns = {name: value for name, value in row.items() if name not in ("inputs", "outputs")}
    if row.get("inputs") is not None or row.get("outputs") is not None:
        columns["inputs and outputs"] = {name: row.get(name) for name in ("inputs", "outputs")}
    tests: list[Unit | Stream | Call] = []
    for name, value in columns.items():
        try:
            tests += _cases(value)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"The cases in {name} cannot be read: {reprlib.repr(value)}. {_CASES}") from error
    return Problem(tests)


def _texts(row: Mapping[str, Any], name: str) -> list[str]:
    value = row.get(name)
    texts = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{name} is {reprlib.repr(value)}. It must be Python source, or a list of such texts.")
    return [text for text in texts if text.strip()]


def _cases(value: Any) -> Iterator[Stream | Call]:
    if isinstance(value, str):
        value = _loads(value) if value.strip() else None
    if value is None or value == {}:
        return
    if isinstance(value, list | tuple):
        yield from (_case(case["input"], case["output"], case.get("fn_name")) for case in value)
    elif "test_cases" in value:
        yield from _cases(value["test_cases"])
    else:
        lists = [value[name] for name in (("inputs", "outputs") if "inputs" in value else ("input", "output"))]
        if not all(isinstance(each, list | tuple) for each in lists):
            raise TypeError("not lists")
        yield from (_case(given, wanted, value.get("fn_name")) for given, wanted in zip(*lists, strict=True))


def _case(given: Any, wanted: Any, function: Any) -> Stream | Call:
    if not function:
        return Stream(_lines(given), _lines(wanted))
    if isinstance(given, str):  # one line of JSON to an argument, as in LiveCodeBench
        given, wanted = [_loads(line) for line in given.split("\n") if line.strip()], _loads(wanted)
    return Call(str(function), [_number_keys(argument) for argument in given], wanted)


def _lines(value: Any) -> str:
    """Some of APPS's inputs and outputs are lists of lines."""
    if isinstance(value, list | tuple):
        return "\n".join(map(_lines, value))
    if not isinstance(value, str | int | float):
        raise TypeError("not text")
    return str(value)


def _number_keys(value: Any) -> Any:
    """JSON has made text of them."""
    numbered = isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in value)
    return {int(key): item for key, item in value.items()} if numbered else value


def _loads(text: str) -> Any:
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))  # int alone refuses over 4,300 digits
