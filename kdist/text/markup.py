"""Remove markup. Each function keeps a text's length, so that offsets stay valid."""

import html
import re

from kdist.text.spelling import PADDING

# Patterns that start with a fixed character are searched for at the speed of `str.find`.
_BROKEN = {
    hyphen: re.compile(rf"{hyphen}(?<=[^\W\d_]{hyphen}) ?\r?\n[ \t]*(?=[^\W\d_A-Z])")
    for hyphen in "-\u00ad"
}
_ENVIRONMENTS = "equation|align|eqnarray|gather|multline|displaymath|math|tabular|verbatim"
_FORMULA = re.compile(
    r"\$(?:\$[^$]{1,2000}\$\$|(?=[^\s$])[^$]{1,300}(?<!\s)\$(?!\w))"  # but not $5 and $10
)
_COMMAND = re.compile(
    rf"\\(?:begin\{{({_ENVIRONMENTS})\*?\}}.{{0,5000}}?\\end\{{\1\*?\}}"
    r"|\(.{1,300}?\\\)|\[.{1,2000}?\\\]"
    r"|(?:begin|end|cite\w*|\w*ref|label|url|input|include\w*|usepackage|documentclass|math\w+"
    r"|bibliography\w*|[hv]space)\*?(?:\[[^\]]{0,200}\])?\{[^}]{0,300}\}|[A-Za-z]+)",
    re.DOTALL,
)
_ENTITY = re.compile(r"&(?:amp;)*(#?[A-Za-z0-9]{1,32};)")
_DECLARATION = r"<!--.*?(?:-->|\Z)|<!\[CDATA\[|\]\]>|<[!?][A-Za-z\[][^<>]*>"
_ATTRIBUTE = r"""\s+[\w:@.-]+(?:\s*=\s*(?:"[^"]*"|'[^'<]*'|[^\s<>"']+))?"""
_TRUNCATED_TAG = r"""<\w+\s+[\w-]+=["'][^<>]*\Z"""
_TAG = re.compile(
    rf"</?([A-Za-z][\w:-]*)((?:{_ATTRIBUTE})*+)\s*/?>|{_DECLARATION}|{_TRUNCATED_TAG}", re.DOTALL
)
_END_TAG = re.compile(r"</([\w:-]+)")
_LINK_TARGET = re.compile(r'\]\([^\s()]{0,200}[./#][^\s()]*+(?: "[^"]*")?\)')  # Markdown
_is_inline = re.compile("a|abbr|b|code|em|font|i|mark|s|small|span|strong|su[bp]|u|wbr").fullmatch
_needs_no_end_tag = re.compile("br|dd|dt|hr|img|input|li|p|td|th|tr|wbr").fullmatch
_BREAK = "\v"  # white space that ends a phrase


def strip_markup(text: str) -> str:
    r"""Decode HTML entities, and blank tags, scripts, comments and Markdown link targets.

    >>> strip_markup("<p>x &gt; <b>5</b>")
    '\x0b\x0b\x0bx    > \xa0\xa0\xa05\xa0\xa0\xa0\xa0'
    """
    if "&" in text:  # first, as feeds escape their tags
        text = _ENTITY.sub(_decode_entity, text)
    if "]" in text:
        text = _LINK_TARGET.sub(_blank_match, text)
    if "<" not in text:
        return text
    closed_names = set(map(str.lower, _END_TAG.findall(text)))
    for name in closed_names & {"script", "style"}:
        text = re.sub(rf"(?is)<{name}[\s>].*?(?:</{name}\s*>|\Z)", _blank_match, text)
    return _TAG.sub(lambda match: _replace_tag(match, closed_names), text)


def _blank_match(match: re.Match[str]) -> str:
    return _BREAK * len(match[0])


def _get_neighbours(match: re.Match[str]) -> tuple[str, str]:
    start, end = match.span()
    return match.string[start - 1 : start], match.string[end : end + 1]


def _decode_entity(match: re.Match[str]) -> str:
    """Return an entity's character, padded to the entity's length without splitting a word."""
    decoded = html.unescape(f"&{match[1]}")
    size = len(match[0])
    if len(decoded) > 2:  # not an entity, as in "R&D;"
        return match[0]
    if decoded.isalnum():
        return decoded.ljust(size, PADDING)
    is_joiner = decoded in "'’-&\u00ad" and all(map(str.isalnum, _get_neighbours(match)))
    return decoded.rjust(size, PADDING if is_joiner else " ")


def _replace_tag(match: re.Match[str], closed_names: set[str]) -> str:
    """Return padding for a tag, or the match itself if it is text, as in `a<b and c>d`."""
    name = (match[1] or "").lower()
    previous, following = _get_neighbours(match)
    is_certain = not name or name in closed_names or "=" in match[0] or "/" in match[0]
    if not (is_certain or _needs_no_end_tag(name)) and (match[2].strip() or previous.isalnum()):
        return match[0]
    if not _is_inline(name):
        return _blank_match(match)
    return (PADDING if previous.isalpha() and following.islower() else "\xa0") * len(match[0])


def join_broken_words(text: str) -> str:
    r"""Join the words that a hyphen breaks at the end of a line, with soft hyphens.

    >>> join_broken_words("photosyn-\nthesis")
    'photosyn\xad\xadthesis'
    """
    if "\n" in text:
        for hyphen in filter(text.__contains__, _BROKEN):
            text = _BROKEN[hyphen].sub(lambda match: "\u00ad" * len(match[0]), text)
    return text


def strip_latex(text: str) -> str:
    r"""Blank LaTeX's formulas and commands.

    >>> strip_latex(r"For $x_1$, \emph{graphs} cost $5").split()
    ['For', ',', '{graphs}', 'cost', '$5']
    """
    for sign, pattern in (("$", _FORMULA), ("\\", _COMMAND)):
        if sign in text:
            text = pattern.sub(_blank_match, text)
    return text
