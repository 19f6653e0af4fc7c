"""The answer that one sentence gives. Where the sentence is unclear, it gives none."""

import re
from itertools import groupby

from prm.answers.numbers import FUNCTIONS, Number
from prm.answers.reading import MOST_CHARACTERS, read
from prm.answers.spelling import FORMULA, is_quantity_word
from prm.answers.values import Named

SENTENCE_END = re.compile(r"(?<!\b[ap]\.m)(?<!\bsq)[.!](?:\*\*)?\s+(?=[A-Z*])|。")
_AFTERTHOUGHT = re.compile(
    r",? (?:because|since|which|as)\b|, (?:not|so|i\.e\.|that is)\b| [\u2014\u2013] "
    r"|(?<=[a-z]{3}) (?=(?:for|after) \d)"
    r"| \((?:rounded|since|because|approx|to \d|to the|i\.e)[^()]*\)|です|である|입니다|이다"
)
_VERB = re.compile(
    r"\b(?:is|are|was|were|be|equals?|gets?|obtain|gives|yields|comes to"
    r"|est|ist|beträgt|lautet|sind|sont|es|son|é|è)\b"
    r"(?: equal to)?:?|:(?!\d\d)|：|等于|[是为為有得は]|равно?|равен"
)
_ROUGHLY = re.compile(
    r"^(?:(?:approximately|about|exactly|therefore|thus|then|just|simply|indeed|that|donc|also) )+"
)
_DOUBT = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|possibly|suppose|assum\w+|might|may|could|guess|claim\w*|says?|said|either"
    r"|neither|wrong|incorrect|false|doubt|unsure|nicht|kein\w*|pas|não|не)\b"
    r"|(?:\bnot|n't) (?:think|believe|sure|true)"
    r"|(?:\bnot|n't|cannot|never|\bno)\s*$|[不没非]|至少|至多|最多|最少|可能|如果"
    r"|(?:\b(?:is|are)|=) ?\S*\d.*\b(?:or|and)\b",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(?:not|never|cannot|no|but|or)\b|n['\u2019]t\b", re.IGNORECASE)
_ENGLISH = re.compile(
    r"\b(?:the|is|are|was|were|has|have|had|so|thus|hence|therefore|he|she|it|they|we|will|of)\b", re.I
)
# These may follow a number without changing it. Any other word must be its unit.
_HARMLESS = re.compile(
    r"in|of|for|to|at|on|a|an|as|from|with|when|per|each|every|more|left|total|altogether|overall|remaining|old|long"
    r"|tall|wide|high|away|is|are|was|were|works|holds|today|now|here|exactly",
    re.IGNORECASE,
)
_SETTING = re.compile(
    r"^(?:(?:So|Thus|Therefore),? )?(?:[Aa]fter|[Ii]n|[Ff]or|[Oo]ver|[Ww]ith|[Ss]ince) [^,]+, (?=[A-Za-z]+ )"
)
_CHUNK = re.compile(rf"(?:{FORMULA.pattern}|\\\(.*?\\\)|\\text\w*\{{[^{{}}]*\}}|\S)+")
# After these, a number is a part of the working, or a bound.
_WORKING = re.compile(
    r"(?:\b(?:step|case|part|equation|line|exceeds?|divides|add|subtract)"
    r"|\b(?:divi|multipl)\w+ (?:\w+ ){0,3}by)\Z",
    re.I,
)
_BOUNDS = {"least", "most", "squared", "cubed", "minimum", "maximum"}
_VALUE = re.compile(r"\d|\\(?!\(|\)|angle|triangle)|[<>=π∞]")
_PROSE = re.compile(r"[\"'(]*(?:[A-Za-z][a-z'\u2019-]+|[aI])[\"'),;:.!]*")


def answer_in(sentence: str, words: bool) -> str | None:
    """All of it; or what follows its verb; or its one formula. `words` allows an answer such as "east"."""
    text = _plain(sentence)
    if len(text) > MOST_CHARACTERS or text.endswith(("?", "？")):
        return None
    if _is_formula(text):
        return text
    text = _ROUGHLY.sub("", _plain(_AFTERTHOUGHT.split(text)[0]))
    if _is_formula(text):
        return text
    for verb in list(_VERB.finditer(text))[:8]:
        rest = _ROUGHLY.sub("", _plain(text[verb.end() :]))
        if _is_formula(rest):
            return None if _DOUBT.search(text[: verb.start()].rpartition(", ")[2]) else rest
    if found := _only_formula(_SETTING.sub("", text)):
        return found
    if verdict := re.match(r"(?i)(yes|no|true|false)[,!]", text):
        return verdict[1] if words else None
    if verdict := re.fullmatch(r"(?:\w+, )?[Tt]he (?:statement|claim) is (true|false)", text):
        return verdict[1]
    return text if words and (read(text).meanings or not re.search(r"(?<![\\\w])[a-z]{2,} ", text)) else None


def _plain(text: str) -> str:
    """Without markdown, decoration and the full stop."""
    text = re.sub(r"(?<![\w)}])(\*\*|__)(?=\S)(.+?)\1(?!\d)", r"\2", text)
    text = text.strip(' \t\r\n*`"“”#✅✓✔👉🎉:：').removesuffix("。")
    text = re.sub(r"(?<!\.\.)\.$|(?<=[A-Za-z]{2})!$", "", text)
    return text.strip(' *`"“”')


def _is_formula(text: str) -> bool:
    return read(text).is_math and not re.match(r"(?i:so|it|we|he|get|has|the) ", text)


def _is_constant(text: str) -> bool:
    values = [one.value if isinstance(one, Named) else one for one in read(text).meanings[:1]]
    return any(isinstance(value, Number) and not value.names for value in values)


def _only_formula(sentence: str) -> str | None:
    """With its unit, if no word of the sentence could make it another number."""
    chunks = [found[0] for found in _CHUNK.finditer(sentence)]
    if len(formulas := _formulas(chunks)) != 1:
        return None
    start, stop = formulas[0]
    words = [chunk.strip(",;:.!") for chunk in chunks]
    said = " ".join(words[:start] + words[stop:])
    # In another language, any word may be a denial.
    is_english = _ENGLISH.search(said) or (
        stop < len(words) and re.fullmatch(r"[A-Z]\w+ [a-z]+(?:s|ed) .*", said)
    )
    if (
        (start and not (is_english or _HARMLESS.fullmatch(words[-1])))
        or _DOUBT.search(said)
        or _DENIAL.search(said)
    ):
        return None
    before = words[max(0, start - 3) : start]
    if _WORKING.search(" ".join(words[:start])):
        return None
    near = before if before[-1:] in (["of"], ["to"], ["by"], ["the"]) else before[-1:]
    if any(
        is_quantity_word(word) or word == "up"
        for word in near
        if word.lower() not in ("the", "is", "was", "and")
    ):
        return None
    for end in range(min(len(chunks), stop + 4), stop - 1, -1):
        text, after = _plain(" ".join(chunks[start:end]).rstrip(",;")), words[end:]
        # "18 in total" is no length.
        has_unit = end > stop and _is_constant(text) and not (after and words[end - 1] == "in")
        if has_unit or (end == stop and read(text).is_math):
            harmless = not after or bool(_HARMLESS.fullmatch(after[0]))
            harmless = harmless or (has_unit and (after[0] == "than" or not is_quantity_word(after[0])))
            return text if harmless and not _BOUNDS.intersection(after[:3]) else None
    return None


def _formulas(chunks: list[str]) -> list[tuple[int, int]]:
    """The runs of chunks that are not words. A name such as $x$ or ABC alone is none."""
    prose = [bool(_PROSE.fullmatch(chunk)) and chunk not in (*FUNCTIONS, "pi") for chunk in chunks]
    for at in range(1, len(chunks) - 1):  # x = 1 or x = 4
        prose[at] &= chunks[at] not in ("or", "and") or prose[at - 1] or prose[at + 1]
    runs = [list(run) for is_prose, run in groupby(range(len(chunks)), prose.__getitem__) if not is_prose]
    return [(run[0], run[-1] + 1) for run in runs if any(_VALUE.search(chunks[at]) for at in run)]
