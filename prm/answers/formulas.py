"""Reading one formula, with its unit, from tokens. Whatever is not understood raises `Unreadable`."""

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from prm.answers import numbers as n
from prm.answers.numbers import CONSTANTS, FUNCTIONS, Number, Unreadable, apply, constant
from prm.answers.spelling import DENOMINATORS, SCALES, Token
from prm.answers.units import GLUED, read_unit
from prm.answers.values import EMPTY, REALS, Group, Meaning, Text

GREEK = re.compile(
    r"alpha|beta|gamma|delta|epsilon|zeta|eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega|hbar|ell",
    re.IGNORECASE,
)
_END = Token("", "end")
_AFTER_ITEM = {"", ",", ";", "or", "and", "=", "approx", "<", ">", "<=", ">=", "]", r"\}", "&", "\\\\"}
_OPENERS = {"(", "[", "{", "frac", "binom", "lfloor", "lceil", "begin"}
_SHORT_WORDS = {"of", "is", "to", "in", "so", "we", "he", "on", "no", "if", "the", "for", "not", "are"}
_CURRENCIES = set("$€£¥₹")
_MOST_STEPS, _LONGEST_UNIT = 32_000, 16


def number(value: Meaning) -> Number:
    if not isinstance(value, Number):
        raise Unreadable("not a number")
    return value


class FormulaReader:
    """Recursive descent. Without `units`, a letter after a number is always a variable."""

    def __init__(self, tokens: list[Token], units: bool) -> None:
        self.tokens, self.at, self._units = list(tokens), 0, units
        self.sign, self.saw_sign = 1, False  # how to read a plus-or-minus
        self._steps = self._bars = self._in_function = 0

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self.at + ahead] if 0 <= self.at + ahead < len(self.tokens) else _END

    def take(self, *texts: str) -> str:
        """The next token's text, if it is one of these; else nothing."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Unreadable("too long")
        found = self.peek().text if self.peek().text in texts else ""
        self.at += bool(found)
        return found

    def expect(self, *texts: str) -> str:
        if not (found := self.take(*texts)):
            raise Unreadable(f"expected {texts[0]}")
        return found

    def bracketed(self, opening: str) -> Meaning:
        """What follows an opening bracket, to its end."""
        raise NotImplementedError

    def quantity(self) -> Meaning:
        negative = self.peek().text == "-" and self.peek(1).text in _CURRENCIES
        self.at += negative
        currency = [self.take(*_CURRENCIES)] if self.peek().text in _CURRENCIES else []
        value = self.sum()
        value = _negated(number(value)) if negative else value
        words = self._unit_ahead(value) or []
        self.at += len(words)
        if currency and words and read_unit(words, True) == read_unit(currency, True):
            words = []  # $5 dollars
        if not (currency or words):
            return value
        if not (unit := read_unit(currency + words, plural=number(value).value != 1)):
            raise Unreadable("an unknown unit")
        return replace(number(value), unit=unit)

    def sum(self) -> Meaning:
        value = self._product()
        while self.peek().text in ("+", "-", "pm", "mp"):
            value = apply(n.add, number(value), number(self._product()))
        return value

    def _product(self) -> Meaning:
        value = self._signed()
        while not self._unit_ahead(value):
            if sign := self.take("*", "/"):
                value = _times(value, self._signed(), n.divide if sign == "/" else n.multiply)
            elif self._factor_ahead():
                value = _times(value, self._power(), n.multiply)
            else:
                break
        return value

    def _signed(self) -> Meaning:
        if not (sign := self.take("+", "-", "pm", "mp")):
            return self._power()
        self.saw_sign |= sign in ("pm", "mp")
        value = self._signed()
        if {"+": 1, "-": -1, "pm": self.sign, "mp": -self.sign}[sign] > 0:
            return value
        return _negated(value) if isinstance(value, Number) else _times(constant(-1), value, n.multiply)

    def _power(self) -> Meaning:
        value = self._atom()
        while True:
            word = self.peek().text.lower().removesuffix("s") if self.peek().kind == "word" else ""
            if self.peek().text == "!" and self.peek(1).text != "!" and self.take("!"):
                value = apply(n.factorial, number(value))
            elif self.take("^"):
                if isinstance(value, Group) and (self.take("T", "top") or self._take_all("{", "T", "}")):
                    value = replace(value, brackets="column")
                else:
                    value = apply(n.power, number(value), number(self._signed()))
            elif self._in_function and self.take("°"):
                value = apply(n.multiply, number(value), constant(CONSTANTS["pi"] / 180))
            elif word in DENOMINATORS or word in SCALES:
                self.at += 1
                factor = Fraction(SCALES.get(word, 1), DENOMINATORS.get(word, 1))
                value = apply(n.multiply, number(value), constant(factor))
            elif word[:1] in ("万", "萬", "亿", "億"):  # before a unit, with no space between
                self._split(1)
            else:
                return value

    def _atom(self) -> Meaning:
        token = self.peek()
        if token.kind == "number":
            return self._literal()
        if token.kind == "word" and not self._is_name(token.text):
            self._as_letters()
            return self._atom()
        self.at += 1
        if token.text in FUNCTIONS:
            return self._function(token.text)
        if token.text in CONSTANTS and self.peek().text != "_":
            return constant(CONSTANTS[token.text])
        if token.kind == "word" or GREEK.fullmatch(token.text):
            return self._variable(token.text)
        if token.text in ("frac", "binom"):
            return apply(n.divide if token.text == "frac" else n.binomial, self._argument(), self._argument())
        if token.text in ("|", "lfloor", "lceil"):
            self._bars += token.text == "|"
            inner = number(self.sum())
            self._bars -= self.expect(token.text.replace("l", "r", 1)) == "|"
            return apply(FUNCTIONS["abs" if token.text == "|" else token.text[1:]], inner)
        if token.text == "mathbb" and (self.take("R") or self._take_all("{", "R", "}")):
            return REALS
        if token.text in ("emptyset", "..."):
            return EMPTY if token.text == "emptyset" else Text("...")
        return self.bracketed(token.text)

    def _literal(self) -> Meaning:
        text = self.peek().text
        self.at += 1
        if repeating := re.fullmatch(r"(\d*)\.(\d*)[\\(](.*)", text):
            return _repeating(repeating[1], repeating[2], re.sub(r"\D", "", repeating[3]))
        if (endless := re.fullmatch(r"(\d*)\.(\d*?)(\d{1,6}?)\3+", text)) and self.take("..."):
            return _repeating(*endless.groups())
        mantissa, _, exponent = text.lower().partition("e")
        if exponent:
            scale = apply(n.power, constant(10), constant(int(exponent)))
            return apply(n.multiply, constant(Fraction(mantissa)), scale)
        if text.isdigit() and (part := self._proper_fraction()):
            return constant(int(text) + part)
        return n.decimal(text)

    def _proper_fraction(self) -> Fraction | None:
        """The rest of a mixed number, such as 2 1/2."""
        ahead = [self.peek(step).text for step in range(7)]
        for size in (7, 5, 3, 2):
            text = " ".join(ahead[:size])
            found = re.fullmatch(r"frac (?:\{ (\d+) \}|(\d)) ?(?:\{ (\d+) \}|(\d))|(\d+) / (\d+)", text)
            if found and 0 < (parts := [int(part) for part in found.groups() if part])[0] < parts[1]:
                self.at += size
                return Fraction(*parts)
        return None

    def _argument(self) -> Number:
        """Of a command, which takes one character unless braces follow."""
        if self.peek().kind in ("number", "word") and len(self.peek().text) > 1:
            self._split(1)
        if self.peek().kind == "number":
            self.at += 1
            return constant(Fraction(self.peek(-1).text))
        return number(self._atom())

    def _variable(self, name: str) -> Number:
        if self.take("_"):
            name += "_" + self._subscript()
        while self.take("'"):
            name += "'"
        if self.peek().text == "(" and (name[0] in "fFP" or name == "C" or "'" in name):
            given = self._arguments()
            return apply(n.binomial if name == "C" and len(given) == 2 else n.unknown_function(name), *given)
        return n.variable(name)

    def _subscript(self) -> str:
        if not self.take("{"):
            if len(self.peek().text) > 1 and self.peek().kind == "word" and not self.peek().upright:
                self._split(1)
            self.at += 1
            return self.peek(-1).text
        start = self.at
        while self.peek().text not in ("}", ""):
            self.at += 1
        self.expect("}")
        return "".join(token.text for token in self.tokens[start : self.at - 1])

    def _function(self, name: str) -> Number:
        if name == "sqrt":
            degree = number(self.bracketed("[")) if self.take("[") else constant(2)
            return apply(n.power, number(self._atom()), apply(n.divide, constant(1), degree))
        base = self._index() if name == "log" and self.take("_") else None
        exponent = self._index() if self.take("^") else None
        if exponent and exponent.value == -1 and f"arc{name}" in FUNCTIONS:
            name, exponent = f"arc{name}", None
        self._in_function += 1
        if self.peek().text in ("(", "{"):
            given = self._arguments()
        else:
            given = [number(self._signed())]
            while self._factor_ahead() and self.peek().text not in FUNCTIONS:
                given = [apply(n.multiply, given[0], number(self._power()))]
        self._in_function -= 1
        if name in ("min", "max") and any(one.names for one in given):
            raise Unreadable("a few points cannot show where it bends")
        value = apply(FUNCTIONS[name], *given)
        value = apply(n.divide, value, apply(FUNCTIONS[name], base)) if base else value
        return apply(n.power, value, exponent) if exponent else value

    def _index(self) -> Number:
        if self.peek().kind != "number":
            return number(self._atom())
        self.at += 1
        return constant(Fraction(self.peek(-1).text))

    def _arguments(self) -> list[Number]:
        inner = self._atom()
        return list(map(number, inner.items if isinstance(inner, Group) else [inner]))

    def _factor_ahead(self) -> bool:
        token = self.peek()
        if token.kind == "number":  # (x+1)2, but neither "5 6" nor "has 5"
            return self.peek(-1).text in (")", "}") and not token.spaced
        if token.kind == "word":
            return token.text not in ("or", "and", "U")
        if token.text == "|":
            return not self._bars and any(later.text == "|" for later in self.tokens[self.at + 1 :])
        return token.text in _OPENERS or (token.kind == "command" and self._is_name(token.text))

    def _is_name(self, text: str) -> bool:
        single = len(text) == 1 and (text.isascii() or "\u0391" <= text <= "\u03c9")
        return single or text in FUNCTIONS or text in CONSTANTS or bool(GREEK.fullmatch(text))

    def _as_letters(self) -> None:
        """A run of letters is a product, unless it looks like a word."""
        token, before, after = self.peek(), self.peek(-1), self.peek(1)
        if token.text[:-1] in FUNCTIONS:  # sinx
            return self._split(len(token.text) - 1)
        among_words = (token.spaced and before.kind in ("number", "word")) or (
            after.spaced and after.kind in ("number", "word")
        )
        spoken = re.search("[aeiou]", token.text, re.I) and token.text not in "abcdef"
        is_word = token.upright or token.text in _SHORT_WORDS or not token.text.isascii()
        if is_word or (spoken and (among_words or len(token.text) > 3)):
            raise Unreadable(f"the word {token.text}")
        self.tokens[self.at : self.at + 1] = [Token(letter, "word") for letter in token.text]

    def _split(self, size: int) -> None:
        token = self.peek()
        parts = [token._replace(text=token.text[:size]), token._replace(text=token.text[size:], spaced=False)]
        self.tokens[self.at : self.at + 1] = parts

    def _take_all(self, *texts: str) -> bool:
        found = tuple(self.peek(step).text for step in range(len(texts))) == texts
        self.at += len(texts) * found
        return found

    def _unit_ahead(self, value: Meaning) -> list[str] | None:
        """The tokens up to this item's end, if they are a unit and could not well be algebra."""
        first, words, depth = self.peek(), list[str](), 0
        if not isinstance(value, Number) or self._in_function or first.kind in ("number", "end"):
            return None
        while (text := self.peek(len(words)).text) not in _AFTER_ITEM and (depth or text not in (")", "}")):
            depth += (text in ("(", "{")) - (text in (")", "}"))
            if len(words := [*words, text]) > _LONGEST_UNIT:
                return None
        is_symbol = (
            first.text.isascii() and first.text.isalpha() and (len(first.text) < 3 or first.kind != "word")
        )
        if is_symbol and not (
            self._units and (first.upright or (not value.names and self._set_apart(words)))
        ):
            return None
        glued = first.kind == "word" and first.text.isascii() and not (first.spaced or first.upright)
        if glued and first.text not in GLUED:
            return None
        money = (
            ["$"]
            if first.text in ("/", "per") and any(t.text in _CURRENCIES for t in self.tokens[:2])
            else []
        )
        return words if read_unit(money + words, plural=value.value != 1) else None

    def _set_apart(self, words: list[str]) -> bool:
        """3 mg and 3 m are units, where 3mg, 3 m g and \\pi h are products."""
        first, after_digit = self.peek(), self.peek(-1).kind == "number"
        if first.kind == "command":
            return first.text == "Omega" or self.peek(1).upright
        product = len(words) > 1 and words[1].isalpha() and len(words[1]) == 1
        return not product and (len(first.text) > 1 or after_digit or "/" in words)


def _negated(value: Number) -> Number:
    return replace(apply(operator.neg, value), slack=value.slack)


def _times(a: Meaning, b: Meaning, operation: Callable[..., n.Value]) -> Meaning:
    if isinstance(b, Group) and b.brackets in ("()", "row", "column", "matrix") and operation is n.multiply:
        return replace(b, items=tuple(_times(number(a), item, operation) for item in b.items))
    return apply(operation, number(a), number(b))


def _repeating(whole: str, fixed: str, period: str) -> Number:
    tail = Fraction(int(period), 10 ** len(period) - 1)
    return constant((int(whole + fixed or "0") + tail) / 10 ** len(fixed))
