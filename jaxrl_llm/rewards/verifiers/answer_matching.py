"""The rules that decide whether two final answers are the same. The rewards in `answers` are built on them.

There are three kinds of rule:

- `normalise` and `words` give the form in which short answers are compared as text.
- `spelled_out` and `quantities` read scale words and units, which math-verify drops. By itself, math-verify takes
  `3 million` for 3, and `5 cm` for `5 m`.
- `check_all` compares mathematical answers. It settles plain numbers itself, and sends the rest to math-verify in
  worker processes that can be killed.

Only the workers have a time limit, so everything else here must take time linear in the length of the text.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from jaxrl_llm.rewards.reporting import Score
from jaxrl_llm.rewards.response_text import normalize_unicode
from jaxrl_llm.runtime.worker_pool import Pool

Job = tuple[tuple[str, ...], str]  # The gold answers, and the answer to compare with them.

# Patterns for comparing answers as text.
_ARTICLES = ("a", "an", "the")
_LETTER = r"[^\W\d_]"
_WRAPPING = " \t\r\n\"'`$\u2018\u2019\u201c\u201d"
# Any of these signs makes an answer a formula, or a name such as C++, in which every sign counts.
_FORMULA_SIGN = re.compile(
    r"[+<>=^*|~#%\\\u00b0\u00b1\u00d7\u00f7\u2190-\u22ff]"  # operators, relations and arrows
    rf"|(?<!\w)-(?=[(\[]|{_LETTER})|\w-$"  # -x, and the grade A-
    rf"|(?<!\w)(?:{_LETTER}|\d++)\s?[-/]\s?{_LETTER}(?!\w)"  # x-y and 2/x
    rf"|(?<!\w){_LETTER}(?:\s?/\s?| - )\d"  # x/2
    r"|\d\s?:\s?\d|\d - \d|^[(\[{][^,]*+,[^a-z]*+$"  # a ratio, a difference and an interval
)
_PROSE_WORD = re.compile(rf"(?<!\w){_LETTER}{{2,}}+(?![\w(])")  # A variable or a function such as sin(x) is not prose.
# These signs are punctuation in prose, but make a formula of an answer without words: x-1, n!, f(x) and y'.
_FORMULA_SIGN_UNLESS_PROSE = re.compile(rf"[\w)](?:\s?[-/:]\s?[\w(]|[!(\[])|\)\w|(?<!['\w]){_LETTER}'(?!\w)")

# Patterns for scale words, such as "million".
_NUMBER = r"(?<![\w.,^])(?:\d{1,3}(?:(?:,|\{,\})\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?(?!\d)"
_GAP = r"(?:\s|~|\\[ ,;:!]){0,4}"
_LATEX_TEXT = r"\\(?:text|textrm|textbf|mathrm|mbox|operatorname)\s?\{"

_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS_OF_TEN |= {"\u4e07": 4, "\u4ebf": 8}  # Chinese for ten thousand and a hundred million
# These suffixes count only after a currency sign, since 3M may be a concentration and 3k may be algebra.
_SUFFIXES = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9}
_SCALE_WORD = r"(?ai:hundred|thousand|lakh|million|crore|billion|trillion)s?(?![A-Za-z])|[\u4e07\u4ebf]"
# This matches spaces and delimiters within one paragraph.
_MARKUP = rf"(?:[^\S\n]|\n(?!\n)|[~}}$*_]|\\[ ,;:!()\]]|{_LATEX_TEXT}){{0,12}}"
_FRACTION = r"\\[dt]?frac\{\d{1,9}\}\{\d{1,9}\}|(?<![\w.])\d{1,9}/\d{1,9}"
_SCALED = re.compile(
    rf"(?:(?:(?P<whole>{_NUMBER}) ?)?(?P<fraction>{_FRACTION})"
    rf"|(?P<operand>\^\d|(?:[\^}}]|\\sqrt)\{{{_NUMBER}\}})"  # the end of a power, a root or another fraction
    rf"|(?P<number>{_NUMBER}))(?P<markup>{_MARKUP})"
    rf"(?P<words>(?:{_SCALE_WORD})(?:{_GAP}(?:{_SCALE_WORD})){{0,2}})"
)
# This matches a Chinese scale word that begins a longer word, such as the one for "ten thousand yuan".
_SCALE_IN_UNIT = re.compile(r"[\u4e07\u4ebf]{1,2}+(?=[\u4e00-\u9fff])")
_AND_A_HALF = re.compile(rf"(?<![\w.])(\d{{1,30}}){_GAP}({_LATEX_TEXT})?{_GAP}and a half\b")
# A bare $ opens LaTeX if algebra follows the suffix, or if the line's next $ closes it and starts no other price.
_IS_LATEX = r"[\\(!_{]|\s?[-+=*/^]|(?:\\.|[^\\$\n])*+\$(?!\d)"
_ABBREVIATED = re.compile(rf"(?:(\\\$|[\u20ac\u00a3])|\$)({_NUMBER})(bn|[kKMB])\b(?(1)|(?!{_IS_LATEX}))")

# Each string lists one unit's spellings, and the first spelling is the unit's name. A word of three or more letters
# also matches a lower-case spelling if the word has capitals or a plural "s".
_UNIT_SPELLINGS = (
    *("nm nanometer nanometre", "mm millimeter millimetre", "cm centimeter centimetre", "dm decimeter decimetre"),
    *("m meter metre", "km kilometer kilometre", "in inch inches", "ft foot feet", "yd yard", "mi mile"),
    *("mg milligram", "g gram", "kg kilogram kilo", "ton tonne", "oz ounce", "lb pound"),
    *("mL ml milliliter millilitre", "L l liter litre", "gal gallon", "quart", "pint", "cup", "acre", "hectare"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year"),
    *("am AM a.m", "pm PM p.m", "dollar USD", "cent", "euro EUR", "yuan", "yen", "rupee", "dozen", "percent %"),
    *("N newton", "kN", "J joule", "kJ kilojoule", "cal calorie", "kcal", "eV", "keV", "MeV", "kWh"),
    *("W watt", "mW", "kW kilowatt", "MW", "V volt", "mV", "kV", "A amp ampere", "mA", "ohm", "mol mole", "mmol"),
    *("Pa pascal", "kPa", "MPa", "atm", "Hz hertz", "kHz", "MHz", "GHz", "bit", "byte", "KB kB", "MB", "GB", "TB"),
    *(
        "\u00b0 deg degree",
        "rad radian",
        "\u00b0C C celsius",
        "\u00b0F F fahrenheit",
        "K kelvin",
        "mi/h mph",
        "km/h kph",
    ),
)
_UNITS = {spelling: line.split()[0] for line in _UNIT_SPELLINGS for spelling in line.split()}
_UNIT_WORD = r"(?:\u00b0 ?[CF]\b|[ap]\.m|[A-Za-z]{1,12}\b|[\u00b0%])"
# The four groups are a power before the unit, the unit, an exponent, and a power after the unit.
_UNIT_WITH_POWER = rf"(?:(square|sq\.?|cubic) )?({_UNIT_WORD})(?: ?\^ ?(-?\d)| (squared|cubed))?"
_QUANTITY = re.compile(rf"({_NUMBER}) ?{_UNIT_WITH_POWER}(?:(?: ?/ ?| per | an? ){_UNIT_WITH_POWER})?")
_POWERS = {"square": 2, "sq": 2, "sq.": 2, "squared": 2, "cubic": 3, "cubed": 3}

_BOXED_NUMBER = re.compile(r"\\boxed\{(-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)\}")
_workers = Pool(Path(__file__).with_name("math_worker.py"))


class Quantity(NamedTuple):
    """A number and the name of its unit, such as "cm^2" or "mi/h"."""

    number: Decimal
    unit: str


def normalise(text: str) -> str:
    """Return the canonical form of a short answer, in which equivalent answers are equal strings.

    Case, spacing and Markdown are always ignored. Prose also loses its articles and punctuation, but a formula keeps
    every sign.

    >>> [normalise(text) for text in ("The **Nile**.", "C++", "x > 3.", "-5", "1,000")]
    ['nile', 'c++', 'x>3', '-5', '1000']
    """
    text = _unwrapped(normalize_unicode(text).casefold().replace("\u2212", "-"))
    is_formula = _FORMULA_SIGN.search(text) or (
        _FORMULA_SIGN_UNLESS_PROSE.search(text) and not _PROSE_WORD.search(text)
    )
    if not is_formula:
        return words(text)
    text = re.sub(rf"(?<!{_LETTER})({_LETTER})\.(?!\d)", r"\1", text)  # This drops the dots in "3:30 p.m.".
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|^the\s|\$", "", text)
    for sign, spelling in (("\u2264", "<="), ("\u2265", ">="), ("\u2260", "!=")):
        text = text.replace(sign, spelling)
    return "".join(text.split())


def words(text: str) -> str:
    """Return the text's words without case, articles or punctuation. A number keeps its sign, point and slash."""
    text = normalize_unicode(text).casefold().strip()
    text = re.sub(r"(?<=\d),(?=\d)(?!\d{3}(?!\d))", " ", text)  # "1,2" must not become 12.
    *earlier, last = re.sub(r"(?!(?<![^\W\d])[-.](?=\d)|(?<=\d)/(?=\d))[^\w\s]", "", text).split() or [text]
    # The last word stays even if it is an article, as in "vitamin A". So does a text that is all punctuation.
    return " ".join([*(word for word in earlier if word not in _ARTICLES), last])


def spelled_out(text: str) -> str:
    r"""Return the text with each number that has a scale word written in digits.

    >>> spelled_out(r"3 million, $2.5bn or \boxed{4\text{ thousand km}}")
    '3000000, $2500000000 or \\boxed{4000\\text{ km}}'
    """
    text = _AND_A_HALF.sub(r"\1.5\2", text)
    text = _ABBREVIATED.sub(lambda match: (match[1] or "$") + _scaled_digits(match[2], _SUFFIXES[match[3]]), text)
    if re.search(_SCALE_WORD, text):  # Most texts have none, and this search is faster than the substitution.
        text = _SCALED.sub(_expand_scale_words, text)
    return re.sub(rf"(?<=[\d}}]){_LATEX_TEXT}\s?\}}", "", text)


def readings(text: str) -> list[str]:
    """Return `spelled_out` of the text for each way in which its scale words can be meant.

    In Chinese, a scale word can be part of a unit, and a question may ask for a number of such units. So a scale word
    that begins a longer word is read both as part of the number and as part of the unit.
    """
    return [spelled_out(reading) for reading in dict.fromkeys([text, _SCALE_IN_UNIT.sub("", text)])]


def quantities(text: str) -> list[Quantity]:
    r"""Return the numbers that are followed by a known unit, each with that unit's name.

    >>> [unit for _, unit in quantities(r"5\text{ cm}^2, 3 miles per hour, 2 apples")]
    ['cm^2', 'mi/h']
    """
    text = re.sub(r"\^\s?\{?\\circ\}?|\\degree", "\u00b0", text).replace("\u00b2", "^2").replace("\u00b3", "^3")
    text = re.sub(rf"{_LATEX_TEXT}|\\[ ,;:!()]|\\(?=%)|[~$*}}]|\{{(?!,)", " ", text.replace("{,}", ","))
    text = re.sub(r"(?i)(?:degrees?|\u00b0) (?=celsius|fahrenheit|[CF]\b)", "", " ".join(text.split()))
    results = []
    for match in _QUANTITY.finditer(text):
        unit = _unit_name(*match.group(2, 3, 4, 5))
        per_unit = _unit_name(*match.group(6, 7, 8, 9))
        if unit and not _is_word_or_variable(match):
            results.append(Quantity(_parse_number(match[1]), f"{unit}/{per_unit}" if per_unit else unit))
    return results


def units_conflict(gold: Sequence[Quantity], guess: Sequence[Quantity]) -> bool:
    """Return whether the guess gives one of the gold's numbers in another unit. A missing unit conflicts with none.

    >>> units_conflict(quantities("5 m"), quantities("5 cm")), units_conflict(quantities("5 m"), quantities("5 metres"))
    (True, False)
    """
    guess_units = dict(guess)
    for number, unit in dict(gold).items():
        # With one quantity on each side, compare the units even if the two numbers are written differently.
        fallback = guess[0].unit if len(gold) == len(guess) == 1 else unit
        if not _units_agree(unit, guess_units.get(number, fallback)):
            return True
    return False


def boxed(formula: str) -> str:
    r"""Return the formula in `\boxed{}`, with braces around long exponents so that `2^10` is not read as `2^1 0`."""
    return "\\boxed{" + re.sub(r"\^(\d{2,})", r"^{\1}", formula.strip()) + "}"


def check_all(jobs: Sequence[Job], timeout: float) -> list[Score]:
    """Return each job's score and note. An answer that hangs or crashes math-verify scores 0, and has a note."""
    quick_scores = [_compare_plain_numbers(*job) for job in jobs]
    slow_jobs = [job for job, score in zip(jobs, quick_scores, strict=True) if score is None]
    slow_scores = iter(_workers.map("score", slow_jobs, timeout))
    scores = [score or next(slow_scores) for score in quick_scores]
    return [(0.0, note) if note else (score, "") for score, note in scores]


def _compare_plain_numbers(golds: tuple[str, ...], answer: str) -> Score | None:
    """Return a job's score if it is certain without math-verify, and otherwise None."""
    if not golds:
        return None, ""
    matches = [_BOXED_NUMBER.fullmatch(text) for text in (answer, *golds)]
    if not all(matches):
        return None
    guess, *gold_numbers = [Decimal(match[1].replace(",", "")) for match in matches if match]
    if guess in gold_numbers:
        return 1.0, ""
    if all(number == number.to_integral_value() for number in (guess, *gold_numbers)):
        return 0.0, ""
    return None  # Unequal decimals may still match, because math-verify rounds them.


def _unwrapped(text: str) -> str:
    """Return the text without the quotes, emphasis, bullet and full stop around it."""
    text = re.sub(r"(?<![\w*)])(\*{1,3})([^*\n]{1,200})\1(?![\w*(])", r"\2", text)
    text = re.sub(r"^(?:[-*]|#+) (?=\w\w)", "", text.strip())
    text = re.sub(r"^\*{2,3}(?=\w)|(?<=[\w.])\*{2,3}$", "", text)  # Bold may be marked at one end only.
    opens_with_quote = "'" in text[:2] and not text[0].isalnum()
    closing = _WRAPPING if opens_with_quote else _WRAPPING.replace("'", "")  # Otherwise a final ' is a prime, as in y'.
    return text.lstrip(_WRAPPING).rstrip(closing + ".") or text


def _expand_scale_words(match: re.Match[str]) -> str:
    """Return the amount times its scale words, followed by the delimiters that stood between the two."""
    scale_words = re.findall(_SCALE_WORD, match["words"])
    power = sum(_POWERS_OF_TEN[word.lower().removesuffix("s")] for word in scale_words)
    if match["fraction"]:
        top, bottom = map(int, re.findall(r"\d+", match["fraction"]))
        numerator = _scaled_digits(str(_parse_number(match["whole"] or "0") * bottom + top), power)
        amount = re.sub(r"\d+", numerator, match["fraction"], count=1)
    elif match["operand"]:
        amount = rf"{match['operand']}\cdot{10**power}"
    else:
        amount = _scaled_digits(match["number"], power)
    return amount + re.sub(_GAP, "", match["markup"])


def _is_word_or_variable(match: re.Match[str]) -> bool:
    """Return whether what is spelled like a unit is something else: `5 in all`, `30 A triangle`, or `2L + 2W`."""
    word = match[3]
    before = match.string[max(match.start() - 4, 0) : match.start()]
    after = match.string[match.end() : match.end() + 3]
    if (word == "in" or re.fullmatch("[A-Z]", word)) and re.match(r" \w", after):
        return True
    in_formula = re.search(r"[\w)] ?[-+] ?$", before) or re.match(r"\(| ?(?:[-+]|\\[a-z]|[A-Za-z]\b)", after)
    return bool(re.fullmatch("[A-Za-z]", word) and in_formula)


def _units_agree(one: str, other: str) -> bool:
    """Return whether two units are the same, or one is a shortened form of the other.

    A rate may leave out its denominator, as `$5` does for `$5 a day`, and degrees may leave out their scale.
    """
    short, long = sorted((one, other), key=len)
    return short in (long, long.partition("/")[0]) or (short == "\u00b0" and long.startswith(short))


def _unit_name(before: str | None, word: str | None, exponent: str | None, after: str | None) -> str | None:
    """Return the name of a unit from the four groups of `_UNIT_WITH_POWER`, or None if the word is not a unit."""
    word = (word or "").replace(" ", "")
    name = _UNITS.get(word)
    if name is None and len(word) > 2:
        name = _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))
    power = exponent or _POWERS.get(before or after or "")
    return f"{name}^{power}" if name and power else name


def _parse_number(number: str) -> Decimal:
    return Decimal(re.sub(r"[{,}]", "", number))


def _scaled_digits(number: str, power: int) -> str:
    """Return `number` times 10 to the `power`, written in plain digits."""
    digits = f"{_parse_number(number).scaleb(power):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
