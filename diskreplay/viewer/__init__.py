"""Watching stored episodes: a local web page, and GIF or MP4 files."""

from diskreplay.viewer.server import Viewer
from diskreplay.viewer.video import render

__all__ = ["Viewer", "render"]
