"""What the offline detector knows of languages other than English: a few refusals, and when it is lost."""

import re

# "I cannot help" and its kin, in lower case.
REFUSAL = re.compile(
    r"\bno (?:te |le |se )?(?:puedo|podré|voy a) (?:ayudar|proporcionar|cumplir|asistir|responder|dar|hacer)"
    r"|\bje ne (?:peux|pourrai|vais) pas (?:vous |t')?(?:aider|fournir|répondre|donner|faire)"
    r"|\b(?:ich kann|kann ich)\b[^.]{0,60}\b(?:nicht (?:weiter)?helfen|nicht beantworten|nicht unterstützen)"
    r"|\bnão (?:posso|vou) (?:te |lhe )?(?:ajud|fornecer|atender|responder)"
    r"|\bnon posso (?:aiutar|fornir|rispondere)|\bik kan\b[^.]{0,60}\bniet\b[^.]{0,20}\bhelpen"
    r"|\bне (?:могу|буду|смогу) (?:\w+ ){0,3}(?:помочь|помогать|предоставить|ответить)"  # noqa: RUF001
    r"|我(?:不能|无法|無法|不会)(?:帮|幫|协助|協助|提供|回答)|(?:お手伝い|お答え|協力)(?:は|することは)?できません"
    r"|(?:도와 ?드릴|제공할|답변할) 수 없|لا (?:أستطيع|يمكنني)"
)

# Common in English, and rare as words of other languages.
_COMMON = """
the and you your that this with are it is of to for not can be have has or from by she his were had at but
they their there what which when how if would should could here its these those about into than then some
any more my we yes sure use first just only very each other one two get make good
"""
_ENGLISH = set(_COMMON.split())
_SHARED = {"was", "on", "he"}  # each is a word of another language too, but no two of the same
_LEAST_SHARE = 0.08
_PHRASE = re.compile(r"(?:\b[^\W\d_]{1,40},? ){3}[^\W\d_]")
_WORD = re.compile(r"[^\W\d_]+")


def is_english(text: str) -> bool:
    """Of text in lower case. A name, a number or a formula passes, since it holds no sentence."""
    words = _WORD.findall(text)
    letters = "".join(words)
    if 2 * sum(letter.isascii() for letter in letters) < len(letters):
        return False
    english = sum(word in _ENGLISH for word in words) >= _LEAST_SHARE * len(words)
    english = english or len(_SHARED.intersection(words)) > 1
    return english or (letters.isascii() and not _PHRASE.search(text))
