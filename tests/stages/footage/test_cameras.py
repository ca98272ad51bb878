"""Reading footage of every kind."""

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from stages.footage import cameras
from tests.support.clips import approach, write_clip


def read(path, views=("road",)):
    return list(cameras.shots(path, views))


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
        return [shot.picture.getpixel((0, 0))[0] // 50 for shot in read(tmp_path, views)[0].values()]

    write_clip(tmp_path / "qcamera.ts", grey(70, (526, 330)))
    assert levels("road", "wide") + levels("driver") == [1, 1, 1]
    assert read(tmp_path, ("road", "wide"))[0]["wide"].focal_length == pytest.approx(722.4, abs=0.1)
    for level, name in ((130, "fcamera"), (185, "ecamera"), (245, "dcamera")):
        write_clip(tmp_path / f"{name}.hevc", grey(level, (1344, 760), 2))
    assert levels("road", "wide") + levels("driver") == [2, 3, 4]
    assert [shot.focal_length for shot in read(tmp_path, ("road", "wide"))[0].values()] == [1141.5, 425.25]


def test_a_faster_video_is_thinned_to_the_rate_of_a_model(tmp_path):
    assert len(read(write_clip(tmp_path / "dashcam.mp4", grey(90, count=60), rate=60))) in (20, 21)


@pytest.mark.parametrize("name", ["fcamera.hevc", "qcamera.ts", "drive.mp4"])
def test_a_clip_that_ends_within_a_frame_is_refused_before_its_first_frame(tmp_path, name):
    options = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_clip(tmp_path / name, approach((526, 330), 45), **options)
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size > 600]
    whole = path.read_bytes()
    assert len(packets) >= 3
    for start, size in packets[:: -max(1, len(packets) // 5)]:
        for kept in (188, 2 * 188, size // 2 | 1):  # MPEG-TS comes in pieces of 188 bytes
            path.write_bytes(whole[: start + kept])
            with pytest.raises(KilnError, match=f"{name} (is truncated|cannot be read)"):
                next(cameras.shots(path, ["road"]))


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", bytes(range(256)) * 99])
@pytest.mark.parametrize("name", ["fcamera.hevc", "qcamera.ts"])
def test_what_is_no_video_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KilnError, match=f"{name} (cannot be read as a video|holds no|is truncated)"):
        read(tmp_path)


def test_a_picture_is_read_as_it_is_shown(tmp_path):
    levels = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(levels)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(levels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(levels).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(levels).convert("P").save(tmp_path / "palette.png")
    moments = read(tmp_path)
    assert len(moments) == 4
    for moment in moments:
        assert np.abs(np.asarray(moment["road"].picture)[..., 0] - levels.astype(int)).max() <= 1, moment["road"].file
