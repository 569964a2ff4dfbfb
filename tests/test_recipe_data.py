import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_digits

from lightning_spectral.recipes import CIFAR10Data, DigitsData, image_directory
from lightning_spectral.recipes.data import crop_and_flip

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def write_tree(root, per_class=3):
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for name in CLASSES:
            (root / split / name).mkdir(parents=True)
            for index in range(per_class):
                pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index}.{'png' if index else 'jpg'}")
    return root


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    return write_tree(tmp_path / "cifar")


def concatenate_batches(loader):
    return tuple(map(torch.cat, zip(*loader, strict=True)))


def read_test_split(root):
    data = CIFAR10Data(root, batch_size=7)
    data.setup("test")
    return concatenate_batches(data.test_dataloader())


def test_image_tree_matches_torchvision(tree):
    reference = torchvision.datasets.ImageFolder(tree / "test", torchvision.transforms.ToTensor())
    pixels, labels = read_test_split(tree)
    assert torch.equal(pixels, torch.stack([image for image, _ in reference]))
    assert labels.tolist() == reference.targets


def test_torchvision_batch_files_are_read(tmp_path, monkeypatch):
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    rows = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    for number in range(1, 6):
        (directory / f"data_batch_{number}").write_bytes(pickle.dumps({"data": rows[:1], "labels": [0]}))
    (directory / "test_batch").write_bytes(pickle.dumps({"data": rows, "labels": [3, 1, 4, 1]}))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": CLASSES}))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    data = CIFAR10Data(tmp_path, download=True, val_size=2)
    data.prepare_data()
    data.setup("fit")
    assert concatenate_batches(data.train_dataloader())[1].tolist() == [0, 0, 0]
    pixels, labels = read_test_split(tmp_path)
    assert torch.equal(pixels, torch.from_numpy(rows).view(4, 3, 32, 32) / 255)
    assert labels.tolist() == [3, 1, 4, 1]


def test_non_image_files_are_ignored(tree):
    clean = read_test_split(tree)
    for file_name in (
        ".DS_Store",
        "cat/Thumbs.db",
        "cat/._0.jpg",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/x",
        "notes.txt",
    ):
        (tree / "test" / file_name).parent.mkdir(exist_ok=True)
        (tree / "test" / file_name).write_bytes(b"not an image")
    (tree / "test/cat/1.png").rename(tree / "test/cat/1.PNG")
    assert all(map(torch.equal, read_test_split(tree), clean, strict=True))


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [("L", 51, [51] * 3), ("RGBA", (1, 2, 3, 255), [1, 2, 3]), ("P", (1, 2, 3), [1, 2, 3])],
)
def test_other_colour_modes_become_rgb(tree, mode, colour, expected):
    Image.new(mode, (32, 32), colour).save(tree / "test/airplane/1.png")
    assert (read_test_split(tree)[0][1, :, 5, 5] * 255).round().tolist() == expected


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: Image.new("RGB", (31, 32)).save(path), "31x32"),
        (lambda path: Image.new("RGBA", (32, 32)).save(path), "transparent"),
        (lambda path: Image.new("I;16", (32, 32), 999).save(path), "8 bits"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated"),
        (lambda path: path.write_bytes(b""), "cannot identify"),
    ],
)
def test_unusable_image_is_named(tree, corrupt, cause):
    corrupt(tree / "test/cat/1.png")
    with pytest.raises(ValueError, match=rf"cat.1\.png.*{cause}"):
        read_test_split(tree)


def test_invalid_directories_are_named_in_error(tree):
    with pytest.raises(FileNotFoundError, match=r"nowhere is not a directory.*--data\.root"):
        CIFAR10Data(tree / "nowhere")
    with pytest.raises(FileNotFoundError, match="holds neither"):
        CIFAR10Data(tree / "train")
    for image in (tree / "test/dog").iterdir():
        image.unlink()
    with pytest.raises(ValueError, match="dog holds no image"):
        read_test_split(tree)
    (tree / "test/cat").rename(tree / "test/cats")
    with pytest.raises(ValueError, match="train/cat, test/cats"):
        CIFAR10Data(tree)
    shutil.rmtree(tree / "test/cats")
    shutil.rmtree(tree / "train/cat")
    with pytest.raises(ValueError, match="has 9 directories"):
        CIFAR10Data(tree)


def test_cache_skips_decoding_and_is_outside_data_directory(tree, monkeypatch):
    before = sorted(tree.rglob("*"))
    first = read_test_split(tree)
    monkeypatch.setattr(image_directory, "_decode_images", None)
    assert torch.equal(read_test_split(tree)[0], first[0])
    assert sorted(tree.rglob("*")) == before


def test_cache_detects_edit_with_same_size_and_mtime(tree):
    path = tree / "test/airplane/00.bmp"
    Image.new("RGB", (32, 32), "black").save(path)
    assert read_test_split(tree)[0][1].max() == 0
    stat = path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # The file system's clock ticks in milliseconds.
        Image.new("RGB", (32, 32), "white").save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read_test_split(tree)[0][1].min() == 1
    assert len(list((tree.parent / "cache").rglob("*.safetensors"))) == 1


def test_corrupt_or_unwritable_cache_is_ignored(tree, monkeypatch):
    expected = read_test_split(tree)[0]
    (cache,) = (tree.parent / "cache").rglob("*.safetensors")
    cache.write_bytes(cache.read_bytes()[:1000])
    assert torch.equal(read_test_split(tree)[0], expected)
    monkeypatch.setenv("TORCH_HOME", str(cache))
    assert torch.equal(read_test_split(tree)[0], expected)


def test_split_is_seeded_and_loses_no_image(tree):
    def split(**arguments):
        data = CIFAR10Data(tree, **arguments)
        data.setup("fit")
        loaders = data.train_dataloader(), data.val_dataloader()
        return [{image.numpy().tobytes() for images, _ in loader for image in images} for loader in loaders]

    all_images, no_images = split(val_size=0)
    train, val = split(val_size=8)
    assert (len(all_images), len(no_images), len(val)) == (30, 0, 8)
    assert train == all_images - val
    assert split(val_size=8, augment=True)[1] == val != split(val_size=8, split_seed=1)[1]
    with pytest.raises(ValueError, match="val_size=30 leaves none"):
        split(val_size=30)


def test_augmentation_gives_exactly_all_shifts_and_flips():
    image = torch.randint(1, 256, (3, 6, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    padded = torch.nn.functional.pad(image, [4] * 4)
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(9) for left in range(9)]
    expected = {view.numpy().tobytes() for crop in crops for view in (crop, crop.flip(-1))}
    augmented = crop_and_flip(image.expand(3000, -1, -1, -1), torch.Generator().manual_seed(0))
    assert {view.numpy().tobytes() for view in augmented} == expected


def test_augmentation_varies_and_preserves_global_rng_state(tree):
    data = CIFAR10Data(tree, val_size=0, augment=True)
    data.setup("fit")
    state = torch.get_rng_state()
    first, second = (data.splits["train"].__getitems__([0, 1, 2])[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_digits_cover_whole_set_once():
    data = DigitsData()
    data.setup()
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    pixels, labels = concatenate_batches(batch for loader in loaders for batch in loader)
    digits = load_digits()
    actual = zip(labels.tolist(), (pixels.flatten(1) * 16).tolist(), strict=True)
    assert sorted(actual) == sorted(zip(digits.target.tolist(), digits.data.tolist(), strict=True))
    assert (pixels.shape[1:], pixels.max()) == ((1, 8, 8), 1)
