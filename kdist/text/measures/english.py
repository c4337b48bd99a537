"""A little English grammar, in place of a tagger."""

import re


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FUNCTION_WORDS = _split_words("""
    a about above across after against all along also although always am among an and any are
    around as at be because been before being below between both but by can could did do does down
    during each either even ever every for from had has have he her here hers him his how however i
    if in inside into is it its just many may me might more most much must my near neither never no
    none nor not now of off on once only onto or other our out outside over own per really same
    several she should since so some still such than that the their them then there these they this
    those though through thus to today too toward towards under unless until up upon us using very
    via was we were what when where whether which while who whom whose why will with within without
    would yes yet you your please thank thanks ok okay
""")
"""With a capital, these start a sentence or stand in a heading. In capitals, they are shouted."""

ACRONYMS = _split_words("us who it")
"""The function words that in capitals are more often names."""

BEFORE_VERBS = _split_words("""
    to i we he she it they who which can could may might must should will would not
""")
DETERMINERS = _split_words("the a an its their his her our this these")
PREPOSITIONS = _split_words("of for on in")
TIME_SUFFIXES = _split_words("am pm gmt")
NUMBERED = _split_words("type stage phase class grade level version tier category")
PRODUCT_TIERS = _split_words("air lite max mini plus pro ultra")
INSIDE_NAMES = _split_words("of de del della di da do du la van von der")

ENDINGS = {  # after `.*+`, which takes the whole word, each pattern looks back at its end
    name: re.compile(
        ".*+(?:" + "|".join(f"(?<={ending})" for ending in endings.split()) + ")"
    ).fullmatch
    for name, endings in {
        "verb": "..[^e]ed ...ly ify ifies [iy][sz]e [iy][sz]es",
        "gerund": "...ing",
        "plural": "..[^siu]s",
        "adjective": "..(?:al|ic|ar) ..(?:ive|ous|ful) ..(?:[ai]ble|less)",
    }.items()
}
is_participle_or_adverb = re.compile(
    "(?!based|oriented|aided|hundred|infrared|hatred|.*shed|.*bed)[a-z]{2,}[^e]ed"
    "|(?!family|assembly|anomaly|italy|.*[pf]ly|.*poly)[a-z]{4,}ly"
).fullmatch
