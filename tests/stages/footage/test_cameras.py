"""Reading footage of every kind."""

import os

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.calibration import camera_matrix
from stages.footage.cameras import Lens, Shot
from stages.footage.picture import Picture
from stages.footage.recording import Recording
from tests.support.clips import approach, write_clip


def read(path, views=("road",)):
    return [moment.shots for moment in Recording(path, views)]


def luma(path):
    """Returns each frame's luma, and what the user was told."""
    recording = Recording(path, ["road"])
    return [each.shots["road"].picture.planes[0].astype(int) for each in recording], "\n".join(recording.notes)


def grey(level, size=(64, 48), count=3):
    return [Image.new("RGB", size, (level,) * 3)] * count


@pytest.mark.parametrize("name", ["fcamera.hevc", "qcamera.ts", "concat:my drive.mp4"])
def test_a_frame_holds_the_very_bytes_that_the_video_does(tmp_path, name):
    path = write_clip(tmp_path / name, approach((256, 128), 25))
    with av.open(str(path)) as container:
        decoded = [frame.to_ndarray(format="nv12") for frame in container.decode(video=0)]
    layout, moments = nv12_layout(256, 128), read(path)
    assert len(moments) == len(decoded) == 25
    for moment, planes in zip(moments, decoded, strict=True):
        assert np.array_equal(moment["road"].frame((256, 128))[: planes.size], planes.reshape(-1)), layout


def test_each_view_takes_its_own_camera_of_a_segment_or_else_the_road_camera(tmp_path):
    def levels(*views):
        return [shot.picture.planes[0][0, 0] // 50 for shot in read(tmp_path, views)[0].values()]

    write_clip(tmp_path / "qcamera.ts", grey(70, (526, 330)))
    assert levels("road", "wide") + levels("driver") == [1, 1, 1]
    assert read(tmp_path, ("road", "wide"))[0]["wide"].lens.focal_length == pytest.approx(722.4, abs=0.1)
    for level, name in ((130, "fcamera"), (185, "ecamera"), (245, "dcamera")):
        write_clip(tmp_path / f"{name}.hevc", grey(level, (1344, 760), 2))
    assert levels("road", "wide") + levels("driver") == [2, 3, 4]
    assert [shot.lens.focal_length for shot in read(tmp_path, ("road", "wide"))[0].values()] == [1141.5, 425.25]


def test_a_name_that_only_ends_like_a_devices_says_nothing_of_the_lens(tmp_path):
    for name, focal_length in (("roadcamera.hevc", 1141.5), ("a--b--3--dcamera.hevc", 425.25)):
        assert read(write_clip(tmp_path / name, grey(9, (1344, 760))))[0]["road"].lens.focal_length == focal_length


def test_a_calibration_turns_the_road_but_never_the_drivers_picture():
    shot = Shot(Picture((np.zeros((1208, 1928), np.uint8),)), Lens(567), "driver")
    road, driver = (shot.matrix((1928, 1208), view, (0, 0.1, 0.1), (1440, 960)) for view in ("road", "driver"))
    assert road[2, :2].all() and driver == pytest.approx(np.array([[1, 0, 244], [0, 1, 248], [0, 0, 1]]), abs=1e-4)


def test_a_small_copy_is_drawn_on_as_its_camera_is_where_a_route_has_both():
    def projection(size):
        lens = Lens.of(size, "road", (1344, 760), None, print)
        return Shot(Picture((np.zeros(size[::-1], np.uint8),)), lens, "road").projection((0, 0.1, 0), (672, 380))

    assert projection((526, 330)) == pytest.approx(projection((1344, 760)))
    assert projection((526, 330)) == pytest.approx(camera_matrix((672, 380), 1141.5 / 2, (0, 0.1, 0)))


@pytest.mark.parametrize("rate", [10, 15, 20, 25, 60])
@pytest.mark.parametrize("name", ["dashcam.mp4", "dashcam.ts", "loop.gif", "loop.png"])
def test_a_second_of_video_is_twenty_frames_whatever_its_rate(tmp_path, name, rate):
    pictures = [grey(round(200 * n / rate))[0] for n in range(rate)]
    if name.startswith("loop"):  # a GIF counts in hundredths of a second
        durations = np.diff(np.linspace(0, 100, rate + 1).round()) * 10
        pictures[0].save(tmp_path / name, save_all=True, append_images=pictures[1:], duration=durations.tolist())
    else:
        write_clip(tmp_path / name, pictures, rate=rate)
    frames, notes = luma(tmp_path / name)
    levels = [each[0, 0] if name.startswith("loop") else (each[0, 0] - 16) * 255 / 219 for each in frames]
    assert levels == pytest.approx(range(0, 200, 10), abs=3 + 200 / rate * (rate != 20))
    assert ("repeating frames" in notes) == (rate < 20)


def test_a_jump_in_a_videos_times_is_a_cut(tmp_path):
    clip = write_clip(tmp_path / "joined.ts", grey(90, count=5))
    clip.write_bytes(
        clip.read_bytes() + write_clip(tmp_path / "b.ts", grey(9, count=5), output_ts_offset="900").read_bytes()
    )
    frames, notes = luma(clip)
    assert len(frames) == 10 and "taking that for a cut" in notes


def test_a_video_that_an_edit_list_trims_shows_what_is_left(tmp_path):
    clip = write_clip(tmp_path / "trimmed.mp4", [grey(n * 4)[0] for n in range(60)], use_editlist="1")
    data = bytearray(clip.read_bytes())
    at, whole = data.index(b"elst") + 12, luma(clip)[0]
    duration, start = np.frombuffer(data, ">i4", 2, at)
    data[at : at + 8] = np.array([duration // 3, start + 10240], ">i4").tobytes()  # its second second
    clip.write_bytes(data)
    frames, notes = luma(clip)
    assert np.array_equal(frames, whole[20:40]) and "ends within" not in notes


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_and_mirrored_as_a_player_shows_it(tmp_path, turns, is_mirrored):
    clip = write_clip(tmp_path / "phone.mp4", approach((64, 48), 1))
    (stored,), data = luma(clip)[0], bytearray(clip.read_bytes())
    matrix = np.linalg.matrix_power([[0, 1], [-1, 0]], turns) * (-1 if is_mirrored else 1, 1)  # a turn is clockwise
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = (np.array([*matrix[0], 0, *matrix[1]]) << 16).astype(">i4").tobytes()
    clip.write_bytes(data)
    assert np.array_equal(luma(clip)[0][0], np.rot90(stored, -turns)[:, :: -1 if is_mirrored else 1])


def test_a_folder_gives_its_video_and_not_the_thumbnail(tmp_path):
    write_clip(tmp_path / "drive.mp4", grey(90, count=5))
    grey(90)[0].save(tmp_path / "thumbnail.jpg")
    assert len(read(tmp_path)) == 5
    write_clip(tmp_path / "other.mp4", grey(90))
    with pytest.raises(KilnError, match="holds 2 videos: name one"):
        read(tmp_path)
    for name in ("1.png", "2.png"):
        grey(90)[0].save(tmp_path / name)
    frames, notes = luma(tmp_path)
    assert len(frames) == 3 and "skipping drive.mp4" in notes


@pytest.mark.parametrize("names", [("1.png", "2.png", "3.png"), ("qcamera.ts", "fcamera.hevc", "rlog")])
def test_what_is_not_a_file_is_skipped_and_named(tmp_path, names):
    good, dangling, pipe = (tmp_path / name for name in names)
    write_clip(good, grey(9, count=1)) if good.suffix == ".ts" else grey(9)[0].save(good)
    dangling.symlink_to("nowhere")
    os.mkfifo(pipe)
    frames, notes = luma(tmp_path)
    assert len(frames) == 1 and all(f"skipping {tmp_path.name}/{name}" in notes for name in names[1:])
    with pytest.raises(KilnError, match=r"is not a file|is a log"):
        read(pipe)


@pytest.mark.parametrize("name", ["fcamera.hevc", "qcamera.ts", "drive.mp4"])
def test_a_clip_that_ends_within_a_frame_gives_its_whole_frames(tmp_path, name):
    options = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_clip(tmp_path / name, approach((526, 330), 45), **options)
    with av.open(str(path)) as container:
        packets = [(n, each.pos, each.size) for n, each in enumerate(container.demux(video=0)) if n and each.size > 600]
    whole, (all_frames, notes) = path.read_bytes(), luma(path)
    assert "ends within" not in notes
    assert len(packets) >= 2
    for count, start, size in packets[:: -max(1, len(packets) // 3)]:
        for kept in (188, 2 * 188, size // 2 | 1):  # MPEG-TS comes in pieces of 188 bytes
            path.write_bytes(whole[: start + kept])
            frames, notes = luma(path)
            assert np.array_equal(frames, all_frames[:count]) and "ends within a frame" in notes


def test_damage_before_the_last_frame_is_an_error(tmp_path):
    data = bytearray((clip := write_clip(tmp_path / "qcamera.ts", approach((526, 330), 20))).read_bytes())
    data[(at := data.index(b"\0\0\1\x41") + 4) : at + 8] = b"\0\1" * 4  # the header of the second frame
    clip.write_bytes(data)
    with pytest.raises(KilnError, match="is damaged at frame 2"):
        read(tmp_path)


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", bytes(range(256)) * 99])
@pytest.mark.parametrize("name", ["fcamera.hevc", "qcamera.ts"])
def test_what_is_no_video_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KilnError, match=f"{name} (cannot be read as a video|holds no)"):
        read(tmp_path)


def test_a_picture_is_read_as_it_is_shown(tmp_path):
    levels = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(levels)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(levels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(levels).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(levels).convert("P").save(tmp_path / "palette.png")
    Image.fromarray(levels.astype(np.uint16) * 257).save(tmp_path / "deep.pgm")
    Image.fromarray(levels.astype(np.int32) * 257).save(tmp_path / "whole.tiff")
    Image.fromarray(levels / np.float32(255)).save(tmp_path / "fraction.tiff")
    Image.fromarray(levels.astype(np.float32)).save(tmp_path / "float.tiff")
    moments = read(tmp_path)
    assert len(moments) == 8
    for moment in moments:
        assert np.abs(moment["road"].picture.planes[0] - levels.astype(int)).max() <= 1, moment["road"].picture.file
