"""An XML file as its elements' tags, relations and words, free of how it was written down."""

from __future__ import annotations

import os
import re
import threading
import unicodedata
from typing import Any, NamedTuple

MAX_BYTES = 2**27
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

_per_thread = threading.local()


class Document(NamedTuple):
    """Elements in document order."""

    tags: list[str]  # as "{namespace}name"
    parents: list[int]  # the root is its own
    words: dict[int, list[str]]  # by element, for those with text or attributes


def read_document(path: str) -> Document:
    document = tags, parents, words = Document([], [], {})
    places: dict[Any, int] = {}
    for place, element in enumerate(_parse(path).iter()):
        places[element] = place
        tags.append(element.tag)
        parents.append(places.get(element.getparent(), 0))
        if (text := element.text) and not text.isspace():
            words[place] = _words(text)
        if attributes := element.items():
            words.setdefault(place, []).extend(_attribute_words(element, attributes))
        if (tail := element.tail) and not tail.isspace():
            words.setdefault(parents[place], []).extend(_words(tail))
    return document


def _parse(path: str) -> Any:
    from lxml import etree

    with open(path, "rb", buffering=0) as file:
        if (n_bytes := os.fstat(file.fileno()).st_size) > MAX_BYTES:
            raise ValueError(f"it has {n_bytes:,} bytes, and the limit is {MAX_BYTES:,}")
        content = file.read()
    try:
        return etree.fromstring(content, _parser())
    except etree.XMLSyntaxError as error:
        cause = re.sub(r",? (use|try) XML_PARSE_HUGE( option)?\s*", "", str(error.msg))
        if "depth" in cause and "entity" not in cause:
            cause = f"its elements are nested deeper than the limit of {MAX_DEPTH}"
        elif cause.startswith("Entity"):
            cause += ". External entities and DTDs are never loaded"
        raise ValueError(cause) from None


def _parser() -> Any:
    """This thread's own: making one costs as much as parsing a small file."""
    if not hasattr(_per_thread, "parser"):
        from lxml import etree

        class Refuser(etree.Resolver):
            """Up to lxml 6.0, "internal" still lets a parameter entity read another file."""

            def resolve(self, *_: Any) -> None:
                raise ValueError("it names another file. External entities are never loaded")

        # collect_ids=False would be a little faster, but makes libxml2 load external DTDs.
        _per_thread.parser = etree.XMLParser(
            resolve_entities="internal",  # type: ignore[arg-type]
            load_dtd=False,
            no_network=True,
            remove_comments=True,
            remove_pis=True,
        )
        _per_thread.parser.resolvers.add(Refuser())
    return _per_thread.parser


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
