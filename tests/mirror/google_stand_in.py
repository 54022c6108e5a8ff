"""A stand-in for Google Sheets and its token server, on loopback.

Every request and reply is checked against the discovery document. The behaviour is as that document
describes it, and was not compared with the real service.
"""

import io
import json
import re
import threading
import traceback
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import openpyxl
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.mirror import discovery

KEY, GID = "1Bx_iM-Vs0", 741
URL = f"https://docs.google.com/spreadsheets/d/{KEY}/edit?usp=sharing#gid={GID}"
ACCOUNT, TOKEN = "sweeper@study.example", "ya29.stand-in-token"


@dataclass
class Formula:
    text: str
    value: object


@dataclass
class Tab:
    title: str
    rows: list
    height: int = 1000
    width: int = 26

    def put(self, top, left, rows):
        for number, row in enumerate(rows, top):
            assert number < self.height and left + len(row) <= self.width, "past the grid"
            self.rows += [[] for _ in range(number + 1 - len(self.rows))]
            line = self.rows[number]
            line += [""] * (left + len(row) - len(line))
            for place, value in enumerate(row, left):
                line[place] = line[place] if value is None else value

    def values(self, part="value"):
        rows = [[getattr(c, part) if isinstance(c, Formula) else c for c in r] for r in self.rows]
        return _trimmed([_trimmed(row, "") for row in rows], [])

    def records(self, header=0):
        names, *lines = self.values()[header:]
        return [dict(zip(names, line + [""] * len(names), strict=False)) for line in lines]


def _trimmed(items, empty):
    while items and items[-1] == empty:
        items = items[:-1]
    return items


@cache
def private_key():
    return (
        rsa.generate_private_key(65537, 2048)
        .private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        .decode()
    )


class Google(HTTPServer):
    """`failures` are the next replies' codes. `before_write` are run, one before each write."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tabs = {0: Tab("cover", [["Notes"]]), GID: Tab("Ann's runs", [])}
        self.tab, self.ranges = self.tabs[GID], {}
        self.role, self.by_link, self.loses_reply = "editor", False, False
        self.is_protected = False  # Whether only the owner may change the tab of rows.
        self.denial = None  # The reason for which Google answers every request with 403.
        self.failures, self.before_write, self.faults, self.calls = [], [], [], []
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def variables(self, folder):
        """With these, Google's library finds a key, and every request of its comes here."""
        key = {"type": "service_account", "client_email": ACCOUNT, "private_key": private_key()}
        key |= {"token_uri": f"{self.address}/token", "project_id": "study"}
        (folder / "key.json").write_text(json.dumps(key))
        here = self.address.removeprefix("http://")
        return {
            "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "key.json"),
            "CLOUDSDK_CONFIG": str(folder),
            "SWEEP_GOOGLE_SERVER": self.address,
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], here),
            **dict.fromkeys(["https_proxy", "http_proxy"], self.address),
            "no_proxy": "127.0.0.1",
        }

    @property
    def results(self):
        [tab] = [tab for gid, tab in self.tabs.items() if gid not in (0, GID)]
        return tab

    def insert_column(self, place, header=""):
        for number, row in enumerate(self.tab.rows):
            row += [""] * (place - len(row))
            row.insert(place, header and (f"{header} {number}" if number else header))
        self.tab.width += 1
        for area in self.ranges.values():
            if area["startColumnIndex"] >= place:
                area["startColumnIndex"] += 1
                area["endColumnIndex"] += 1

    def get(self, **_):
        def properties(gid, tab):
            size = {"rowCount": tab.height, "columnCount": tab.width}
            return {"properties": {"sheetId": gid, "title": tab.title, "gridProperties": size}}

        named = [{"name": n, "namedRangeId": n, "range": area} for n, area in self.ranges.items()]
        found = {"properties": {"title": "Scaling: März"}}
        found["sheets"] = [properties(gid, tab) for gid, tab in self.tabs.items()]
        return found | ({"namedRanges": named} if named else {})

    def values_get(self, range, valueRenderOption, **_):
        part = {"FORMULA": "text", "UNFORMATTED_VALUE": "value"}[valueRenderOption]
        rows = self._locate(range)[0].values(part)
        return {"range": range, "majorDimension": "ROWS"} | ({"values": rows} if rows else {})

    def values_update(self, range, valueInputOption, body, **_):
        assert valueInputOption == "RAW"
        tab, top, left = self._locate(range)
        tab.put(top, left, body["values"])
        return {"spreadsheetId": KEY, "updatedRows": len(body["values"])}

    def _locate(self, cells):
        if area := self.ranges.get(cells):
            return self.tabs[area["sheetId"]], 0, area["startColumnIndex"]
        title, top = re.fullmatch(r"'((?:[^']|'')+)'(?:!A(\d+))?", cells).groups("1")
        [tab] = [tab for tab in self.tabs.values() if tab.title == title.replace("''", "'")]
        return tab, int(top) - 1, 0

    def batchUpdate(self, body, **_):
        for change in body["requests"]:
            [(kind, fields)] = change.items()
            if "fields" in fields:
                schema = "SheetProperties" if "properties" in fields else "CellData"
                discovery.check_mask(fields["fields"], {"$ref": schema})
            self._change(kind, **fields)
        return {"spreadsheetId": KEY, "replies": [{} for _ in body["requests"]]}

    def _change(self, kind, properties=None, range=None, rows=(), **rest):
        cells = ([c.get("userEnteredValue", {"": ""}) for c in row["values"]] for row in rows)
        values = [[next(iter(cell.values())) for cell in row] for row in cells]
        if kind == "addSheet":
            assert properties["sheetId"] not in self.tabs
            assert properties["title"] not in [tab.title for tab in self.tabs.values()]
            self.tabs[properties["sheetId"]] = Tab(properties["title"], [])
        if properties:
            tab, size = self.tabs[properties["sheetId"]], properties["gridProperties"]
            tab.height, tab.width = size["rowCount"], size["columnCount"]
        elif kind == "insertDimension":
            self.insert_column(range["startIndex"])
        elif kind == "updateCells":
            self.tabs[range["sheetId"]].put(0, range["startColumnIndex"], values)
        elif kind == "appendCells":
            (tab := self.tabs[rest["sheetId"]]).put(len(tab.values()), 0, values)
        elif kind == "deleteNamedRange":
            del self.ranges[rest["namedRangeId"]]
        else:
            assert kind == "addNamedRange" and rest["namedRange"]["name"] not in self.ranges
            self.ranges[rest["namedRange"]["name"]] = rest["namedRange"]["range"]

    def export(self, format, gid="0"):
        """A CSV export shows numbers as they are displayed. A workbook has every tab."""
        if format == "csv":
            return f"Scaling: März - {self.tabs[int(gid)].title}.csv", b"lr\n0.00\n"
        book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
        for tab in self.tabs.values():
            sheet = book.create_sheet(tab.title.replace("'", ""))
            for row in tab.values():
                sheet.append(row)
        book.save(file)
        return "Scaling: März.xlsx", file.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            self._answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        except Exception:
            self.server.faults.append(f"{self.requestline}\n{traceback.format_exc()}")
            self._refuse(400)

    do_POST = do_PUT = do_CONNECT = do_GET

    def _answer(self, content):
        google, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if self.path == "/token":
            return self._send(200, {"access_token": TOKEN, "expires_in": 3600})
        if url.path == f"/spreadsheets/d/{KEY}/export":
            if not google.by_link:
                return self._send(200, b"<html>Sign in</html>")
            name, data = google.export(**query)
            names = f"attachment; filename=\"x\"; filename*=UTF-8''{quote(name)}"
            return self._send(200, data, **{"Content-Disposition": names})
        method, places = discovery.method_for(self.command, url.path, query)
        assert self.headers["Authorization"] == f"Bearer {TOKEN}" and len(content) < 2e6
        google.calls.append(name := method["id"].removeprefix("sheets.spreadsheets."))
        if google.failures and (code := google.failures.pop(0)):
            return self._refuse(code)
        if google.denial:
            info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": google.denial}
            return self._refuse(403, details=[info])
        if google.role != "editor" and (content or not google.role):
            return self._refuse(403)
        body = json.loads(content, parse_constant=int) if content else None
        if content:
            discovery.check(body, method["request"], name)
            if google.before_write and (meddle := google.before_write.pop(0)):
                meddle()
        places = {key: unquote(value) for key, value in places.items()}
        changes_the_rows = f'"sheetId": {GID},' in content.decode() or (
            content and places.get("range") in google.ranges
        )
        if google.is_protected and changes_the_rows:
            return self._refuse(400, message="You are trying to edit a protected cell or object.")
        reply = getattr(google, name.replace(".", "_"))(body=body, **places, **query)
        discovery.check(reply, method["response"], name)
        is_lost, google.loses_reply = google.loses_reply, False
        return self._refuse(503) if is_lost else self._send(200, reply)

    def _refuse(self, code, **more):
        self._send(code, {"error": {"code": code, "message": self.responses[code][0]} | more})

    def _send(self, code, content, **headers):
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
