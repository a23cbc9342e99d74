"""The form in which two short answers are compared as text. These take time linear in the text.

Scale words and units, which math-verify drops: by itself it takes `3 million` for 3, and `5 cm` for `5 m`.

These run with no time limit, so each takes time linear in the text.

Comparing mathematical answers: plain numbers here, and the rest in workers that can be killed.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from jaxrl_llm.rewards.reporting import Score
from jaxrl_llm.rewards.response_text import composed
from jaxrl_llm.runtime.worker_pool import Pool

_ARTICLES = ("a", "an", "the")
_LETTER = r"[^\W\d_]"
_WRAPPING = " \t\r\n\"'`$\u2018\u2019\u201c\u201d"
# What makes an answer a formula or a name such as C++, in which every sign counts.
_SIGNIFICANT = re.compile(
    r"[+<>=^*|~#%\\\u00b0\u00b1\u00d7\u00f7\u2190-\u22ff]"  # operators, relations and arrows
    rf"|(?<!\w)-(?=[(\[]|{_LETTER})|\w-$"  # -x, and the grade A-
    rf"|(?<!\w)(?:{_LETTER}|\d++)\s?[-/]\s?{_LETTER}(?!\w)"  # x-y and 2/x
    rf"|(?<!\w){_LETTER}(?:\s?/\s?| - )\d"  # x/2
    r"|\d\s?:\s?\d|\d - \d|^[(\[{][^,]*+,[^a-z]*+$"  # a ratio, a difference and an interval
)
_WORD_MATCHING = re.compile(rf"(?<!\w){_LETTER}{{2,}}+(?![\w(])")  # neither a variable, nor a function such as sin(x)
# What is punctuation among words, and makes a formula where there are none: x-1, n!, f(x) and y'.
_SIGNIFICANT_WITHOUT_WORDS = re.compile(rf"[\w)](?:\s?[-/:]\s?[\w(]|[!(\[])|\)\w|(?<!['\w]){_LETTER}'(?!\w)")


def normalise(text: str) -> str:
    """Return the answer without what does not change its meaning.

    Case, spacing and Markdown never count. In words, nor do articles and punctuation. In a formula every sign does.

    >>> [normalise(text) for text in ("The **Nile**.", "C++", "x > 3.", "-5", "1,000")]
    ['nile', 'c++', 'x>3', '-5', '1000']
    """
    text = _unwrapped(composed(text).casefold().replace("\u2212", "-"))
    is_formula = _SIGNIFICANT.search(text) or (
        _SIGNIFICANT_WITHOUT_WORDS.search(text) and not _WORD_MATCHING.search(text)
    )
    if not is_formula:
        return words(text)
    text = re.sub(rf"(?<!{_LETTER})({_LETTER})\.(?!\d)", r"\1", text)  # an abbreviation, as in 3:30 p.m.
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|^the\s|\$", "", text)
    for sign, spelling in (("\u2264", "<="), ("\u2265", ">="), ("\u2260", "!=")):
        text = text.replace(sign, spelling)
    return "".join(text.split())


def words(text: str) -> str:
    """Return the text's words without case, articles or punctuation. A number keeps its sign, point and slash."""
    text = composed(text).casefold().strip()
    text = re.sub(r"(?<=\d),(?=\d)(?!\d{3}(?!\d))", " ", text)  # 1,2 is not 12
    *earlier, last = re.sub(r"(?!(?<![^\W\d])[-.](?=\d)|(?<=\d)/(?=\d))[^\w\s]", "", text).split() or [text]
    # The last word stays even if it is an article, as in "vitamin A". So does a text that is all punctuation.
    return " ".join([*(word for word in earlier if word not in _ARTICLES), last])


def _unwrapped(text: str) -> str:
    """Return the text without the quotes, emphasis, bullet and full stop around it."""
    text = re.sub(r"(?<![\w*)])(\*{1,3})([^*\n]{1,200})\1(?![\w*(])", r"\2", text)
    text = re.sub(r"^(?:[-*]|#+) (?=\w\w)", "", text.strip())
    text = re.sub(r"^\*{2,3}(?=\w)|(?<=[\w.])\*{2,3}$", "", text)  # bold that is marked at one end only
    closing = _WRAPPING if "'" in text[:2] and not text[0].isalnum() else _WRAPPING.replace("'", "")  # y' has a prime
    return text.lstrip(_WRAPPING).rstrip(closing + ".") or text


_NUMBER = r"(?<![\w.,^])(?:\d{1,3}(?:(?:,|\{,\})\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?(?!\d)"
_GAP = r"(?:\s|~|\\[ ,;:!]){0,4}"
_TEXT = r"\\(?:text|textrm|textbf|mathrm|mbox|operatorname)\s?\{"

_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS_OF_TEN |= {"\u4e07": 4, "\u4ebf": 8}  # Chinese for ten thousand and a hundred million
# These count only after a currency sign, since 3M may be molar and 3k algebra.
_SUFFIXES = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9}
_SCALE_WORD = r"(?ai:hundred|thousand|lakh|million|crore|billion|trillion)s?(?![A-Za-z])|[\u4e07\u4ebf]"
_MARKUP = rf"(?:[^\S\n]|\n(?!\n)|[~}}$*_]|\\[ ,;:!()\]]|{_TEXT}){{0,12}}"  # spaces and delimiters, in one paragraph
_FRACTION = r"\\[dt]?frac\{\d{1,9}\}\{\d{1,9}\}|(?<![\w.])\d{1,9}/\d{1,9}"
_SCALED = re.compile(
    rf"(?:(?:(?P<whole>{_NUMBER}) ?)?(?P<fraction>{_FRACTION})"
    rf"|(?P<operand>\^\d|(?:[\^}}]|\\sqrt)\{{{_NUMBER}\}})"  # the end of a power, a root or another fraction
    rf"|(?P<number>{_NUMBER}))(?P<markup>{_MARKUP})"
    rf"(?P<words>(?:{_SCALE_WORD})(?:{_GAP}(?:{_SCALE_WORD})){{0,2}})"
)
_SCALE_IN_UNIT = re.compile(r"[\u4e07\u4ebf]{1,2}+(?=[\u4e00-\u9fff])")  # as in the word for "ten thousand yuan"
_AND_A_HALF = re.compile(rf"(?<![\w.])(\d{{1,30}}){_GAP}({_TEXT})?{_GAP}and a half\b")
# A bare $ opens LaTeX if algebra follows the suffix, or if the line's next $ closes it and starts no other price.
_IS_LATEX = r"[\\(!_{]|\s?[-+=*/^]|(?:\\.|[^\\$\n])*+\$(?!\d)"
_ABBREVIATED = re.compile(rf"(?:(\\\$|[\u20ac\u00a3])|\$)({_NUMBER})(bn|[kKMB])\b(?(1)|(?!{_IS_LATEX}))")

# Each unit's spellings. The first is its name, a plural "s" may follow a longer one, and only symbols have a case.
_SPELLINGS = (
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
_UNITS = {spelling: line.split()[0] for line in _SPELLINGS for spelling in line.split()}
_WORD_QUANTITIES = r"(?:\u00b0 ?[CF]\b|[ap]\.m|[A-Za-z]{1,12}\b|[\u00b0%])"
_POWERED = rf"(?:(square|sq\.?|cubic) )?({_WORD_QUANTITIES})(?: ?\^ ?(-?\d)| (squared|cubed))?"
_QUANTITY = re.compile(rf"({_NUMBER}) ?{_POWERED}(?:(?: ?/ ?| per | an? ){_POWERED})?")
_POWERS = {"square": 2, "sq": 2, "sq.": 2, "squared": 2, "cubic": 3, "cubed": 3}

Quantity = tuple[Decimal, str]  # a number, and the name of its unit


def spelled_out(text: str) -> str:
    r"""Return the text with each number that has a scale word written in digits.

    >>> spelled_out(r"3 million, $2.5bn or \boxed{4\text{ thousand km}}")
    '3000000, $2500000000 or \\boxed{4000\\text{ km}}'
    """
    text = _AND_A_HALF.sub(r"\1.5\2", text)
    text = _ABBREVIATED.sub(lambda match: (match[1] or "$") + _digits(match[2], _SUFFIXES[match[3]]), text)
    if re.search(_SCALE_WORD, text):  # Most texts have none, and this search is the quicker.
        text = _SCALED.sub(_scaled, text)
    return re.sub(rf"(?<=[\d}}]){_TEXT}\s?\}}", "", text)


def readings(text: str) -> list[str]:
    """Return the text spelled out in each way that it can be meant.

    Chinese makes units of its scale words, and a question asks for a number of such units. So a scale word that begins
    a longer word is read both as part of the number and as part of the unit.
    """
    return [spelled_out(each) for each in dict.fromkeys([text, _SCALE_IN_UNIT.sub("", text)])]


def quantities(text: str) -> list[Quantity]:
    r"""Return the numbers that are followed by a known unit, each with that unit's name.

    >>> [unit for _, unit in quantities(r"5\text{ cm}^2, 3 miles per hour, 2 apples")]
    ['cm^2', 'mi/h']
    """
    text = re.sub(r"\^\s?\{?\\circ\}?|\\degree", "\u00b0", text).replace("\u00b2", "^2").replace("\u00b3", "^3")
    text = re.sub(rf"{_TEXT}|\\[ ,;:!()]|\\(?=%)|[~$*}}]|\{{(?!,)", " ", text.replace("{,}", ","))
    text = re.sub(r"(?i)(?:degrees?|\u00b0) (?=celsius|fahrenheit|[CF]\b)", "", " ".join(text.split()))
    found = []
    for match in _QUANTITY.finditer(text):
        unit, per = _unit(*match.group(2, 3, 4, 5)), _unit(*match.group(6, 7, 8, 9))
        if unit and not _is_word_or_variable(match):
            found.append((_value(match[1]), f"{unit}/{per}" if per else unit))
    return found


def units_conflict(gold: list[Quantity], guess: list[Quantity]) -> bool:
    """Return whether the guess gives one of the gold's numbers in another unit. A missing unit conflicts with none.

    >>> units_conflict(quantities("5 m"), quantities("5 cm")), units_conflict(quantities("5 m"), quantities("5 metres"))
    (True, False)
    """
    last_units = dict(guess)
    for number, unit in dict(gold).items():
        only = guess[0][1] if len(gold) == len(guess) == 1 else unit  # The number may be spelled in another way.
        if not _agree(unit, last_units.get(number, only)):
            return True
    return False


def _scaled(match: re.Match[str]) -> str:
    """Return the amount times its scale words, followed by the delimiters that stood between the two."""
    words = re.findall(_SCALE_WORD, match["words"])
    power = sum(_POWERS_OF_TEN[word.lower().removesuffix("s")] for word in words)
    if match["fraction"]:
        top, bottom = map(int, re.findall(r"\d+", match["fraction"]))
        numerator = _digits(str(_value(match["whole"] or "0") * bottom + top), power)
        amount = re.sub(r"\d+", numerator, match["fraction"], count=1)
    elif match["operand"]:
        amount = rf"{match['operand']}\cdot{10**power}"
    else:
        amount = _digits(match["number"], power)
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


def _agree(one: str, other: str) -> bool:
    """A rate may leave out what it is per, as `$5` for `$5 a day` does, and degrees may leave out their scale."""
    short, long = sorted((one, other), key=len)
    return short in (long, long.partition("/")[0]) or (short == "\u00b0" and long.startswith(short))


def _unit(before: str | None, word: str | None, exponent: str | None, after: str | None) -> str | None:
    word = (word or "").replace(" ", "")
    name = _UNITS.get(word)
    if name is None and len(word) > 2:
        name = _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))
    power = exponent or _POWERS.get(before or after or "")
    return f"{name}^{power}" if name and power else name


def _value(number: str) -> Decimal:
    return Decimal(re.sub(r"[{,}]", "", number))


def _digits(number: str, power: int) -> str:
    digits = f"{_value(number).scaleb(power):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


Job = tuple[tuple[str, ...], str]  # gold answers, and the answer to check

_PLAIN = re.compile(r"\\boxed\{(-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)\}")
_pool = Pool(Path(__file__).with_name("math_worker.py"))


def boxed(formula: str) -> str:
    return "\\boxed{" + re.sub(r"\^(\d{2,})", r"^{\1}", formula.strip()) + "}"


def check_all(jobs: Sequence[Job], timeout: float) -> list[Score]:
    """Return each job's verdict. An answer that hangs or crashes the checker is wrong, and has a note."""
    known = [_at_sight(*job) for job in jobs]
    rest = iter(_pool.map("score", [job for job, verdict in zip(jobs, known, strict=True) if not verdict], timeout))
    verdicts = [verdict or next(rest) for verdict in known]
    return [(0.0, note) if note else (score, "") for score, note in verdicts]


def _at_sight(golds: tuple[str, ...], answer: str) -> Score | None:
    """Unequal decimals are left to math-verify, which rounds them."""
    if not golds:
        return None, ""
    found = [_PLAIN.fullmatch(text) for text in (answer, *golds)]
    if not all(found):
        return None
    guess, *numbers = [Decimal(match[1].replace(",", "")) for match in found if match]
    if guess in numbers:
        return 1.0, ""
    return (0.0, "") if all(x == x.to_integral_value() for x in (guess, *numbers)) else None
