"""Tables as Excel saves them in each country. The texts are model-written."""

import gzip
import tracemalloc

import pytest

from hfrecipes.data.decoding import CHUNK, TextFile
from hfrecipes.data.records import File, Request
from hfrecipes.errors import UserError
from tests.data.specs import DOCUMENTS, LABELS, PAIRS, read

TABLES = {
    "Polish": (
        "cp1250",
        [
            "Paczka nie dotarła, proszę o zwrot pieniędzy",
            "Zapomniałem hasła i nie mogę się zalogować",
            "Faktura ma błędną kwotę",
        ],
    ),
    "Czech": (
        "cp1250",
        [
            "Zásilka nedorazila, prosím o vrácení peněz",
            "Zapomněl jsem heslo a nemůžu se přihlásit",
            "Faktura má špatnou částku",
        ],
    ),
    "Hungarian": (
        "cp1250",
        [
            "A csomag nem érkezett meg időben",
            "Elfelejtettem a jelszavam, sürgős",
            "A számlán rossz összeg szerepel, ez bosszantó és egyszerű hiba",
        ],
    ),
    "Turkish": (
        "cp1254",
        [
            "Kargom hâlâ gelmedi, paramı geri istiyorum",
            "Şifremi unuttum ve giriş yapamıyorum",
            "Faturadaki tutar yanlış, düzeltin lütfen, teşekkür ederim değerli ekip",
        ],
    ),
    "Hebrew": ("cp1255", ["החבילה לא הגיעה ואני רוצה החזר", "שכחתי את הסיסמה שלי", "הסכום בחשבונית שגוי"]),
    "Arabic": (
        "cp1256",
        ["لم يصل الطرد وأريد استرداد المال", "نسيت كلمة المرور الخاصة بي", "المبلغ في الفاتورة غير صحيح"],
    ),
    "Lithuanian": (
        "cp1257",
        [
            "Siuntinys neatvyko, prašau grąžinti pinigus",
            "Pamiršau slaptažodį ir negaliu prisijungti",
            "Sąskaitoje nurodyta neteisinga suma, ačiū",
        ],
    ),
    "Latvian": (
        "cp1257",
        [
            "Sūtījums nav pienācis, lūdzu atmaksāt naudu",
            "Es aizmirsu paroli un nevaru pieslēgties",
            "Rēķinā ir nepareiza summa",
        ],
    ),
    "Thai": ("cp874", ["พัสดุยังมาไม่ถึง ขอเงินคืน", "ฉันลืมรหัสผ่านและเข้าสู่ระบบไม่ได้", "ยอดเงินในใบแจ้งหนี้ไม่ถูกต้อง"]),
    "Korean": (
        "cp949",
        ["택배가 아직 도착하지 않았어요", "비밀번호를 잊어버려서 로그인할 수 없어요", "청구서 금액이 잘못되었습니다"],
    ),
    "Big5": ("cp950", ["包裹還沒有送到，我想要退款", "我忘記密碼了，無法登入", "發票上的金額不正確"]),
    "GBK": ("gbk", ["包裹还没有送到，我想要退款", "我忘记密码了，无法登录", "发票上的金额不正确"]),
    "Japanese": (
        "cp932",
        ["荷物がまだ届いていません", "パスワードを忘れてログインできません", "請求書の金額が間違っています"],
    ),
    "Russian": (
        "cp1251",
        ["Посылка не пришла, верните деньги", "Я забыл пароль и не могу войти", "В счёте неверная сумма"],
    ),
    "Greek": ("cp1253", ["Το δέμα δεν έφτασε ακόμα", "Ξέχασα τον κωδικό μου", "Το ποσό στο τιμολόγιο είναι λάθος"]),
    "French": (
        "cp1252",
        [
            "Le colis n'est pas arrivé, je veux être remboursé",
            "J'ai oublié mon mot de passe",
            "Le montant de la facture est erroné",
        ],
    ),
    "German": (
        "cp1252",
        [
            "Das Paket ist nicht da, bitte überweisen Sie zurück",
            "Ich möchte mein Passwort ändern",
            "Die Gebühr ist zu groß",
        ],
    ),
    "pound": (
        "cp1252",
        ["I paid £20 twice", "The lamp was £4.99 in the shop, and my parcel is late", "Reset my password"],
    ),
    "quotes": ("cp1252", ["It’s late – again", "My parcel is late", "Reset my “password”"]),
    "café": ("cp1252", ["The café was shut", "My parcel is late", "Reset my password"]),
}


@pytest.mark.parametrize("english_rows", [0, 600])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_in_a_code_page_is_read_right_and_its_encoding_is_named(name, english_rows, save, caplog):
    encoding, texts = TABLES[name]
    texts = [f"My order {number} has not come yet" for number in range(english_rows)] + texts
    path = save("t.csv", "text;label\r\n" + "".join(f"{text};a\r\n" for text in texts), encoding)
    assert read(path, LABELS) == [(text, "a") for text in texts]
    assert "t.csv is read as " in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("word", ["café", "£5", "–", "😀", "好", "plain", "\x1b[1mbold"])
def test_one_character_among_ascii_is_unicode(word, encoding, save, caplog):
    text = f'<meta charset="windows-1251">\n{"The sea is wide. " * 50}{word}'
    assert read(save("t.txt", text, encoding), DOCUMENTS) == [(text,)]
    assert "data.encoding" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
def test_a_large_file_is_told_by_its_last_line_in_bounded_memory(encoding, save):
    last = " ".join(TABLES["Polish"][1])
    path = save("t.txt", "The sea is wide.\n" * CHUNK + last, encoding)
    TextFile(File(save("small.txt", last, encoding), "small.txt"), Request(DOCUMENTS))  # Loads chardet's models.
    tracemalloc.start()
    ends = [chunk[-200:] for chunk in TextFile(File(path, "t.txt"), Request(DOCUMENTS)).chunks()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "".join(ends).endswith(last)
    assert peak < path.stat().st_size / 2


def test_nuls_on_every_line_are_not_taken_for_utf16(save):
    line = "The sea is wide and deep, and the boats go out on it each morning.\n"
    assert read(save("t.txt", line.replace(".", ".\0") * 50), DOCUMENTS) == [(line * 50,)]


def test_a_gzipped_file_has_an_encoding_too(save):
    encoding, texts = TABLES["Russian"]
    assert read(save("t.txt.gz", gzip.compress(texts[0].encode(encoding))), DOCUMENTS) == [(texts[0],)]


def test_a_stated_encoding_overrules_the_guess(save):
    path = save("t.tsv", "source\ttarget\nI paid £20\tx\n", "cp1252")
    assert read(path, PAIRS, encoding="cp1252") == [("I paid £20", "x")]
    assert read(path, PAIRS, encoding="cp1250") == [("I paid Ł20", "x")]
    with pytest.raises(UserError, match="line 2 is not valid utf-8"):
        read(path, PAIRS, encoding="utf-8")
