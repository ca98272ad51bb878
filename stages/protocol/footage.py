"""Footage."""

# What a comma device calls each view's video in a segment's folder, the best first.
SEGMENT_FILES = {"road": ("fcamera.hevc", "qcamera.ts"), "wide": ("ecamera.hevc",), "driver": ("dcamera.hevc",)}
