"""Saving a figure as PNG and SVG, with fallback fonts for glyphs that the default font lacks."""

import gc
import multiprocessing
import os
import pickle
import re
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from rankpick.utils.resources import exit_with_parent

DPI = 150
_MAX_PENDING_PER_WORKER = 4  # beyond this, the calling process shares the work
_SVG_SETTINGS: Any = {"svg.hashsalt": "rankpick", "svg.fonttype": "none"}  # reproducible ids, and editable text
_MISSING_GLYPH = re.compile(r"Glyph (\d+) .*missing from")


def _write_files(figure: Figure, directory: Path, name: str) -> set[int]:
    """Write both formats, and return the code points that the figure's fonts lack."""
    layout = figure.get_layout_engine()
    with warnings.catch_warnings(record=True) as caught, matplotlib.rc_context(_SVG_SETTINGS):
        warnings.filterwarnings("always", _MISSING_GLYPH.pattern)
        figure.set_dpi(DPI)
        if layout:
            layout.execute(figure)
            figure.set_layout_engine(None)  # otherwise each savefig call repeats the layout
        bbox = "tight" if figure.canvas.manager and not layout else None  # as Jupyter displays a pyplot figure
        figure.savefig(directory / f"{name}.png", dpi=DPI, bbox_inches=bbox, pil_kwargs={"compress_level": 3})
        figure.savefig(directory / f"{name}.svg", dpi=2 * DPI, bbox_inches=bbox, metadata={"Date": None})
        figure.set_layout_engine(layout)
    missing = set()
    for warning in caught:
        if match := _MISSING_GLYPH.match(str(warning.message)):
            missing.add(int(match[1]))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return missing


def _find_font_families(code_points: set[int]) -> list[str]:
    """Find installed font families that together cover as many of `code_points` as possible."""
    families = []
    upright_fonts = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    for font in sorted(upright_fonts, key=lambda font: (font.weight != 400, "Sans" not in font.name, font.name)):
        if not code_points:
            break
        if font.name.replace(" ", "").startswith("LastResort"):  # has a placeholder for every code point
            continue
        with suppress(OSError, RuntimeError):  # uninstalled since matplotlib cached it, or a color-only font
            face = font_manager.get_font(font.fname)
            if covered := {code_point for code_point in code_points if face.get_char_index(code_point)}:
                families.append(font.name)
                code_points = code_points - covered
    return families


def save_figure(figure: Figure, directory: Path, name: str) -> str:
    """Write `name`.png and `name`.svg in `directory`. Returns the characters that no installed font has."""
    directory.mkdir(parents=True, exist_ok=True)
    missing = _write_files(figure, directory, name)
    if missing and (families := _find_font_families(missing)):
        for text in figure.findobj(Text):
            text.set_fontfamily([*text.get_fontfamily(), *families])
        missing = _write_files(figure, directory, name)
    return "".join(map(chr, sorted(missing)))


def _save_pickled_figure(content: bytes, directory: Path, name: str) -> str:
    figure, settings = pickle.loads(content)
    with matplotlib.rc_context(settings):
        return save_figure(figure, directory, name)


def _initialize_worker(parent_id: int) -> None:
    """Unpickling this function imports matplotlib, so that a worker is ready before the first figure."""
    exit_with_parent(parent_id)
    gc.freeze()


class FigureWriter:
    """Runs `save_figure` in `worker_count` background processes, or in the calling process if that is 0."""

    def __init__(self, worker_count: int = 0) -> None:
        self._max_pending = _MAX_PENDING_PER_WORKER * worker_count
        self._tasks: list[tuple[Future[str], tuple[bytes, Path, str], Callable[[str], None]]] = []
        self._executor = None
        if worker_count:
            context = multiprocessing.get_context("spawn")  # a kernel has threads, so it must not fork
            self._executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, (os.getpid(),))
            for _ in range(worker_count):
                self._executor.submit(int)  # each task starts a worker

    def submit(self, figure: Figure, directory: Path, name: str, callback: Callable[[str], None]) -> None:
        """Save `figure` as it is now. `callback` gets the result of `save_figure`, at the latest in `close`."""
        pending_count = sum(not future.done() for future, _, _ in self._tasks)
        if self._executor and pending_count < self._max_pending and not figure.canvas.manager:
            settings = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
            with suppress(pickle.PicklingError, AttributeError, TypeError, BrokenExecutor):  # such as from a lambda
                arguments = (pickle.dumps((figure, settings)), directory, name)
                self._tasks.append((self._executor.submit(_save_pickled_figure, *arguments), arguments, callback))
                return
        callback(save_figure(figure, directory, name))

    def close(self) -> None:
        """Wait for the submitted figures, and stop the workers. Later figures are saved in the calling process."""
        tasks, self._tasks = self._tasks, []
        for future, arguments, callback in tasks:
            # A worker may have died, or may lack a function that the notebook defines.
            callback(_save_pickled_figure(*arguments) if future.exception() else future.result())
        if self._executor:
            self._executor.shutdown(wait=False)
            self._executor = None
