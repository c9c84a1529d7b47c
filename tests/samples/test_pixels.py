import io

import numpy as np
import pytest
import torch
from PIL import Image

from streamcl.samples.pixels import as_pixels

GLYPH = np.triu(np.ones((8, 8), bool))
RAMP = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)


def reopened(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0), (240, 0)])
def test_an_icon_on_a_clear_ground_shows_in_every_form(ink, ground):
    rgba = np.dstack([np.full((8, 8, 3), ink), 255 * GLYPH]).astype(np.uint8)
    image, keyed = Image.fromarray(rgba), Image.fromarray(np.where(GLYPH, ink, 7).astype(np.uint8))
    forms = [rgba, torch.from_numpy(rgba).permute(2, 0, 1) / 255, image, image.convert("LA")]
    forms += [image.convert("RGBa"), reopened(image, "WEBP", lossless=True), reopened(image, "GIF")]
    forms += [reopened(keyed, "PNG", transparency=7), rgba.astype(np.uint16) * 257]
    for form in forms:
        assert (as_pixels(form) == np.where(GLYPH, ink, ground)[..., None]).all()


def test_half_clear_pixels_blend_as_in_pillow():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8))
    wanted = Image.alpha_composite(Image.new("RGBA", (8, 8), "white"), image).convert("RGB")
    assert np.abs(as_pixels(image).astype(int) - wanted).max() <= 1


def test_deep_images_keep_their_shades():
    deep = Image.fromarray(RAMP.astype(np.uint16) * 257)
    forms = [reopened(deep, kind) for kind in ("PPM", "PNG", "TIFF")]
    forms += [forms[0].copy(), np.asarray(deep), Image.fromarray(RAMP).convert("I")]
    forms += [Image.fromarray(RAMP / np.float32(255))]
    for form in forms:
        assert (as_pixels(form) == RAMP[..., None]).all()
    assert not as_pixels(reopened(Image.fromarray(RAMP.astype(np.uint16)), "PPM")).any()
    assert as_pixels(Image.open(io.BytesIO(b"P2 2 1 1023 0 1023"))).ravel().tolist() == [0, 255]
    with pytest.raises(ValueError, match="at most 16 bits"):
        as_pixels(Image.fromarray(np.array([[-1, 70_000]], np.int32)))
