import numpy as np
import pytest
from PIL import Image

from tests.data.samples import get_contents, make_images, prepare_source, write_class_directories
from tuner.data.images import Preprocessing, convert_image


def rotate_with_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif.tobytes()}


def convert_to_16_bit(image):
    return Image.fromarray(np.asarray(image).astype(np.uint16) * 257), {}


ENCODINGS = {
    "rgb": ("PNG", lambda image: (image.convert("RGB"), {})),
    "rgba": ("PNG", lambda image: (image.convert("RGBA"), {})),
    "grey and alpha": ("PNG", lambda image: (image.convert("LA"), {})),
    "palette": ("GIF", lambda image: (image.convert("P"), {})),
    "cmyk": ("TIFF", lambda image: (image.convert("CMYK"), {})),
    "16-bit png": ("PNG", convert_to_16_bit),
    "16-bit tiff": ("TIFF", convert_to_16_bit),
    "float": ("TIFF", lambda image: (Image.fromarray(np.asarray(image, np.float32) / 255), {})),
    "rotated png": ("PNG", rotate_with_exif),
    "rotated tiff": ("TIFF", rotate_with_exif),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_convert_image_is_independent_of_mode_and_suffix(tmp_path, encoding):
    names = write_class_directories(tmp_path / "a", *make_images(12, (8, 12)))
    expected = prepare_source(tmp_path, tmp_path / "a")
    file_format, transform = ENCODINGS[encoding]
    for path in (tmp_path / "a" / name for name in names[::2]):
        with Image.open(path) as original:
            image, options = transform(original)
        image.save(path.with_suffix(".JPG"), file_format, **options)
        path.unlink()
    assert get_contents(prepare_source(tmp_path, tmp_path / "a")) == get_contents(expected)


def test_convert_image_crop_keeps_center():
    stripes = np.zeros((40, 120, 3), np.uint8)
    stripes[:, 30:90] = (200, 100, 0)
    assert (
        convert_image(Image.fromarray(stripes), (10, 10, 3), Preprocessing("crop")) == (200, 100, 0)
    ).all()


def test_convert_image_composites_transparency_over_white():
    assert (
        convert_image(Image.new("RGBA", (8, 8), (9, 9, 9, 0)), (8, 8, 1), Preprocessing()) == 255
    ).all()


def test_convert_image_rejects_out_of_range_floats():
    with pytest.raises(ValueError, match="outside 0 to 1"):
        convert_image(Image.new("F", (8, 8), 200.0), (8, 8, 1), Preprocessing())


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_convert_image_matches_cached_pixels(tmp_path, mode):
    names = write_class_directories(tmp_path / "a", *make_images(12, (40, 30, 3)))
    for name in names:
        with Image.open(tmp_path / "a" / name) as original:
            image, options = rotate_with_exif(original.convert(mode))
        image.save(tmp_path / "a" / name, "JPEG", **options)
    dataset = prepare_source(tmp_path, tmp_path / "a", image_size=16)
    for name, cached in zip(dataset.names, dataset.load_images(), strict=True):
        with Image.open(tmp_path / "a" / name) as image:
            assert np.array_equal(
                convert_image(image, (16, 16, len(mode)), dataset.preprocessing), cached
            )


@pytest.mark.parametrize("step", [1, 63, 255])
def test_prepare_dataset_preserves_levels_of_low_range_16_bit_images(tmp_path, step):
    images, labels = make_images(30, (8, 8))
    write_class_directories(tmp_path / "a", images.astype(np.uint16) % 17 * step, labels)
    assert len(np.unique(prepare_source(tmp_path, tmp_path / "a").load_images())) == 17


def test_prepare_dataset_preserves_edges_of_elongated_image(tmp_path):
    images, labels = make_images(30, (32, 160))
    images //= 8
    images[:, :, :16] = 255
    write_class_directories(tmp_path / "a", images, labels)
    assert (
        prepare_source(tmp_path, tmp_path / "a", image_size=32).load_images()[:, :, 0] == 255
    ).all()
