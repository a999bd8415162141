"""Jupyter's display protocol: turns objects into bundles of MIME types, and sends them."""

from __future__ import annotations

import sys
import time

from . import ending, figures, hooks, lazy, native
from .messages import CONTROL, Control, text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

    Bundle = Dict[str, Any]

MAX_TEXT = 500_000
# Room for the largest image in base64.
_MAX_BUNDLE = 11 << 20
_MAX_TYPES = 16
_METHODS = (
    ("text/html", "_repr_html_"),
    ("text/markdown", "_repr_markdown_"),
    ("image/svg+xml", "_repr_svg_"),
    ("image/png", "_repr_png_"),
    ("application/pdf", "_repr_pdf_"),
    ("image/jpeg", "_repr_jpeg_"),
    ("text/latex", "_repr_latex_"),
    ("application/json", "_repr_json_"),
    ("application/javascript", "_repr_javascript_"),
)
_IMAGES = (("image/png", b"png"), ("image/jpeg", b"jpeg"), ("image/svg+xml", b"svg"))
_SCALARS = frozenset((bool, bytes, float, int, str))
_PLAIN_TYPES = _SCALARS | {dict, list, set, tuple}
PANDAS_IN_A_NOTEBOOK = {"display.max_columns": 20, "display.width": 80}
# How long a display waits for the text before it to be read, at most.
_PATIENCE = 1.0

_sleep, _now = time.sleep, time.monotonic

# IPython's shell, once a cell has needed it. Its formatters can be configured.
shell: Any = None
_control: Control | None = None
_has_plain_copies = True
_extracts_data = False
_is_read = False


def begin(control: Control, has_plain_copies: bool, extracts_data: bool) -> None:
    """Starts a cell. With `has_plain_copies`, a display is also printed, or sent as an image."""
    global _control, _has_plain_copies, _extracts_data, _is_read
    _control, _has_plain_copies, _is_read = control, has_plain_copies, True
    _extracts_data = extracts_data
    figures.begin(control, _show_drawing, shows_saved_pictures=extracts_data)


def end() -> None:
    """Until the next cell nothing is read, so a thread that displays has nothing to wait for."""
    global _is_read
    _is_read = False


def display(
    *things: Any,
    raw: bool = False,
    metadata: Bundle | None = None,
    clear: bool = False,
    **options: Any,
) -> Any:
    """Shows each object in all the forms that it has, as IPython's `display` does."""
    if options.keys() & {"display_id", "exclude", "include"} and hooks.is_installed("IPython"):
        return lazy.load("ipython").display(
            *things, raw=raw, metadata=metadata, clear=clear, **options
        )
    if clear:
        clear_output(wait=True)
    for thing in things:
        data, own = (thing, {}) if raw else bundle(thing)
        if data:
            publish(data, {**own, **(metadata or {})}, thing=thing)
    return None


def show_result(thing: object) -> tuple[str, bool]:
    """Shows a cell's last expression. Returns its `value`, and whether that is all there is to it.

    Such a plain value needs no message of its own, unless figures have to follow it.
    """
    plain = repr(thing)
    data, metadata = bundle(thing, plain)
    value = _widen(thing, plain)
    if _has_plain_copies and data == {"text/plain": value} and not figures.open_figures():
        return value, True
    if data:
        publish(data, metadata, kind=b"result")
    # Or it would be drawn again with the open ones.
    figures.close(thing)
    return value, False


def bundle(thing: Any, plain: str | None = None) -> tuple[Bundle, Bundle]:
    """An object's data and metadata, by MIME type. Both are empty if it has displayed itself."""
    data, metadata = _format(thing, plain) if shell is None else shell.format(thing, plain)
    if _extracts_data and data and type(thing) not in _SCALARS:
        data = {**lazy.load("extraction").extract(thing), **data}
    return data, metadata


def _format(thing: Any, plain: str | None) -> tuple[Bundle, Bundle]:
    data: Bundle = {}
    metadata: Bundle = {}
    if type(thing) not in _PLAIN_TYPES:
        if _call(thing, "_ipython_display_") is not NotImplemented:
            return {}, {}
        whole, details = _pair(_call(thing, "_repr_mimebundle_", include=None, exclude=None))
        if isinstance(whole, dict):
            data, metadata = dict(whole), dict(details or {})
        for mime, method in _METHODS:
            content, details = (None, None) if mime in data else _pair(_call(thing, method))
            if isinstance(content, (dict, list) if mime.endswith("json") else (str, bytes)):
                data[mime] = content
                if details is not None:
                    metadata[mime] = details
        figures.add_drawing(thing, data, metadata)
    if "text/plain" not in data:
        data = {"text/plain": repr(thing) if plain is None else plain, **data}
    return data, metadata


def _call(thing: object, method: str, **options: object) -> Any:
    """What the method returns. `NotImplemented` where there is none, or it fails."""
    # On the type, since some objects claim to have every attribute.
    if not callable(getattr(type(thing), method, None)):
        return NotImplemented
    try:
        return getattr(thing, method)(**options)
    except NotImplementedError:
        return NotImplemented
    except Exception as error:
        below_us = error.__traceback__ and error.__traceback__.tb_next
        sys.stderr.write(ending.format_error(error.with_traceback(below_us)))
        return NotImplemented


def _pair(answer: Any) -> tuple[Any, Any]:
    return answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)


def _widen(thing: object, plain: str) -> str:
    """A notebook would show a table that scrolls, so text that stands for one gets more room."""
    pandas: Any = sys.modules.get("pandas")
    is_cramped = hasattr(pandas, "get_option") and (" \\\n" in plain or " columns]" in plain)
    if is_cramped and all(pandas.get_option(it) == n for it, n in PANDAS_IN_A_NOTEBOOK.items()):
        with pandas.option_context("display.max_columns", 40, "display.width", 200):
            return repr(thing)
    return plain


def _show_drawing(thing: object) -> None:
    """Shows a figure or a picture in place of a window, unless this cell has already shown it."""
    data, metadata = bundle(thing)
    image = _first_image(data)
    if not (image and figures.was_sent(image[1])):
        publish(data, metadata, is_printed=False)


def publish(
    data: Bundle,
    metadata: Bundle,
    kind: bytes = b"display",
    display_id: str = "",
    thing: object = None,
    is_printed: bool = True,
) -> None:
    """Sends a bundle, as a `display`, a `result` or an `update`. It may be `thing`'s."""
    fields = [b"display", kind, text(display_id, 200), _json(metadata) if metadata else b""]
    for mime, content in list(data.items())[:_MAX_TYPES]:
        form, content = _encode(mime, content)
        if sum(map(len, fields)) + len(content) <= _MAX_BUNDLE:
            fields += [text(mime, 100), form, content]
        elif not (_has_plain_copies and mime.startswith("image/")):
            _say(f"emberd: a display's {mime} is over the limit of 11 MiB; save it as a file")
    _send_in_order(fields)
    image, plain = _first_image(data), data.get("text/plain")
    if image:
        figures.send(*image, is_wanted=_has_plain_copies)
    elif _has_plain_copies and is_printed and kind != b"result" and isinstance(plain, str):
        print(plain if thing is None or thing is data else _widen(thing, plain))


def clear_output(wait: bool) -> None:
    _send_in_order([b"clear", b"wait" if wait else b""])


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _first_image(data: Bundle) -> tuple[bytes, bytes] | None:
    for mime, form in _IMAGES:
        content = data.get(mime)
        if isinstance(content, bytes):
            return form, content
        if isinstance(content, str):
            try:
                decode = str.encode if form == b"svg" else __import__("binascii").a2b_base64
                return form, decode(content)
            except ValueError:
                continue
    return None


def _encode(mime: str, content: object) -> tuple[bytes, bytes]:
    """As in Jupyter's messages: text as it is, binary data in base64, and the rest as JSON."""
    if isinstance(content, bytes):
        is_text = mime.startswith("text/") or mime == "image/svg+xml"
        return b"text", content if is_text else _base64(content)
    if isinstance(content, str):
        return b"text", text(content, MAX_TEXT if mime == "text/plain" else len(content))
    return b"json", _json(content)


def _base64(content: bytes) -> bytes:
    import binascii

    return binascii.b2a_base64(content, newline=False)


def _json(content: object) -> bytes:
    import json

    try:
        return json.dumps(content, default=_as_json, allow_nan=False).encode()
    except ValueError:
        # JSON has no NaN and no infinity.
        lenient = json.dumps(content, default=_as_json)
        return json.dumps(json.loads(lenient, parse_constant=lambda _: None)).encode()


def _as_json(thing: Any) -> object:
    for method in ("tolist", "isoformat"):
        if hasattr(thing, method):
            return getattr(thing, method)()
    if isinstance(thing, bytes):
        return _base64(thing).decode()
    return list(thing) if isinstance(thing, (set, frozenset, range)) else repr(thing)


def _send_in_order(fields: list[bytes]) -> None:
    """Text goes by pipes, and this by the socket. The agent passes on what it reads as it reads
    it, so each waits until the other has been read."""
    if _control is None:
        return
    ending.flush_stdio()
    native.flush_c_streams()
    deadline = _now() + _PATIENCE
    while _is_read and native.unread_in_pipe(1) + native.unread_in_pipe(2) and _now() < deadline:
        _sleep(0.0001)
    if _control.send(*fields):
        while _is_read and native.unread_by_peer(CONTROL) and _now() < deadline:
            _sleep(0.0001)
