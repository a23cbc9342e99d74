"""Scale words and units, which math-verify drops: by itself it takes `3 million` for 3, and `5 cm` for `5 m`.

These run with no time limit, so each takes time linear in the text.
"""

import re
from decimal import Decimal

_NUMBER = r"(?<![\w.,^])(?:\d{1,3}(?:(?:,|\{,\})\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?(?!\d)"
_GAP = r"(?:\s|~|\\[ ,;:!]){0,4}"
_TEXT = r"\\(?:text|textrm|textbf|mathrm|mbox|operatorname)\s?\{"

_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS_OF_TEN |= {"\u4e07": 4, "\u4ebf": 8}  # Chinese for ten thousand and a hundred million
_SUFFIXES = {
    "k": 3,
    "K": 3,
    "M": 6,
    "B": 9,
    "bn": 9,
}  # only after a currency sign, since 3M may be molar and 3k algebra
_SCALE_WORD = r"(?ai:hundred|thousand|lakh|million|crore|billion|trillion)s?\b|[\u4e07\u4ebf]"
_SCALED = re.compile(
    rf"(?P<number>{_NUMBER})(?P<closed>\}}?\$?){_GAP}(?P<text>{_TEXT})?(?P<words>(?:{_GAP}(?:{_SCALE_WORD})){{1,3}})"
)
_AND_A_HALF = re.compile(rf"(?<![\w.])(\d{{1,30}}){_GAP}({_TEXT})?{_GAP}and a half\b")
_ABBREVIATED = re.compile(rf"(?<=[$\u20ac\u00a3])({_NUMBER})(bn|[kKMB])\b(?!\$|\s?[-+=*/^])")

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
_WORD = r"(?:\u00b0 ?[CF]\b|[ap]\.m|[A-Za-z]{1,12}\b|[\u00b0%])"
_POWERED = rf"(?:(square|sq\.?|cubic) )?({_WORD})(?: ?\^ ?(-?\d)| (squared|cubed))?"
_QUANTITY = re.compile(rf"({_NUMBER}) ?{_POWERED}(?:(?: ?/ ?| per | an? ){_POWERED})?")
_POWERS = {"square": 2, "sq": 2, "sq.": 2, "squared": 2, "cubic": 3, "cubed": 3}

Quantity = tuple[Decimal, str]  # a number, and the name of its unit


def spelled_out(text: str) -> str:
    r"""Return the text with each number that has a scale word written in digits.

    >>> spelled_out(r"3 million, $2.5bn or \boxed{4\text{ thousand km}}")
    '3000000, $2500000000 or \\boxed{4000\\text{ km}}'
    """

    def scaled(match: re.Match[str]) -> str:
        words = re.findall(_SCALE_WORD, match["words"])
        power = sum(_POWERS_OF_TEN[word.lower().removesuffix("s")] for word in words)
        return _digits(match["number"], power) + match["closed"] + (match["text"] or "")

    text = _AND_A_HALF.sub(r"\1.5\2", text)
    text = _ABBREVIATED.sub(lambda match: _digits(match[1], _SUFFIXES[match[2]]), text)
    return re.sub(rf"(?<=\d){_TEXT}\s?\}}", "", _SCALED.sub(scaled, text))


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
        is_preposition = match[3] == "in" and re.match(r" \w", text[match.end() : match.end() + 2])
        if unit and not is_preposition:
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
