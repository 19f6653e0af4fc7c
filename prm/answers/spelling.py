"""From LaTeX, Unicode, plain text and numbers in words to one kind of token."""

import re
import unicodedata
from typing import NamedTuple

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {word: n for n, word in enumerate(_SMALL.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7,
    "billion": 10**9, "trillion": 10**12, "millionen": 10**6, "millone": 10**6, "milliard": 10**9,
    "milliarden": 10**9, "十": 10, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "만": 10**4, "亿": 10**8,
    "億": 10**8,
}  # fmt: skip
_PARTS = "half third fourth fifth sixth seventh eighth ninth tenth"
DENOMINATORS = {word: n for n, word in enumerate(_PARTS.split(), 2)}
DENOMINATORS |= {"halve": 2, "hundredth": 100, "thousandth": 1000}
# Beside a number, these make it another number, or a bound on one.
_QUANTITY_WORDS = re.compile(
    r"(?:and|or|not|nor|plus|minus|negative|times|over|under|above|below|divided|multiplied|squared?|cubed|root"
    r"|factorial|power|double|twice|triple|quarter|\w+illion\w*|\w+(?:teen|en|ie|d|r|x|h|f)th|than|less|fewer|least"
    r"|most|max|maximum|min|minimum|top|upward|onward|perhap|mod|modulo|choose|permille|gross|score|pi|the|is|was"
    r"|sine?|cosine|tangent|log|logarithm|reciprocal|inverse|opposite|multiple|factor|except|between|beyond)s?"
)

_COUNT = "|".join(sorted(_COUNTS, key=len, reverse=True))
_SCALE = "dozen|hundred|thousand|million|billion|trillion"
_IN_WORDS = re.compile(
    rf"\b(?:a (?=(?:{_SCALE})\b)|(?:{_COUNT})\b)"
    rf"(?:(?:[ -]|(?<=[dn]),? and |(?<=[dn]), |(?<= ))(?:{_COUNT}|{_SCALE})\b)*",
    re.I | re.A,
)
_CHINESE_DIGITS = dict(zip("零一二三四五六七八九两", [*range(10), 2], strict=True))
_SIGNS = {
    "\u2212": "-", "\u2013": "-", "\u2044": "/", "\u00d7": "*", "·": "*", "⋅": "*", "÷": "/", "π": r"\pi ",
    "∞": r"\infty ", "±": r"\pm ", "≤": "<=", "≥": ">=", "≠": "!=", "≈": r"\approx ", "\u222a": r"\cup ",
    "∈": r"\in ", "∅": r"\emptyset ", "√": r"\sqrt ", "∛": r"\cbrt ", "⟨": "(", "⟩": ")", "Ω": r"\Omega ",
    "μ": r"\mu ", "θ": r"\theta ", "∠": r"\angle ", "、": ",", "。": ".", "负": "-", "負": "-", "或": " or ",
    "和": " and ",
}  # fmt: skip
_SYNONYMS = {
    "times": "*", "cdot": "*", "ast": "*", "div": "/", "**": "^", "le": "<=", "leq": "<=", "leqslant": "<=",
    "ge": ">=", "geq": ">=", "geqslant": ">=", "lt": "<", "gt": ">", "ne": "!=", "neq": "!=", "dfrac": "frac",
    "tfrac": "frac", "cfrac": "frac", "dbinom": "binom", "tbinom": "binom", "varnothing": "emptyset",
    "mid": "|", "vert": "|", "lvert": "|", "rvert": "|", "langle": "(", "rangle": ")", "lbrace": r"\{",
    "rbrace": r"\}", "ldots": "...", "dots": "...", "cdots": "...", "inf": "infty", "infinity": "infty",
    "oo": "infty", "lg": "log", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "backslash": "setminus",
    "lor": "or", "land": "and", "ou": "or", "oder": "or", "et": "and", "und": "and", "+/-": "pm",
    "varphi": "phi", "varepsilon": "epsilon", r"\%": "%", r"\$": "$",
}  # fmt: skip
# These count without a backslash too.
_PLAIN_SYNONYMS = {"inf", "infinity", "oo", "lg", "asin", "acos", "atan", "ou", "oder", "et", "und"}
_UPRIGHT = re.compile(
    r"\\(?:text(?:rm|bf|it|normal)?|mathrm|mbox|operatorname|rm)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_LAYOUT = re.compile(
    r"\\(?:left|right)\.|\\(?:left|right|[Bb]igg?[lr]?|displaystyle|math(?:bf|it)|boldsymbol|vec|bf|boxed)(?![a-zA-Z])"
    r"|\\(?:text)?color\{\w+\}|\\!|`"
)
_SPACING = re.compile(r"\\\\|\\[,;: ()\[\]]|\\q?quad|~|\$\$")
# Between dollar signs that are not two prices.
FORMULA = re.compile(r"(?<!\\)\$((?:\\.|[^$\\])*[^\s$\\]|\s(?:\\.|[^$\\])*)\$(?!\d)")
_REPEATING = r"\d*\.\d*(?:\\(?:overline|bar) ?(?:\{\d+\}|\d)|\(\d+\)|\\dot ?\{?\d\}?(?:\d*\\dot ?\{?\d\}?)?)"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?!\d|,\d)|[1-9]\d?(?:,\d\d)+,\d{3}(?!\d|,\d)"
_PLAIN = rf"{_REPEATING}|(?:\d+\.\d+|\.\d+|\d+)(?:[eE][-+]?\d+)?"
_OTHER = r"\\[A-Za-z]+|\\.|[A-Za-z]+|[^\W\d_]+|<=|>=|!=|\*\*|\+/-|\.\.\.|\S"
# In brackets, a comma parts the items, however many digits follow it.
_TOKENS = [
    re.compile(rf"(\s*)(?:({numbers})|({_OTHER}))", re.S) for numbers in (f"{_GROUPED}|{_PLAIN}", _PLAIN)
]


class Token(NamedTuple):
    text: str
    kind: str = "sign"  # or number, command, word
    spaced: bool = False  # a space comes before it
    upright: bool = False  # it is set as text, and so is hardly a variable


def is_quantity_word(word: str) -> bool:
    stem = word.lower().removesuffix("s")
    return (
        stem in SCALES
        or stem in DENOMINATORS
        or stem in _COUNTS
        or bool(_QUANTITY_WORDS.fullmatch(word.lower()))
    )


def tokens(text: str) -> list[Token]:
    text, found = _respelled(text), list[Token]()
    position = depth = upright = 0
    spaced = False
    while match := _TOKENS[depth > 0].match(text, position):
        position, spaced, word = match.end(), spaced or bool(match[1]), match[3]
        if word in ("⟦", "⟧"):
            upright += 1 if word == "⟦" else -1
            continue
        if match[2]:
            found.append(Token(match[2].replace(",", ""), "number", spaced))
        else:
            kind = "command" if re.match(r"\\[A-Za-z]", word) else "word" if word.isalpha() else "sign"
            name = word[1:] if kind == "command" else word
            same = _SYNONYMS.get(name) if kind != "word" or name in _PLAIN_SYNONYMS else None
            kind = kind if same is None else "command" if same.isalpha() else "sign"
            found.append(Token(same or name, kind, spaced, upright > 0))
            depth += (found[-1].text in ("(", "[", r"\{")) - (found[-1].text in (")", "]", r"\}"))
        spaced = False
    return found[:-1] if found and found[-1].text in (".", ",") else found


def _respelled(text: str) -> str:
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text).replace("\u211d", r"\mathbb{R}")
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    text = re.sub(r"(?<=\d)(?:\\,|,\\!\s?|\\ |[ '])(?=\d{3}(?![\d/]))", "", text)
    text = re.sub(
        r"(?<![\d.])[1-9]\d{0,2}(?:\{,\}\d{3})+(?!\d)", lambda found: found[0].replace("{,}", ""), text
    )
    european = (
        r"(?<![\d.,])[1-9]\d{0,2}(?:(?:\.\d{3})+(?=(?:,|\{,\})\d+(?![\d.]))|(?:\.\d{3}){2,}(?!\d))(?:,\d+)?"
    )
    text = re.sub(european, lambda found: found[0].replace(".", "").replace(",", "."), text)
    text = re.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)
    text = re.sub(r"\^\s*(?:\\circ\b|\{\s*\\circ\s*\})|\\degree\b", "°", text)
    text = _SPACING.sub(lambda found: found[0] if found[0] == "\\\\" else " ", _LAYOUT.sub("", text))
    text = _UPRIGHT.sub(r"⟦\1⟧", FORMULA.sub(r" \1 ", text))
    text = re.sub(r"([$€£][\d.]+) ?(?:([kK])|(M)|B)\b", _lettered_scale, text)
    text = re.sub(r"(?:マイナス|минус|마이너스) ?", "-", text)
    text = re.sub(r"(?<=\d)[ ⟦]*\(?(?:in )?base[ ⟧]*(\d+)\)?", r"_{\1}", text)
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)", "*", text)
    return _from_words(text)


def _lettered_scale(found: re.Match[str]) -> str:
    return f"{found[1]} {'thousand' if found[2] else 'million' if found[3] else 'billion'}"


def _from_words(text: str) -> str:
    text = re.sub(rf"(?ai)\bhalf a (?={_SCALE})", "0.5 ", text)
    text = re.sub(r"(?ai)(?<= and )a half\b|^half$", "1/2", text)
    text = re.sub(rf"(?ai)\b(an?|{_COUNT})[ -]quarters?\b", r"\1 fourths", text)  # in digits, they are coins
    text = re.sub(rf"(?ai)\ban? (?=(?:{'|'.join(DENOMINATORS)})s?$)", "1 ", _IN_WORDS.sub(_english, text))
    text = re.sub(
        r"(?ai)\b(?:negative|minus|menos|moins|meno)(?=[ ⟧]+\d)", "-", re.sub(r"(?ai)\bper cent\b", "%", text)
    )
    text = re.sub(r"(?<=\w) an? (?=(?:second|minute|hour|day|week|month|year)\b)", " per ", text)
    text = re.sub(r"(?<=\d) point ((?:\d )*\d+)", lambda found: "." + found[1].replace(" ", ""), text)
    text = re.sub(r"(?<=\d) and (?=1/2\b)|(?<=\d)-(?=[a-z]{4,})", " ", text)
    text = re.sub(
        r"(?<![\d万亿])[零一二三四五六七八九两十百][零一二三四五六七八九两十百千万亿]*", _chinese, text
    )
    text = re.sub(r"100分之([\d.]+)", r"\1%", re.sub(r"(?<=\d)点(?=\d+$)", ".", text))
    return re.sub(r"(\d+)分[之の](\d+)", r"\2/\1", text)


def _english(found: re.Match[str]) -> str:
    total = group = 0
    previous = ""
    for word in re.findall(rf"\b(?:{_COUNT}|{_SCALE})\b", found[0].lower()):
        if word in _COUNTS:
            if previous in _COUNTS and not (_COUNTS[previous] >= 20 and _COUNTS[word] < 10):
                return re.sub(rf"(?ai)\b(?:{_COUNT})\b", lambda one: str(_COUNTS[one[0].lower()]), found[0])
            group += _COUNTS[word]
        elif SCALES[word] <= 100:
            group = (group or 1) * SCALES[word]
        else:
            total, group = total + (group or 1) * SCALES[word], 0
        previous = word
    return str(total + group)


def _chinese(found: re.Match[str]) -> str:
    if re.search("[百千万][一二三四五六七八九]$|[一二三四五六七八九]{2}", found[0]):
        return found[0]  # 三百五 is 350 in speech, and 三四 is three or four
    total = group = digit = 0
    for sign in found[0]:
        if sign in _CHINESE_DIGITS:
            digit = _CHINESE_DIGITS[sign]
        elif SCALES[sign] < 10**4:
            group, digit = group + (digit or 1) * SCALES[sign], 0
        else:
            total, group, digit = total + (group + digit) * SCALES[sign], 0, 0
    return str(total + group + digit)
