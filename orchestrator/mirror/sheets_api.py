"""Talking to Google Sheets: credentials, back-off, and what a refusal means."""

import os
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import tenacity

from orchestrator.mirror.link import Unreachable
from orchestrator.model.errors import InputError, SweepError

try:
    import google.auth
    import requests
    from google.auth.credentials import Credentials
    from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
    from google.auth.transport.requests import AuthorizedSession
except ImportError:
    raise InputError(
        "A Google Sheet needs an extra: pip install 'sweep-orchestrator[google]'"
    ) from None

_SCOPE = "https://www.googleapis.com/auth/spreadsheets"
_OTHER_SERVER = "SWEEP_GOOGLE_SERVER"  # For tests: a server that stands in for both of Google's.
_TIMEOUTS = (5, 30)  # Seconds to connect, and to read.

# By the reason that Google gives with a 403, what to do where sharing the sheet would not help.
_CURES = {
    "SERVICE_DISABLED": "Enable the Google Sheets API in the Cloud project of your credentials.",
    "ACCESS_TOKEN_SCOPE_INSUFFICIENT": (
        f"Your credentials lack the scope {_SCOPE}. Add it to --scopes of `gcloud auth "
        "application-default login`, or name a service account's key file in "
        "GOOGLE_APPLICATION_CREDENTIALS."
    ),
}


class Forbidden(InputError):
    """Google does not allow this request, and will not until the user changes something."""


class Spreadsheet:
    def __init__(self, key: str, patience: float) -> None:
        """It backs off for up to `patience` seconds."""
        other = os.environ.get(_OTHER_SERVER)
        self._api = f"{other or 'https://sheets.googleapis.com'}/v4/spreadsheets/{key}"
        self._export = f"{other or 'https://docs.google.com'}/spreadsheets/d/{key}/export"
        self._patience = patience

    @cached_property
    def credentials(self) -> Credentials | None:
        try:
            found: Credentials = google.auth.default(scopes=[_SCOPE])[0]
        except DefaultCredentialsError as error:
            if "GOOGLE_APPLICATION_CREDENTIALS" in os.environ:
                raise InputError(f"GOOGLE_APPLICATION_CREDENTIALS: {error.args[0]}") from None
            return None
        return found

    def get(self, fields: str) -> Any:
        return self._call("GET", "", params={"fields": fields})

    def values(self, title: str, rendering: str) -> list[list[Any]]:
        """A tab's rows, without the empty cells and rows at their ends."""
        options = {"valueRenderOption": rendering, "dateTimeRenderOption": "FORMATTED_STRING"}
        found = self._call("GET", f"/values/{quote(tab_range(title), safe='')}", params=options)
        rows: list[list[Any]] = found.get("values", [])
        return rows

    def update(self, cells: str, rows: list[list[Any]]) -> None:
        """Text stays text. None leaves a cell as it is, and "" empties it."""
        path, options = f"/values/{quote(cells, safe='')}", {"valueInputOption": "RAW"}
        self._call("PUT", path, params=options, json={"values": rows})

    def change(self, changes: list[dict[str, Any]]) -> None:
        """All of them, or none."""
        self._call("POST", ":batchUpdate", json={"requests": changes})

    def download(self, kind: str, gid: int | None) -> tuple[str, bytes]:
        """The name and content of an export, which a link's reader gets without credentials."""
        options = {"format": kind, "gid": gid}
        reply = self._send(requests.Session(), "GET", self._export, params=options)
        if not (reply.ok and "Content-Disposition" in reply.headers):  # Such as a page to sign in.
            raise Forbidden(
                f"Google shows no such sheet or tab by link (HTTP {reply.status_code}). Check the "
                "URL. Share the sheet with anyone who has the link, or with a service account "
                "whose key file is named in GOOGLE_APPLICATION_CREDENTIALS."
            )
        name = reply.headers["Content-Disposition"].partition("filename*=UTF-8''")[2]
        return unquote(name).removesuffix(f".{kind}"), reply.content

    @cached_property
    def _session(self) -> requests.Session:
        session: requests.Session = AuthorizedSession(self.credentials)  # type: ignore[no-untyped-call]
        return session

    def _call(self, method: str, path: str, **options: Any) -> Any:
        reply = self._send(self._session, method, self._api + path, **options)
        if reply.ok:
            return reply.json()
        is_json = "json" in reply.headers.get("Content-Type", "")
        error: Any = reply.json()["error"] if is_json else {"message": reply.reason}
        said, is_write = error["message"], method != "GET"
        account = getattr(self.credentials, "service_account_email", "your Google account")
        if reply.status_code in (403, 404):
            need = "write results into the sheet" if is_write else "read the sheet"
            share = f"{account} may not {need}. Share it with that account, as an editor."
            reasons = (detail.get("reason") for detail in error.get("details", []))
            cure = next((_CURES[reason] for reason in reasons if reason in _CURES), share)
        elif reply.status_code == 400 and is_write:  # As for a protected range, or a full sheet.
            allow = f"Let {account} edit the range, under Data > Protect sheets and ranges."
            cure = allow if "protected" in said else "Google Sheets refused the change."
        else:
            raise SweepError(f'Google Sheets refused a request: "{said}"')
        raise Forbidden(f'{cure} Google says: "{said}"')

    def _send(
        self, session: requests.Session, method: str, url: str, **options: Any
    ) -> requests.Response:
        def is_worth_repeating(reply: requests.Response) -> bool:
            # After a 5xx a POST may have been carried out, and would add its rows or column again.
            return reply.status_code == 429 or (reply.status_code >= 500 and method != "POST")

        back_off = tenacity.Retrying(
            retry=tenacity.retry_if_result(is_worth_repeating),
            wait=tenacity.wait_exponential(0.5) + tenacity.wait_random(0, 0.5),
            stop=tenacity.stop_after_delay(self._patience),
            retry_error_callback=lambda tried: tried.outcome and tried.outcome.result(),
        )
        try:
            reply = back_off(session.request, method, url, timeout=_TIMEOUTS, **options)
        except (requests.RequestException, TransportError):
            raise Unreachable("There is no connection to Google Sheets.") from None
        except GoogleAuthError as error:
            raise InputError(f"Google refuses your credentials: {error.args[0]}") from None
        if reply.status_code == 429 or reply.status_code >= 500:
            raise Unreachable(f"Google Sheets is not answering (HTTP {reply.status_code}).")
        return reply


def tab_range(title: str) -> str:
    return "'" + title.replace("'", "''") + "'"
