"""Adding keywords to an XMP packet. Text is only inserted, so every byte of the packet stays."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
DUBLIN_CORE = "http://purl.org/dc/elements/1.1/"
SUBJECT = f"{DUBLIN_CORE} subject"
# The properties that hold keywords, with what separates the levels of a hierarchy in each. Where a
# packet has one of the last two, its program reads that one instead of the first.
KEYWORD_LISTS = {
    SUBJECT: "",
    "http://ns.adobe.com/lightroom/1.0/ hierarchicalSubject": "|",
    "http://www.digikam.org/ns/1.0/ TagsList": "/",
}
EMPTY_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{RDF}">
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
""".encode()
MAX_DEPTH = 100
_LISTS = f"{RDF} Bag", f"{RDF} Seq"
_START_TAG = re.compile(rb"""<([^\s/>]+)(?:[^>"']|"[^"]*"|'[^']*')*>""")
_NOT_IN_XML = re.compile("[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


class UnusablePacket(Exception):
    """The text is not XMP that keywords can be added to."""


@dataclass
class XmlElement:
    # Its namespace and local name, with a space between them.
    name: str
    attributes: dict[str, str]
    # The offsets of its start tag, and of its end tag if it has one.
    start: int
    end: int = 0
    text: str = ""
    children: list["XmlElement"] = field(default_factory=list)


def keywords_in(packet: bytes) -> list[str]:
    lists = _keyword_lists(_rdf_of(packet))
    return [item.text for item in lists[SUBJECT].children] if SUBJECT in lists else []


def with_keywords(packet: bytes, keywords: Iterable[str]) -> bytes:
    """Return the packet with those of the keywords that it lacks. Raises `UnusablePacket`."""
    rdf, words = _rdf_of(packet), [_NOT_IN_XML.sub(" ", word).strip() for word in keywords]
    lists, additions = _keyword_lists(rdf), []
    for name, element in lists.items():
        separator = KEYWORD_LISTS[name]
        # A keyword that the user has moved under another is there already.
        have = [item.text.rpartition(separator or "\0")[2] for item in element.children]
        own = (word.replace(separator, " ") if separator else word for word in words)
        if items := _items(_prefix_of(packet, element), have, own):
            additions.append((element, items))
    if SUBJECT not in lists:
        about = next((one.attributes.get(f"{RDF} about", "") for one in rdf.children), "")
        description = (
            f' <rdf:Description rdf:about={quoteattr(about)} xmlns:rdf="{RDF}"\n'
            f'    xmlns:dc="{DUBLIN_CORE}">\n   <dc:subject>\n    <rdf:Bag>\n    '
            f"{_items('rdf:', [], words)}</rdf:Bag>\n   </dc:subject>\n  </rdf:Description>\n "
        )
        additions.append((rdf, description))
    for element, text in sorted(additions, key=lambda addition: -addition[0].end):
        packet = _appended(packet, element, text.encode("ascii", "xmlcharrefreplace"))
    return packet


def _items(prefix: str, have: Iterable[str], words: Iterable[str]) -> str:
    seen, items = set(map(_compared, have)), []
    for word in words:
        if word and _compared(word) not in seen:
            seen.add(_compared(word))
            items.append(f" <{prefix}li>{escape(word)}</{prefix}li>\n    ")
    return "".join(items)


def _compared(word: str) -> str:
    return unicodedata.normalize("NFC", word.strip()).casefold()


def _start_tag(packet: bytes, element: XmlElement) -> re.Match[bytes]:
    tag = _START_TAG.match(packet, element.start)
    assert tag
    return tag


def _prefix_of(packet: bytes, element: XmlElement) -> str:
    prefix, colon, _ = _start_tag(packet, element)[1].rpartition(b":")
    return (prefix + colon).decode(errors="replace")


def _appended(packet: bytes, element: XmlElement, text: bytes) -> bytes:
    tag = _start_tag(packet, element)
    if tag[0].endswith(b"/>"):
        return packet[: tag.end() - 2] + b">%s</%s>" % (text, tag[1]) + packet[tag.end() :]
    return packet[: element.end] + text + packet[element.end :]


def _keyword_lists(rdf: XmlElement) -> dict[str, XmlElement]:
    lists = {}
    for description in rdf.children:
        for found in (one for one in description.children if one.name in KEYWORD_LISTS):
            if [child.name for child in found.children] not in ([name] for name in _LISTS):
                raise UnusablePacket("its keywords are not a list")
            lists[found.name] = found.children[0]
        if SUBJECT in description.attributes:
            raise UnusablePacket("its keywords are not a list")
    return lists


def _rdf_of(packet: bytes) -> XmlElement:
    """Find the rdf:RDF element, which is the root or lies directly in x:xmpmeta."""
    if b"\0" in packet[:100]:
        raise UnusablePacket("it is UTF-16 or not text")
    root = _root_of(packet.rstrip(b"\0"))
    for element in (root, *root.children):
        if element.name == f"{RDF} RDF":
            return element
    raise UnusablePacket("it is not XMP")


def _root_of(packet: bytes) -> XmlElement:
    parser, open_elements = expat.ParserCreate(namespace_separator=" "), [XmlElement("", {}, 0)]

    def on_start(name: str, attributes: dict[str, str]) -> None:
        if len(open_elements) > MAX_DEPTH:
            raise UnusablePacket("it is nested too deeply")
        element = XmlElement(name, attributes, parser.CurrentByteIndex)
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def on_end(name: str) -> None:
        open_elements.pop().end = parser.CurrentByteIndex

    def on_text(text: str) -> None:
        if open_elements[-1].name == f"{RDF} li":
            open_elements[-1].text += text

    def on_doctype(*_: object) -> None:
        raise UnusablePacket("it has a DOCTYPE, which XMP does not allow")

    parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = on_text, on_doctype
    parser.buffer_text = True
    try:
        parser.Parse(packet, True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise UnusablePacket(f"it is not valid XML: {error}") from None
    return open_elements[0].children[0]
