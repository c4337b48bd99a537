"""Each listed language gives content words. The sentences were written for these tests."""

import sys

import pytest

from kdist.text import keywords, paired_distances
from kdist.text.language import load_languages

# Content words are starred. Every other word must be dropped, and the first two must be found.
TEXTS = {
    "ar": "*الماء في *المدينة *نظيف، وهو من *النهر. هذا هو *الماء الذي كان في *المدينة.",
    "bg": "*Водата в *града е *чиста, но тя не е от *реката. Това е *животът на всички, които са там.",
    "ca": "L'*aigua de la *ciutat és molt *neta, però no ha estat del *riu. Els *veïns també ho van fer.",
    "cs": "*Voda ve *městě je *čistá, ale není z *řeky. To je *téma, které se nám *líbí.",
    "da": "*Vandet i *byen er *rent, men det er ikke fra *floden. Der var en *mand, som havde det.",
    "de": "Das *Wasser in der *Stadt ist *sauber, aber nicht aus dem *Fluss. Die *Menschen haben ein *Recht darauf.",
    "el": "Το *νερό της *πόλης είναι *καθαρό, αλλά δεν είναι από το *ποτάμι. Αυτό ήταν για τους *κατοίκους.",
    "en": "The *water in the *city is *clean, but it is not from the *river. They have a *right to it.",
    "es": "El *empleo *crece y *crea *trabajo. Pero no es para todos los que están en el *estado.",
    "fa": "*آب در *شهر *تمیز است، اما از *رودخانه نیست. این برای *مردم بود که آن را *نوشیدند.",
    "fi": "*Vesi on *kaupungissa *puhdasta, mutta se ei ole *joesta. Tämä oli myös heidän *kaivonsa.",
    "fr": "L'*eau de la *ville est *propre jusqu'à la *rivière. C'est une *valeur qu'ils n'ont pas.",
    "gu": "આ *શહેરનું *પાણી *ચોખ્ખું છે અને તે *નદીનું નથી. તેઓ પણ *ગામમાં હતા.",
    "he": "*המים של *העיר *נקיים, אבל הם לא מן *הנהר. זה היה גם *בכפר, והוא עם *באר.",
    "hi": "*शहर का *पानी *साफ है, लेकिन यह *नदी से नहीं है। वे भी अपने *घर में थे।",
    "hu": "A *víz a *városban *tiszta, de nem a *folyóból van. Ők is ott voltak a *ház előtt és mögött.",
    "id": "*Air di *kota ini *bersih, tetapi tidak dari *sungai. Mereka juga ada di *rumah dengan *ibu.",
    "it": "Nell'*acqua c'è un'*alga. La *vita della *città non è più quella che era.",
    "ja": "*火山が*噴火しました。これは*東京の*空港でも*問題になっている。",
    "ko": "*도시의 *물은 매우 *깨끗하다. 그러나 그 *강은 *오염 때문에 *위험하다.",
    "ms": "*Air di *bandar ini *bersih kerana ia daripada *sungai. *Kerajaan dan *bank juga ada di sana.",
    "nb": "*Vannet i *byen er *rent, men det er ikke fra *elva. De har også *arbeid for *folk.",
    "nl": "Het *water in de *stad is *schoon, maar het is niet uit de *rivier. Zij hebben er ook *werk.",
    "pl": "*Woda w *mieście jest *czysta, ale nie jest z *rzeki. Oni też byli tam, gdzie był *dom.",
    "pt": "O *trabalho na *cidade é do *povo, mas não é para todos. Eles também têm um *sistema.",
    "ro": "*Apa din *oraș este *curată și nu este în *râu. Ei au fost acolo după *ploaie, însă fără noi.",
    "ru": "*Вода в *городе *чистая, но она не из *реки. Это *работа, которая ещё есть у нас.",
    "sk": "*Voda v *meste je *čistá, ale nie je z *rieky. Oni sú tiež pri *dome, ktorý bol náš.",
    "sv": "*Vattnet i *staden är *rent, men det är inte från *floden. De har också ett *beslut om det.",
    "th": "*น้ำใน*เมืองนี้*สะอาดมาก แต่ไม่ได้มาจาก*ทะเล และเขาก็มี*บ้าน",
    "tr": "*İklim nasıl, *iklim. *IŞIK, *ışık. Bu *şehir için çok daha *temiz bir şey değil.",
    "uk": "*Вода у *місті *чиста, але вона не з *річки. Це те, що ми вже *знаємо про *дощ.",
    "vi": "*Sông và *núi của chúng tôi rất *đẹp. Những *người này đã không có *nhà.",
    "zh": "*火山在*冰岛*喷发了。这是一个我们都没有的*问题。",
}


def test_every_language_has_a_text():
    assert set(TEXTS) == set(load_languages())


@pytest.mark.filterwarnings("error::kdist.text.CoverageWarning")
@pytest.mark.parametrize("language", TEXTS)
def test_only_content_words_are_keywords(language):
    marked = TEXTS[language]
    text = marked.replace("*", "")
    [result] = keywords(text, k=20, language=language)
    starts = [i - n for n, i in enumerate(i for i, sign in enumerate(marked) if sign == "*")]
    assert not [
        word
        for word, (start, _) in zip(result.words, result.spans, strict=True)
        if start not in starts
    ]
    assert set(starts[:2]) & {start for start, _ in result.spans}
    assert len(result.words) >= len(starts) - 2


def test_turkish_has_two_letters_i():
    [result] = keywords("İklim nasıl, iklim. IŞIK, ışık.", k=9, language="Turkish")
    assert sorted(result.words) == ["iklim", "ışık"]


def test_plain_nouns_are_no_stop_words():
    [result] = keywords("El empleo crece y crea trabajo", k=4, language="es")
    assert {"empleo", "trabajo"} <= set(result.words)


def test_another_language_picks_the_multilingual_vectors():
    near, far = paired_distances(
        ["Ein Hund läuft"] * 2, ["Die Hunde laufen", "Eine Steuer steigt"], language="de"
    )
    assert near < far - 0.1


def test_unspaced_text_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "icu4py.breakers", None)
    with pytest.raises(ImportError, match=r"kdist\[segment\]"):
        keywords("冰岛火山一夜之间喷发")
    assert "ramen" in keywords("We ate ramen near the station in 東京")[0].words
