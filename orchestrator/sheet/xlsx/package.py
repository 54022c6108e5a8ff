"""The zip of XML parts that a workbook is."""

import io
import posixpath
import zlib
from copy import copy
from zipfile import BadZipFile, ZipFile

from lxml import etree

from orchestrator.sheet.grid import MAX_UNPACKED_MB, Unreadable

Element = etree._Element

# What reading a cut-off or foreign zip raises, anywhere from its directory to a cell.
DAMAGE = (BadZipFile, zlib.error, EOFError, RuntimeError, etree.XMLSyntaxError, LookupError)


class Package:
    def __init__(self, data: bytes) -> None:
        self._zip = ZipFile(io.BytesIO(data))
        self.names = self._zip.namelist()
        if sum(part.file_size for part in self._zip.infolist()) > MAX_UNPACKED_MB << 20:
            raise Unreadable(
                f"it unpacks to more than {MAX_UNPACKED_MB} MB."
                " Copy the table of runs to a workbook of its own."
            )

    def read(self, name: str) -> bytes:
        return self._zip.read(name)

    def parse(self, name: str) -> Element:
        return parse(self.read(name))

    def related(self, name: str, kind: str) -> dict[str, str]:
        """The parts of one kind that a part refers to, by the id that it knows them by."""
        folder, file = posixpath.split(name)
        index = posixpath.join(folder, "_rels", f"{file}.rels")
        links = self.parse(index) if index in self.names else ()
        return {
            link.get("Id", ""): _resolve(folder, link.get("Target", ""))
            for link in links
            if link.get("Type", "").endswith(f"/{kind}")
        }

    def with_parts(self, parts: dict[str, Element]) -> bytes:
        """The zip again, with these parts replaced and every other one as it was."""
        buffer = io.BytesIO()
        with ZipFile(buffer, "w") as rewritten:
            for part in self._zip.infolist():
                root = parts.get(part.filename)
                data = self._zip.read(part) if root is None else _serialise(root)
                rewritten.writestr(copy(part), data)
        return buffer.getvalue()


def parse(xml: bytes) -> Element:
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False))


def add_child(parent: Element, tag: str, **attributes: str) -> Element:
    """Appends an element in its parent's namespace, which differs in strict workbooks."""
    return etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, tag), attributes)


def _serialise(root: Element) -> bytes:
    return etree.tostring(root, xml_declaration=True, encoding="UTF-8", standalone=True)


def _resolve(folder: str, target: str) -> str:
    return posixpath.normpath(posixpath.join("/", folder, target)).lstrip("/")
