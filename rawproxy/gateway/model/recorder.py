"""Fills an attempt's part of the log's record. Whatever it takes from the vendor's words is redacted and bounded."""

from msgspec import Struct
from msgspec.structs import replace

from rawproxy.credentials.redactor import Redactor
from rawproxy.gateway.model.vendor_http import retry_after_s, vendor_request_id
from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Usage
from rawproxy.observe.reason import safe_summary
from rawproxy.observe.record import MAX_LOGGED_CHARS, MAX_REASON_CHARS, AttemptRecord, rounded
from rawproxy.routing.lease import Selection
from rawproxy.wire.heads import Response


def recorder_for(selection: Selection, redactor: Redactor, log_vendor_errors: bool = False) -> "Recorder":
    record = AttemptRecord(selection.target.label, replica=selection.replica or None)
    return Recorder(record, selection, redactor, log_vendor_errors)


class Recorder(Struct, eq=False, gc=False):
    record: AttemptRecord
    _selection: Selection
    redactor: Redactor
    log_vendor_errors: bool  # The config's setting of the same name.
    _retry_after_s: float | None = None
    _redirect_hint: str | None = None

    def note_head(self, response: Response) -> None:
        self.record.status = response.status
        if request_id := vendor_request_id(response.headers):
            self.record.vendor_request_id = self._loggable(request_id)
        self._retry_after_s = retry_after_s(response.headers)
        if 300 <= response.status < 400:
            # The query is left off, since it may hold a key or a sign-in page's token.
            place = self._loggable(response.headers.get("location", "").partition("?")[0]) or "another address"
            self._redirect_hint = f"rawproxy does not follow its redirect to {place}, so check `base_url`"

    def note_end(self, duration_s: float, usage: Usage | None) -> None:
        self.record.duration_s = rounded(duration_s)
        self.record.response_model = self._loggable(usage.model if usage else None)

    def blame(self, failure: Failure) -> Failure:
        """Puts a failure in the record, and returns it fit for the client: with who failed, and with no secret."""
        record = self.record
        hide = self.redactor.hide
        reason = hide(failure.log_message or failure.message)
        if failure.from_vendor:
            record.verbatim = self.log_vendor_errors
            if not record.verbatim:
                reason = safe_summary(reason, record.status)
        if hint := self._redirect_hint or failure.hint:
            reason = f"{reason}; {hint}"
        record.reason = reason[:MAX_REASON_CHARS]
        record.code = failure.code.value
        record.vendor_code = self._loggable(failure.vendor_code)
        return replace(
            failure,
            message=hide(f"{self._selection.name}: {failure.message}"),
            log_message=f"{self._selection.name}: {record.reason}",
            vendor_code=record.vendor_code,
            field=failure.field and hide(failure.field),
            retry_after_s=failure.retry_after_s if self._retry_after_s is None else self._retry_after_s,
        )

    def _loggable(self, text: str | None) -> str | None:
        return self.redactor.hide(text)[:MAX_LOGGED_CHARS] if text else None
