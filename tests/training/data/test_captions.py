import json

import pytest

from hydra_optim import ConfigError
from tests.training.tasks import load, save_image

ROWS = [("a.png", "a café"), ("b.png", "=1, [b]"), ("sub/c.png", 'a "big" cat')]
CLEAN = 'image,caption\na.png,a café\nb.png,"=1, [b]"\nsub/c.png,"a ""big"" cat"\n'
JSON_LINES = "".join(json.dumps({"file_name": a, "id": 1, "text": b}) + "\n" for a, b in ROWS)


@pytest.fixture
def read(tmp_path):
    for image, _ in ROWS:
        save_image(tmp_path / image)

    def read(text, **keys):
        table = tmp_path / "table.csv"
        table.write_bytes(text if isinstance(text, bytes) else text.encode())
        rows = load("captions", path=table, val_path=table, **keys).train.rows
        return [(path.relative_to(tmp_path).as_posix(), caption) for path, caption in rows]

    return read


SAME_TABLES = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": 'image\tcaption\na.png\ta café\nb.png\t=1, [b]\nsub/c.png\ta "big" cat',
    "semicolons": 'sep=;\nimage;caption\na.png;a café\nb.png;=1, [b]\nsub/c.png;a "big" cat\n',
    "header case": CLEAN.replace("image,caption", " File Name , TEXT"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title": 'My "pets", 2024\nan image, a caption\n\n' + CLEAN,
    "line break": CLEAN.replace("a café", '"a\r\ncafé"'),
    "spaces": CLEAN.replace("png,", "png , "),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "row numbers": "," + CLEAN.replace("\n", "\n7,").removesuffix("7,"),
    "joined": CLEAN.replace("b.png", "image,caption\nb.png"),
    "json lines": JSON_LINES,
    "json from windows": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "decomposed": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", SAME_TABLES)
def test_ordinary_tables_read_as_the_clean_one(read, form):
    assert read(SAME_TABLES[form]) == ROWS


def test_columns_and_encoding_can_be_named(read):
    table = CLEAN.replace("image,caption", "Bild,Titel").encode("cp1252")
    assert read(table, image_column="bild", text_column="Titel", encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "no header with the columns 'image' and 'caption'"),
        ("a.png,a cat\n", r"starts with 'a.png,a cat' .* data.image_column"),
        ("image,text,caption\n", "both 'text' and 'caption'. Choose with data.text_column"),
        (CLEAN + "a.png,red, round\n", "line 5: more cells than the header"),
        (CLEAN + "a.png\n", "line 5: 'caption' is empty"),
        (CLEAN + 'a.png,"open\nb.png,shut\n', "line 5: a quote is misplaced or never closed"),
        (CLEAN + 'a.png,"two\nlines"\nlost.png,gone\n', r"line 7 \('lost.png'\)"),
        (CLEAN + "x" * 5000 + ",long\n", "names images that are not in"),
        (CLEAN.encode("cp1252"), "is not utf-8 text.* data.encoding"),
        ("image,caption\na.png,alone\n", "retrieval needs two or more"),
    ],
    ids=range(10),
)
def test_an_ambiguous_or_broken_table_is_explained(read, table, message):
    with pytest.raises(ConfigError, match=message):
        read(table)


def test_a_json_line_may_list_several_captions(read):
    more = '{"image": "a.png", "caption": ["one", "two\u2028lines"]}'
    assert read(JSON_LINES + more) == [*ROWS, ("a.png", "one"), ("a.png", "two lines")]


@pytest.mark.parametrize(
    ("table", "parts"),
    [
        (
            CLEAN + 'a.png,\nb.png, \nx.png,lost\na.png,"a" b\na.png\na.png,b,c\ny.png,lost\n',
            ["lines 5, 6, 9: 'caption' is", "line 8: a quote", "line 10: more", "7 ('x.png'), 11"],
        ),
        (
            JSON_LINES + '{"file": "a.png"}\n{"file": "a.png", "text": 3}\n{"file\n[1]\n'
            '{"file": "a.png", "text": []}\n{"file": "a.png", "text": "\\ud83d"}\n{"text": "a"}',
            ["lines 4, 5, 8, 9: no text for 'caption'", "lines 6, 7: not a JSON", "line 10: no"],
        ),
    ],
    ids=["csv", "json"],
)
def test_every_bad_row_is_named_at_once(read, table, parts):
    with pytest.raises(ConfigError) as caught:
        read(table)
    assert [part for part in parts if part not in str(caught.value)] == []


def test_all_captions_of_an_image_fall_on_one_side(tmp_path):
    for index in range(10):
        save_image(tmp_path / "photos" / f"{index}.png")
    lines = [f"{index}.png,view {view}" for view in range(3) for index in range(10)]
    table = tmp_path / "table.csv"
    held = []
    for order in (lines, lines[::-1]):
        table.write_text("\n".join(["image,caption", *order]))
        splits = load("captions", path=table, root=tmp_path / "photos")
        train, val = ({path for path, _ in part.rows} for part in (splits.train, splits.val))
        assert (len(splits.train), len(splits.val), train & val) == (24, 6, set())
        held.append(val)
    assert held[0] == held[1]
