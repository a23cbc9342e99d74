"""The form in which two short answers are compared as text. These take time linear in the text."""

import re

from jaxrl_llm.rewards.text import composed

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
_WORD = re.compile(rf"(?<!\w){_LETTER}{{2,}}+(?![\w(])")  # neither a variable, nor a function such as sin(x)
# What is punctuation among words, and makes a formula where there are none: x-1, n!, f(x) and y'.
_SIGNIFICANT_WITHOUT_WORDS = re.compile(rf"[\w)](?:\s?[-/:]\s?[\w(]|[!(\[])|\)\w|(?<!['\w]){_LETTER}'(?!\w)")


def normalise(text: str) -> str:
    """Return the answer without what does not change its meaning.

    Case, spacing and Markdown never count. In words, nor do articles and punctuation. In a formula every sign does.

    >>> [normalise(text) for text in ("The **Nile**.", "C++", "x > 3.", "-5", "1,000")]
    ['nile', 'c++', 'x>3', '-5', '1000']
    """
    text = _unwrapped(composed(text).casefold().replace("\u2212", "-"))
    is_formula = _SIGNIFICANT.search(text) or (_SIGNIFICANT_WITHOUT_WORDS.search(text) and not _WORD.search(text))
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
