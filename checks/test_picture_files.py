"""What a model sees of a picture's file is what `transformers` makes of it."""

import numpy as np
import pytest
from PIL import Image
from tools import example, run
from transformers.image_utils import load_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

SIDE = 32
ORIENTATION = 0x0112


def drawing(width, height, mode="RGB", noise=0):
    """Waves of colour and transparency, with this much noise."""
    y, x = np.mgrid[:height, :width]
    waves = np.stack([np.sin(x / (9 + 4 * at) + at) * np.cos(y / (17 - 3 * at)) for at in range(4)], axis=-1)
    values = 128 + 140 * waves + np.random.default_rng(1).uniform(-noise, noise, waves.shape)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert(mode)


def turned(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return {"exif": exif}


def errors(path, least=64, most=256):
    """The difference of each byte. `load_image` applies the rotation, and the processor lays transparency on white."""
    size = {"shortest_edge": least * SIDE**2, "longest_edge": most * SIDE**2}
    processor = Qwen2VLImageProcessorPil(patch_size=SIDE // 2, do_rescale=False, do_normalize=False)
    opened = Image.open(path)
    theirs = processor(opened.convert("RGBA") if opened.has_transparency_data else load_image(str(path)), size=size)
    run(example("resize"), least, most, path)
    ours = processor(Image.open(f"{path}.ppm"), do_resize=False)
    assert np.array_equal(ours["image_grid_thw"], theirs["image_grid_thw"])
    return np.abs(np.asarray(ours["pixel_values"]) - np.asarray(theirs["pixel_values"]))


@pytest.mark.parametrize("size", [(1, 1), (31, 90), (256, 256), (336, 368), (320, 333), (1921, 1079), (3000, 16)])
def test_any_size_gives_the_same_bytes(tmp_path, size):
    drawing(*size, noise=200).save(tmp_path / "a.png", compress_level=0)
    assert errors(tmp_path / "a.png").max() == 0


LOSSLESS = [
    *[("png", mode, {}) for mode in ["1", "L", "LA", "P", "RGBA"]],
    *[("png", "RGB", turned(orientation)) for orientation in range(2, 9)],
    ("png", "P", {"transparency": 3}),
    ("gif", "P", {"interlace": True}),
    ("gif", "P", {"transparency": 3}),
    ("gif", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (150, 100))]}),
    ("png", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (150, 100))]}),
    ("webp", "RGBA", {"lossless": True}),
    ("webp", "RGB", {"lossless": True} | turned(6)),
]
LOSSY = [
    ("jpg", "RGB", {"subsampling": 0}),
    ("jpg", "RGB", {"progressive": True}),
    ("jpg", "RGB", {"restart_marker_rows": 1} | turned(6)),
    ("jpg", "L", {}),
    ("jpg", "CMYK", {}),
    ("mpo", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (150, 100))]}),
    ("webp", "RGB", {}),
    ("webp", "RGBA", {}),
    ("webp", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (150, 100))]}),
]


@pytest.mark.parametrize(("suffix", "mode", "options"), LOSSLESS + LOSSY)
def test_each_kind_of_file_gives_the_same_picture(tmp_path, suffix, mode, options):
    drawing(150, 100, mode, noise=10).save(tmp_path / f"a.{suffix}", **options)
    found = errors(tmp_path / f"a.{suffix}")
    print(f"mean {found.mean():.2f}, most {found.max():.0f}")
    # Decoders of lossy files may round in their own ways.
    assert found.max() == 0 if (suffix, mode, options) in LOSSLESS else found.mean() < 1 and found.max() <= 8
