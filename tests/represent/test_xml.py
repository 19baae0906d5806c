import math
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tensorae.represent import XMLTensorizer, _documents

PLAIN = (
    '<a:shop xmlns:a="urn:shop" xmlns:i="http://www.w3.org/2001/XMLSchema-instance">'
    '<a:item id="7" i:type="a:Drink">Café noir<a:size>large cup</a:size> to go</a:item>'
    "<a:item>tea &amp; milk</a:item><a:note/></a:shop>"
)


@pytest.fixture
def save(tmp_path):
    def write(*contents):
        paths = [tmp_path / f"{k}.xml" for k in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return paths

    return write


def test_a_small_document_by_hand(save):
    tensorizer = XMLTensorizer()
    (tensor,) = tensorizer.fit_transform(save("<a><b>x</b><b>x</b><c>y</c></a>"))
    assert tensorizer.tags_ == {"a": 0, "b": 1, "c": 2}
    assert tensor.shape == (4, 4, 4)
    assert_allclose(np.expm1(tensor[:3, :3, 0]), [[1, 2, 1], [0, 0, 0], [0, 0, 0]], rtol=1e-6)
    assert_allclose(np.expm1(tensor[:3, :3, 1]), [[0, 1, 0], [0, 1, 1], [0, 0, 0]], rtol=1e-6)
    x, y = np.array([1 + math.log(2), 1]) / math.hypot(1 + math.log(2), 1)
    assert_allclose(tensor[0, :, 2:], [[x, y], [x, 0], [0, y], [0, 0]], rtol=1e-6)


texts = st.lists(st.sampled_from(["red", "green", "blue", "new"]), max_size=3).map(" ".join)
trees = st.recursive(
    st.just(""),
    lambda inner: st.builds(
        "<{0}>{1}{2}</{0}>{3}".format,
        st.sampled_from("abcz"),
        texts,
        st.lists(inner, max_size=4).map("".join),
        texts,
    ),
).map("<a>{}</a>".format)


@given(trees)
def test_the_definition(save, text):
    fitted = XMLTensorizer().fit(save("<a><b>red</b></a>", "<c>red green blue</c>"))
    root, expected = ElementTree.fromstring(text), np.zeros((4, 4, 5))

    def row(element):
        return fitted.tags_.get(element.tag, 3)

    words = {}
    for parent, child in [(root, root), *((p, child) for p in root.iter() for child in p)]:
        expected[row(parent), row(child), 0] += 1
        own = " ".join(filter(None, [child.text, *(inner.tail for inner in child)]))
        words.setdefault((row(parent), row(child)), Counter()).update(own.split())
    for before, after in zip(root.iter(), list(root.iter())[1:], strict=False):
        expected[row(before), row(after), 1] += 1
    expected[..., :2] = np.log1p(expected[..., :2])
    for cell, counts in words.items():
        for word in counts.keys() - {"new"}:
            idf = math.log(3 / (2 if word == "red" else 1))
            expected[cell][2 + fitted.vocabulary_[word]] = idf * (1 + math.log(counts[word]))
    whole = expected[row(root), row(root), 2:] = expected[..., 2:].sum(axis=(0, 1))
    expected[..., 2:] /= np.linalg.norm(whole) or 1
    paths = save("<c>red<b/></c>", text)
    assert_allclose(
        fitted.set_params(n_threads=1).transform(paths * 24)[1::2], [expected] * 24, atol=1e-6
    )


def declared(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>{PLAIN}'.encode(
        encoding, "xmlcharrefreplace"
    )


SAME = {
    **{name: declared(name) for name in ("UTF-16", "UTF-32", "ISO-8859-1", "cp1252", "Shift_JIS")},
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "indented, CRLF": PLAIN.replace("><", ">\r\n\t<").replace(" noir", "\r\n  noir"),
    "comments": "<!-- top -->" + PLAIN.replace("large", "la<!-- x -->r<?pi y?>ge"),
    "CDATA": PLAIN.replace("tea &amp; milk", "t<![CDATA[ea & mi]]>lk"),
    "other prefix": PLAIN.replace("a:", "zz:").replace("xmlns:a", "xmlns:zz"),
    "no prefix": PLAIN.replace("a:", "").replace("xmlns:a", "xmlns"),
    "attributes": PLAIN.replace('id="7" i:type="a:Drink"', "i:type = 'a:Drink' id='7'"),
    "schema": PLAIN.replace("<a:note/>", '<a:note i:schemaLocation="urn:shop s.xsd"></a:note>'),
    "entity": '<!DOCTYPE shop [<!ENTITY t "tea">]>' + PLAIN.replace("tea", "&t;"),
    "absent DTD": '<!DOCTYPE shop SYSTEM "absent.dtd">' + PLAIN,
    "combining accent": PLAIN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("way", SAME)
def test_ways_of_writing_agree(save, way):
    paths = save(PLAIN, SAME[way])
    plain, other = XMLTensorizer().fit(paths[:1]), XMLTensorizer().fit(paths[1:])
    assert plain.vocabulary_ == other.vocabulary_
    assert_array_equal(plain.transform(paths[1:]), plain.transform(paths[:1]))


def test_words_of_many_scripts(save):
    vocabulary = (
        XMLTensorizer().fit(save("<a n='B_2'>Straße_x 中文 हिन्दी<b>A_1</b></a>")).vocabulary_
    )
    assert set(vocabulary) == {"strasse", "x", "中", "文", "हिन्दी", "a", "1", "@n", "@n=b", "@n=2"}


def test_many_words_become_leading_singular_vectors(save, rng):
    counts = rng.poisson(rng.gamma(0.5, size=(30, 4)) @ rng.gamma(0.5, size=(4, 80)))
    counts[:, 0] += 1
    counts = counts[:, counts.any(axis=0)]
    names = np.array([f"w{k}" for k in range(counts.shape[1])])
    paths = save(*(f"<a>{' '.join(names.repeat(row))}</a>" for row in counts))
    table = np.where(counts, 1 + np.log(counts.clip(1)), 0) * np.log(31 / (counts > 0).sum(axis=0))
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    expected = table @ np.linalg.svd(table)[2][:5].T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    result = XMLTensorizer(n_content=5).fit_transform(paths)[:, 0, 0, 2:]
    assert_allclose(np.abs(result), np.abs(expected), atol=1e-4)


def test_many_tags_share_rows_evenly(save):
    tensorizer = XMLTensorizer()
    result = tensorizer.fit_transform(save(*(f"<r><t{k}/></r>" for k in range(300))))
    assert result.shape == (300, 32, 32, 2)
    assert sorted(Counter(tensorizer.tags_.values()).values()) == [1] + [10] * 30


@pytest.mark.parametrize("text", ["", "one", " ".join(f"w{k}" for k in range(99))])
@pytest.mark.parametrize("n_content", [0, 3])
def test_an_explicit_shape_is_kept(save, text, n_content):
    result = XMLTensorizer(5, n_content).fit_transform(save(*[f"<a>{text}</a>"] * 2))
    assert result.shape == (2, 5, 5, 2 + n_content)
    assert np.linalg.norm(result[0, 0, 0, 2:]) == pytest.approx(1 if text and n_content else 0)


def test_a_far_larger_document_is_counted_whole(save):
    tensorizer = XMLTensorizer().fit(save("<a><b/></a>"))
    (tensor,) = tensorizer.transform(save("<a>" + "<b>text</b>" * 20_000 + "<new/></a>"))
    assert_allclose(np.expm1(tensor[0, :, 0]), [1, 20_000, 1], rtol=1e-5)


def test_nothing_outside_the_file_is_read(save, refusal, tmp_path):
    tensorizer = XMLTensorizer().fit(save(PLAIN))
    (tmp_path / "private.txt").write_text("tea")
    (tmp_path / "private.dtd").write_text('<!ENTITY x "tea">')
    for doctype in (
        f'[<!ENTITY x SYSTEM "{tmp_path}/private.txt">]',
        f'SYSTEM "{tmp_path}/private.dtd"',
        f'[<!ENTITY % p SYSTEM "{tmp_path}/private.dtd"> %p;]',
    ):
        assert "never loaded" in refusal(tensorizer, *save(f"<!DOCTYPE a {doctype}><a>&x;</a>"))


def test_limits_and_faults(save, refusal, monkeypatch):
    tensorizer = XMLTensorizer().fit(save("<a>" * 256 + "</a>" * 256))
    assert "limit of 256" in refusal(tensorizer, *save("<a>" * 258 + "</a>" * 258))
    entities = "".join(f'<!ENTITY e{k + 1} "{f"&e{k};" * 10}">' for k in range(9))
    swelling = f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><a>&e9;</a>'
    assert "entit" in refusal(tensorizer, *save(swelling)).lower()
    assert "line 1" in refusal(tensorizer, *save(PLAIN[:-20]))
    assert "encoding" in refusal(tensorizer, *save(PLAIN.encode("latin-1")))
    monkeypatch.setattr(_documents, "MAX_BYTES", 100)
    assert "limit is 100" in refusal(tensorizer, *save(PLAIN))
