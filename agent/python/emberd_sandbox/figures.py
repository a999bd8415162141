"""Turns matplotlib's figures and PIL's images into a result's images, each once."""

from __future__ import annotations

import io
import sys

from .messages import Control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_MAX_IMAGE = 8 << 20
_RICH_FORMS = (("_repr_png_", b"png"), ("_repr_jpeg_", b"jpeg"), ("_repr_svg_", b"svg"))

_modules: dict[str, Any] = sys.modules
_control: Control | None = None
_sent: set[int] = set()


def begin(control: Control) -> None:
    """Starts a new result."""
    global _control
    _control = control
    _sent.clear()


def show(thing: Any) -> bool:
    """Sends `thing` as an image, and returns whether it is one."""
    if "matplotlib.figure" in _modules and isinstance(thing, _modules["matplotlib.figure"].Figure):
        _show_figure(thing)
        return True
    if "PIL.Image" in _modules and isinstance(thing, _modules["PIL.Image"].Image):
        _show_picture(thing)
        return True
    for method, form in _RICH_FORMS:
        # On the type, since some objects claim to have every attribute.
        data = getattr(thing, method)() if hasattr(type(thing), method) else None
        data = data[0] if isinstance(data, tuple) else data
        if isinstance(data, bytes) or (form == b"svg" and isinstance(data, str)):
            _send(form, data if isinstance(data, bytes) else data.encode())
            return True
    return False


def show_open_figures() -> None:
    """Sends and closes the figures that pyplot still has. One that cannot be drawn is named."""
    helpers = _modules.get("matplotlib._pylab_helpers")
    for manager in list(helpers.Gcf.figs.values()) if helpers else ():
        try:
            _show_figure(manager.canvas.figure)
        except Exception as error:
            print(f"emberd: a figure cannot be drawn: {error}", file=sys.stderr)


def _show_figure(figure: Any) -> None:
    try:
        # A figure has its background as a child even when it is empty.
        if len(figure.get_children()) > 1:
            png = io.BytesIO()
            figure.savefig(png, format="png", bbox_inches="tight")
            _send(b"png", png.getvalue())
    finally:
        if "matplotlib._pylab_helpers" in _modules:
            _modules["matplotlib._pylab_helpers"].Gcf.destroy_fig(figure)


def _show_picture(picture: Any, title: object = None) -> None:
    if picture.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        picture = picture.convert("RGB")
    png = io.BytesIO()
    picture.save(png, format="PNG")
    _send(b"png", png.getvalue())


def _send(form: bytes, data: bytes) -> None:
    if _control is None or hash(data) in _sent:
        return
    _sent.add(hash(data))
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


def _patch_matplotlib(module: Any) -> None:
    def show_window(manager: Any) -> None:
        _show_figure(manager.canvas.figure)

    module.FigureManagerBase.show = show_window


def _patch_pil(module: Any) -> None:
    module.Image.show = _show_picture


# Where each library would open a window.
_PATCHES: dict[str, Callable[[Any], None]] = {
    "matplotlib.backend_bases": _patch_matplotlib,
    "PIL.Image": _patch_pil,
}


class _Patcher:
    """An import hook that patches those modules once they have loaded."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = _find_on_path(name, path) if name in _PATCHES else None
        if spec is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                _PATCHES[name](module)

            loader.exec_module = load_and_patch
        return spec


def _find_on_path(name: str, path: Any = None) -> ModuleSpec | None:
    spec: ModuleSpec | None = _modules["_frozen_importlib_external"].PathFinder.find_spec(
        name, path
    )
    return spec


def install() -> None:
    """Hooks the libraries that are installed. Call it again when `sys.path` has gained packages."""
    hooks: list[Any] = sys.meta_path
    if _Patcher not in hooks and (_find_on_path("matplotlib") or _find_on_path("PIL")):
        hooks.insert(0, _Patcher)
