"""An XML file as its elements' tags, relations and words, free of how it was written down."""

from __future__ import annotations

import os
import re
import unicodedata
from typing import Any, NamedTuple

MAX_BYTES = 2**28
MAX_DEPTH = 256  # libxml2's own limit

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0e4e])+"
)
_ASCII_WORDS = bytes(ord(chr(c).lower()) if chr(c).isalnum() else 32 for c in range(128)) * 2
_SCHEMA = "{http://www.w3.org/2001/XMLSchema-instance}"
_NOT_CONTENT = {
    _SCHEMA + "schemaLocation",
    _SCHEMA + "noNamespaceSchemaLocation",
    "{http://www.w3.org/XML/1998/namespace}space",
}


class Document(NamedTuple):
    """Elements in document order."""

    tags: list[str]  # as "{namespace}name"
    parents: list[int]  # the root is its own
    words: dict[int, list[str]]  # of the elements that have any


def read_document(path: str) -> Document:
    elements = list(_parse(path).iter())
    places = {element: place for place, element in enumerate(elements)}
    parents = [places.get(element.getparent(), 0) for element in elements]
    words: dict[int, list[str]] = {}
    for place, element in enumerate(elements):
        text, tail, attributes = element.text, element.tail, element.items()
        if text and (found := _words(text)):
            words[place] = found
        if attributes and (found := _attribute_words(element, attributes)):
            words.setdefault(place, []).extend(found)
        if tail and not tail.isspace() and (found := _words(tail)):
            words.setdefault(parents[place], []).extend(found)
    return Document([element.tag for element in elements], parents, words)


def _parse(path: str) -> Any:
    from lxml import etree

    with open(path, "rb") as file:
        if (n_bytes := os.fstat(file.fileno()).st_size) > MAX_BYTES:
            raise ValueError(f"it has {n_bytes:,} bytes, and the limit is {MAX_BYTES:,}")
        content = file.read()
    # collect_ids=False would be a little faster, but makes libxml2 load external DTDs.
    parser = etree.XMLParser(
        resolve_entities="internal",  # type: ignore[arg-type]
        load_dtd=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    try:
        return etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        cause = re.sub(r",? (use|try) XML_PARSE_HUGE( option)?\s*", "", str(error.msg))
        if "depth" in cause and "entity" not in cause:
            cause = f"its elements are nested deeper than the limit of {MAX_DEPTH}"
        elif cause.startswith("Entity"):
            cause += ". External entities and DTDs are never loaded"
        raise ValueError(cause) from None


def _words(text: str) -> list[str]:
    if text.isascii():  # the same words, several times sooner
        return text.encode().translate(_ASCII_WORDS).decode().split()
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _attribute_words(element: Any, attributes: list[tuple[str, str]]) -> list[str]:
    """Each attribute's name, and its value's words under that name: "@lang", "@lang=en"."""
    words = []
    for name, value in attributes:
        if name not in _NOT_CONTENT:
            prefix, colon, rest = value.partition(":")
            if colon and prefix in element.nsmap:  # as in xsi:type="xs:date"
                value = rest
            words += [f"@{name}", *(f"@{name}={word}" for word in _words(value))]
    return words
