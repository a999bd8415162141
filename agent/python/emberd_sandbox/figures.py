"""Turns matplotlib's figures and PIL's images into a result's images, each once."""

from __future__ import annotations

import io
import sys

from . import hooks
from .messages import Control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_IMAGE = 8 << 20
_FONT_PACKAGE, _FONT_FILE = "noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"
_MIME_TYPES = {"jpeg": "image/jpeg", "pdf": "application/pdf", "svg": "image/svg+xml"}

# What a cell's figures are drawn as: `png`, `retina`, or those above. `%config` sets it.
formats = ["png"]

_modules: dict[str, Any] = sys.modules
_control: Control | None = None
_show_in_cell: Callable[[Any], None] | None = None
_shows_saved_pictures = False
_is_saving_patched = False
_sent: set[int] = set()


def begin(
    control: Control,
    show_in_cell: Callable[[Any], None] | None = None,
    shows_saved_pictures: bool = False,
) -> None:
    """Starts a new result. A cell's figures are displays too, so it shows them itself."""
    global _control, _show_in_cell, _shows_saved_pictures
    _control, _show_in_cell, _shows_saved_pictures = control, show_in_cell, shows_saved_pictures
    _sent.clear()
    if shows_saved_pictures and "PIL.Image" in _modules:
        _patch_saving(_modules["PIL.Image"])


def add_drawing(thing: Any, data: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Completes the bundle of a figure, or of a picture whose mode no format has."""
    if any(mime.startswith("image/") for mime in data):
        return
    if _is_picture(thing):
        data["image/png"] = _as_png(thing)
    for name in formats if _is_figure(thing) and _has_content(thing) else ():
        if name == "retina":
            png = data["image/png"] = _draw(thing, "png", dpi=2 * thing.dpi)
            width, height = (int.from_bytes(png[at : at + 4], "big") // 2 for at in (16, 20))
            metadata["image/png"] = {"width": width, "height": height}
        else:
            data[_MIME_TYPES.get(name, "image/png")] = _draw(thing, name)


def show_open_figures() -> None:
    """Sends the figures that pyplot still has. One that cannot be drawn is named."""
    for figure in open_figures():
        try:
            _show_figure(figure)
        except Exception as error:
            print(f"emberd: a figure cannot be drawn: {error}", file=sys.stderr)


def open_figures() -> list[Any]:
    helpers = _modules.get("matplotlib._pylab_helpers")
    return [manager.canvas.figure for manager in helpers.Gcf.figs.values()] if helpers else []


def close(*things: object) -> None:
    """Closes those of `things` that are open figures."""
    for figure in filter(_is_figure, things):
        if "matplotlib._pylab_helpers" in _modules:
            _modules["matplotlib._pylab_helpers"].Gcf.destroy_fig(figure)


def _is_figure(thing: object) -> bool:
    module = _modules.get("matplotlib.figure")
    return module is not None and isinstance(thing, module.Figure)


def _is_picture(thing: object) -> bool:
    return "PIL.Image" in _modules and isinstance(thing, _modules["PIL.Image"].Image)


def _has_content(figure: Any) -> bool:
    # A figure has its background as a child even when it is empty.
    return len(figure.get_children()) > 1


def _show_figure(figure: Any) -> None:
    if _show_in_cell:
        _show_in_cell(figure)
    elif _has_content(figure):
        send(b"png", _draw(figure, "png"))


def _show_picture(picture: Any, title: object = None) -> None:
    if _show_in_cell:
        _show_in_cell(picture)
    else:
        send(b"png", _as_png(picture))


def _draw(figure: Any, form: str, **options: object) -> bytes:
    drawn = io.BytesIO()
    figure.savefig(drawn, format=form, bbox_inches="tight", **options)
    return drawn.getvalue()


def _as_png(picture: Any) -> bytes:
    if picture.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        picture = picture.convert("RGB")
    png = io.BytesIO()
    picture.save(png, format="PNG")
    return png.getvalue()


def was_sent(data: bytes) -> bool:
    return hash(data) in _sent


def send(form: bytes, data: bytes, is_wanted: bool = True) -> None:
    """Adds an image to the result, once. One that is not wanted only counts as sent."""
    is_new = not was_sent(data)
    _sent.add(hash(data))
    if _control is None or not (is_new and is_wanted):
        return
    if len(data) > _MAX_IMAGE:
        print("emberd: an image is over the limit of 8 MiB; save it as a file", file=sys.stderr)
    else:
        _flush()
        _control.send(b"image", form, data)


def _flush() -> None:
    """Has the text that was printed before an image arrive before it."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass


def _patch_windows(module: Any) -> None:
    def show(manager: Any) -> None:
        _show_figure(manager.canvas.figure)

    module.FigureManagerBase.show = show


def _patch_pyplot(pyplot: Any) -> None:
    show_windows = pyplot.show

    def show(*args: Any, **options: Any) -> None:
        show_windows(*args, **options)
        block = options.get("block")
        # A call that blocks returns when its windows have been closed. No other closes any.
        if block or (block is None and not pyplot.isinteractive()):
            pyplot.close("all")

    pyplot.show = _modules["functools"].update_wrapper(show, show_windows)


def _add_cjk_font(module: Any) -> None:
    """Has each character that the chosen fonts lack come from Noto Sans CJK, whatever the style."""
    path = f"{hooks.folder_of(_FONT_PACKAGE)}/{_FONT_FILE}"
    find = getattr(module.FontManager, "_find_fonts_by_props", None)
    if find is None or not _modules["os"].path.exists(path):
        return
    module.fontManager.addfont(path)

    def find_with_fallback(
        manager: Any, prop: Any, fontext: str = "ttf", *args: Any, **options: Any
    ) -> Any:
        found = find(manager, prop, fontext, *args, **options)
        return [*found, path] if fontext == "ttf" else found

    module.FontManager._find_fonts_by_props = find_with_fallback


def _patch_pil(module: Any) -> None:
    module.Image.show = _show_picture
    if _shows_saved_pictures:
        _patch_saving(module)


def _patch_saving(module: Any) -> None:
    """Only where a cell asks for it, since it puts a frame of emberd's into every save."""
    global _is_saving_patched
    if _is_saving_patched:
        return
    _is_saving_patched, save = True, module.Image.save

    def save_and_show(picture: Any, fp: object, *args: Any, **options: Any) -> None:
        save(picture, fp, *args, **options)
        # matplotlib saves through PIL, and its figure is shown anyway.
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("matplotlib")
        if _shows_saved_pictures and isinstance(fp, str) and not is_ours:
            _show_picture(picture)

    module.Image.save = _modules["functools"].update_wrapper(save_and_show, save)


def install() -> None:
    """Has each library send an image in place of a window. Call it again after an install."""
    # Without them, `sys.meta_path` stays as Python has it.
    if hooks.is_installed("matplotlib"):
        hooks.when_imported("matplotlib.backend_bases", _patch_windows)
        hooks.when_imported("matplotlib.pyplot", _patch_pyplot)
        if hooks.is_installed(_FONT_PACKAGE):
            hooks.when_imported("matplotlib.font_manager", _add_cjk_font)
    if hooks.is_installed("PIL"):
        hooks.when_imported("PIL.Image", _patch_pil)
