"""The inputs of the code rewards: the program in a response, and the tests in a row of a published dataset.

Generated text is only cut and joined here. Even compiling it is left to the sandbox.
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
from jaxrl_llm.rewards.response_text import POST_COMPLETION, answer_part, last_block

_PYTHON_LANGUAGES = ("python", "python3", "py", "py3")
_UNINDENTED_LINE = re.compile(r"\n(?=[^\s#])")
_DATASET_FILENAME = "<a dataset's code>"

# This silences warnings from compiling a dataset's code. `warnings.catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=_DATASET_FILENAME)


class UnitTest(NamedTuple):
    """Python source that calls the generated code, and raises an exception if the code is wrong."""

    source: str
    entry_point: str


class StdioTest(NamedTuple):
    """An input for a whole program, and the output that the program must print."""

    stdin: str
    expected: str


class CallTest(NamedTuple):
    """The arguments for a function, and the value that the function must return."""

    entry_point: str
    arguments: list[object]
    expected: object


class Problem(NamedTuple):
    """A row's tests, and the code in its prompt that a response may continue."""

    tests: list[UnitTest | StdioTest | CallTest]
    prompt_code: str = ""


class _Block(NamedTuple):
    """A fenced code block. The language is empty if the fence names none."""

    language: str
    code: str


class _Markdown(NamedTuple):
    """A text that has been split at its code fences."""

    before: str  # The text before the first fence.
    blocks: list[_Block]
    any_closed: bool  # Whether any block has a closing fence.


def program(response: str, block: str = "last") -> str:
    r"""Return the first or last code block that is marked as Python, or else the first or last unmarked block.

    If the response has no fences, return its whole answer, with the indentation kept.

    >>> program("<think>```py\na\n```</think>```py\nb\n```\nprints\n```\nc\n```"), program("    return 1\n```\nDone")
    ('b', '    return 1')
    """
    if not answer_part(response):
        return ""
    text = response.partition(POST_COMPLETION)[0].rpartition("</think>")[2]
    text = (last_block(text) or text).replace("\r\n", "\n")
    before, blocks, any_closed = _split_at_fences(text)
    indented = before.lstrip("\n").startswith(("  ", "\t"))
    prompt_opened_fence = blocks and before.strip() and not blocks[0].language and (indented or not any_closed)
    if not blocks or prompt_opened_fence:
        return before[1:] if re.match(r" \S", before) else before
    marked = [code for language, code in blocks if language in _PYTHON_LANGUAGES]
    unmarked = [code for language, code in blocks if not language]
    choices = marked or unmarked or [""]
    return choices[0 if block == "first" else -1]


def candidate_sources(code: str, prompt_code: str) -> list[str]:
    """Return the programs that `code` may stand for, likeliest first. The sandbox runs the first that compiles."""
    if not prompt_code:
        return [code, textwrap.dedent(code)]
    if not code.lstrip("\n").startswith((" ", "\t")):
        # The code is either whole functions, or a function's body that has lost some of its indentation.
        as_functions = [runnable_prompt_code(prompt_code) + code, code]
        as_body = [prompt_code + textwrap.indent(code, "    "), f"{prompt_code}    {code}"]
        return as_functions + as_body

    # A base model writes on after the function until it is cut off. So also try ending at an unindented line.
    code_start = len(code) - len(code.lstrip())
    ends = [match.start() for match in _UNINDENTED_LINE.finditer(code, code_start)]
    as_body = [prompt_code + code[:end] for end in (len(code), *ends[-1:], *ends[:1])]
    starts_like_module = re.match(r"\s*(?:def|class|import|from) ", code)
    if starts_like_module and _defines(textwrap.dedent(code), _last_defined_name(prompt_code)):
        return [runnable_prompt_code(prompt_code) + textwrap.dedent(code), *as_body]
    return as_body


@functools.lru_cache(1024)
def runnable_prompt_code(prompt_code: str) -> str:
    """Return the prompt's code, with a body added if it ends on a signature. Return "" if the code is not Python."""
    for code in (prompt_code, f"{prompt_code}{' ' * 32}pass\n"):
        if not _syntax_error(code):
            return code
    return ""


def unit_problem(row: Mapping[str, object]) -> Problem:
    """Return the problem for `unit_tests`. Each item of `test_list` is one test, and the whole of `test` is another."""
    entry_point = row.get("entry_point") or ""
    if not (isinstance(entry_point, str) and re.fullmatch(r"(?:(?!\d)\w+(?:(?:\(\))?\.(?!\d)\w+)?)?", entry_point)):
        raise ConfigError(
            f"The column entry_point has {reprlib.repr(entry_point)}, which the tests cannot call. It must name a "
            "function, as in f or Class().f."
        )
    setup_lines = _sources_in(row, "test_imports") + _sources_in(row, "test_setup_code")
    setup = "".join(f"{line}\n" for line in setup_lines)
    sources = _sources_in(row, "test") + _sources_in(row, "test_list")
    prompt_code = _find_prompt_code(row.get("prompt"), entry_point)
    return Problem([UnitTest(setup + source, entry_point) for source in sources], prompt_code)


def io_problem(row: Mapping[str, object]) -> Problem:
    """Return the problem for `io_tests`, with the test cases from all of the row's columns."""
    columns = {name: value for name, value in row.items() if name not in ("inputs", "outputs")}
    if row.get("inputs") is not None or row.get("outputs") is not None:
        columns["inputs and outputs"] = {name: row.get(name) for name in ("inputs", "outputs")}
    tests: list[UnitTest | StdioTest | CallTest] = []
    for name, value in columns.items():
        try:
            tests += _read_cases(value)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The test cases in {name} cannot be read: {reprlib.repr(value)}. They must be {{inputs: [...], "
                "outputs: [...]} with equal lengths, a list of {input, output}, or either as JSON. Convert them with "
                "data.map."
            ) from error
    return Problem(tests)


def check_syntax(problem: Problem) -> None:
    """Raise `ConfigError` if one of the problem's unit tests does not compile."""
    for test in problem.tests:
        if not isinstance(test, UnitTest):
            continue
        error = _syntax_error(test.source)
        if error:
            raise ConfigError(f"The test {reprlib.repr(test.source)} is not Python: {error}. Fix it, or drop its row.")


def _find_prompt_code(prompt: object, entry_point: str) -> str:
    """Return the whole prompt, or else its last code block, that is Python and starts to define the entry point."""
    turns = prompt if isinstance(prompt, list) else [{"content": prompt}]
    text = turns[-1].get("content") if turns and isinstance(turns[-1], dict) else None
    if not (entry_point and isinstance(text, str)):
        return ""
    function_name = entry_point.rpartition(".")[2]
    for piece in [text, *(block.code for block in reversed(_split_at_fences(text).blocks))]:
        code = piece.rstrip() + "\n"
        if _defines(piece, function_name, indent=r"[ \t]*") and runnable_prompt_code(code):
            return code
    return ""


def _syntax_error(source: str) -> str:
    """Return why the source does not compile, or "". Use this only on a dataset's code, never on a response's."""
    try:
        compile(source, _DATASET_FILENAME, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error) or type(error).__name__
    return ""


def _defines(code: str, name: str, indent: str = "") -> bool:
    """Return whether a line defines the function or class `name`, after indentation that matches `indent`."""
    return bool(re.search(rf"(?m)^{indent}(?:def|class) {re.escape(name)}\b", code))


def _last_defined_name(code: str) -> str:
    names = re.findall(r"(?m)^(?:def|class) (\w+)", code)
    return names[-1] if names else ""


def _split_at_fences(text: str) -> _Markdown:
    """Return the text's fenced blocks. A fence may follow other text on its line, and the last block may be open."""
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    indent = None  # The indentation of the open block's fence, or None outside a block.
    any_closed = False
    for line in text.split("\n"):
        head, fence, tail = line.rstrip().rpartition("```")
        head = head.rstrip("`")
        if indent is not None:
            if fence and not tail:
                if head.strip():
                    blocks[-1][1].append(head.removeprefix(indent))
                indent = None
                any_closed = True
            else:
                blocks[-1][1].append(line.removeprefix(indent))
        elif fence and "```" not in head and re.fullmatch(r"[\w+#-]*", tail.strip()):
            if head.strip() and not blocks:
                before.append(head)
            blocks.append((tail.strip().lower(), []))
            indent = head if head.isspace() and len(head) > 1 else ""
        elif not blocks:
            before.append(line)
    return _Markdown("\n".join(before), [_Block(language, "\n".join(lines)) for language, lines in blocks], any_closed)


def _sources_in(row: Mapping[str, object], column: str) -> list[str]:
    """Return the pieces of source in a cell that holds one piece or a list of pieces, without the blank ones."""
    value = row.get(column)
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    sources = [item for item in items if isinstance(item, str)]
    if len(sources) != len(items):
        raise ConfigError(
            f"The column {column} has {reprlib.repr(value)}, which is not text. It must be Python source, or a list of "
            "such strings."
        )
    return [source for source in sources if source.strip()]


def _read_cases(cell: Any) -> Iterator[StdioTest | CallTest]:
    """Yield the test cases in a cell. An unknown format raises `KeyError`, `TypeError` or `ValueError`."""
    if isinstance(cell, str):
        cell = _load_json(cell) if cell.strip() else None
    if cell is None or cell == {}:
        return
    if isinstance(cell, list | tuple):
        for case in cell:
            yield _read_case(case["input"], case["output"], case.get("fn_name"))
    elif "test_cases" in cell:
        yield from _read_cases(cell["test_cases"])
    else:
        plural = "inputs" in cell
        inputs = cell["inputs" if plural else "input"]
        outputs = cell["outputs" if plural else "output"]
        if not (isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)):
            raise TypeError("The inputs and the outputs must be lists.")
        for case_input, expected in zip(inputs, outputs, strict=True):
            yield _read_case(case_input, expected, cell.get("fn_name"))


def _read_case(case_input: Any, expected: Any, function_name: object) -> StdioTest | CallTest:
    if not function_name:
        return StdioTest(_as_text(case_input), _as_text(expected))
    if isinstance(case_input, str):  # LiveCodeBench has one line of JSON for each argument.
        case_input = [_load_json(line) for line in case_input.split("\n") if line.strip()]
        expected = _load_json(expected)
    return CallTest(str(function_name), [_restore_integer_keys(argument) for argument in case_input], expected)


def _as_text(value: object) -> str:
    """Return an input or output as text. Some of APPS's are lists of lines."""
    if isinstance(value, list | tuple):
        return "\n".join(map(_as_text, value))
    if not isinstance(value, str | int | float):
        raise TypeError("An input or output must be text, a number or a list of lines.")
    return str(value)


def _restore_integer_keys(value: object) -> object:
    """Return a dict whose keys all spell integers with integer keys, since JSON made strings of them."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _load_json(text: str) -> object:
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))  # `int` refuses over 4,300 digits of text.
