"""The answer that one sentence gives. Where the sentence is unclear, it gives none."""

import re
from itertools import groupby

from prm.answers.numbers import FUNCTIONS
from prm.answers.reading import MOST_CHARACTERS, read
from prm.answers.spelling import FORMULA, is_quantity_word

SENTENCE_END = re.compile(r"(?<!\b[ap]\.m)(?<!\bsq)[.!](?:\*\*)?\s+(?=[A-Z*])|。")
_AFTERTHOUGHT = re.compile(
    r",? (?:because|since|which|as)\b|, (?:not|so|i\.e\.|that is)\b| [\u2014\u2013] |(?<=[a-z]{3}) (?=(?:for|after) \d)"
    r"| \((?:rounded|since|because|approx|to \d|to the|i\.e)[^()]*\)|です|である|입니다|이다"
)
_VERB = re.compile(
    r"\b(?:is|are|was|were|be|equals?|gets?|obtain|gives|yields|comes to|est|ist|beträgt|lautet|sind|sont|es|son|é|è)\b"
    r"(?: equal to)?:?|:(?!\d\d)|：|等于|[是为為有得は]|равно?|равен"
)
_ROUGHLY = re.compile(
    r"^(?:(?:approximately|about|exactly|therefore|thus|then|just|simply|indeed|that|donc|also) )+"
)
_DOUBT = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|possibly|suppose|assum\w+|might|may|could|guess|claim\w*|says?|said|either"
    r"|neither|wrong|incorrect|false|doubt|unsure|nicht|kein\w*|pas|não|не)\b|(?:\bnot|n't) (?:think|believe|sure|true)"
    r"|(?:\bnot|n't|cannot|never|\bno)\s*$|[不没非]|至少|至多|最多|最少|可能|如果|(?:\b(?:is|are)|=) ?\S*\d.*\b(?:or|and)\b",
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
    return read(text).is_math and not re.search(
        r"(?:^| )(?:[Ss]o|[Ii]t|is|[Ww]e|[Hh]e|of|to|get|has|are|[Tt]he) ", text[:4]
    )


def _only_formula(sentence: str) -> str | None:
    def is_prose(chunk: str) -> bool:
        return bool(_PROSE.fullmatch(chunk)) and chunk not in FUNCTIONS and chunk != "pi"

    chunks = [found[0] for found in _CHUNK.finditer(sentence)]
    prose = list(map(is_prose, chunks))
    for at in range(1, len(chunks) - 1):  # x = 1 or x = 4
        prose[at] &= not (chunks[at] in ("or", "and") and not prose[at - 1] and not is_prose(chunks[at + 1]))
    runs = [
        [at for at, _ in run] for words, run in groupby(enumerate(prose), lambda pair: pair[1]) if not words
    ]
    runs = [
        run
        for run in runs
        if any(re.search(r"\d|\\(?!\(|\)|angle|triangle)|[<>=π∞]", chunks[at]) for at in run)
    ]
    if len(runs) != 1:
        return None
    start, stop = runs[0][0], runs[0][-1] + 1
    before = [word.strip(",;:") for word in chunks[:start]]
    said = " ".join([*before, *chunks[stop:]])
    if before and not (
        _ENGLISH.search(said) or _HARMLESS.fullmatch(chunks[-1]) or (chunks[0].istitle() and stop < len(chunks))
    ):
        return None  # in another language, any word may be a denial
    if _DOUBT.search(said) or _DENIAL.search(said):
        return None
    near = before[-3:] if before[-1:] in (["of"], ["to"], ["by"], ["the"]) else before[-1:]
    if any(
        is_quantity_word(word) and word.lower() not in ("the", "is", "was", "and") for word in near
    ) or near[-2:] == ["up", "to"]:
        return None
    for end in range(min(len(chunks), stop + 4), stop - 1, -1):
        text, after = (
            _plain(" ".join(chunks[start:end]).rstrip(",;")),
            [word.strip(",;.!") for word in chunks[end:]],
        )
        if read(text).is_math and (end == stop or not getattr(read(text).meanings[0], "names", True)):
            has_unit, bounds = (
                end > stop,
                {"least", "most", "squared", "cubed", "minimum", "maximum"} & {*after[:3]},
            )
            understood = (
                not after or _HARMLESS.fullmatch(after[0]) or (has_unit and not is_quantity_word(after[0]))
            )
            return text if understood and not bounds else None
    return None
