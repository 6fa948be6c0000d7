import numpy as np
import pytest
import torch

from quantport import QuantportError
from quantport.formats.samples import Slot
from quantport.pytorch.samples import batches, items

DATA = torch.arange(30.0).view(5, 2, 3)
ARRAY = DATA.numpy()
LABELS = np.arange(5)
ONE = (torch.zeros(1, 2, 3),)
TWO = (torch.zeros(1, 2, 3), torch.zeros(1, dtype=torch.int32))


def gathered(samples, examples=ONE):
    slots = [Slot(name, x.shape, x.dtype) for name, x in zip("xk", examples, strict=False)]
    tuples = list(batches(items(samples, [slot.name for slot in slots], "samples"), slots))
    for inputs in tuples:
        assert [(x.shape, x.dtype) for x in inputs] == [(x.shape, x.dtype) for x in examples]
    return [torch.cat(column) for column in zip(*tuples, strict=True)]


@pytest.mark.parametrize(
    "samples",
    [
        DATA,
        DATA[:, None],
        DATA.bfloat16(),
        ARRAY.astype(">f8"),
        np.asfortranarray(ARRAY, np.float16),
        list(DATA),
        DATA.split(2),
        (DATA, LABELS),
        [(x, "label") for x in ARRAY],
        [DATA[:0], DATA],
    ],
)
def test_forms_in_memory(samples):
    assert torch.equal(gathered(samples)[0], DATA)


def test_sparse_tensors_are_read_and_those_without_values_refused():
    assert torch.equal(gathered(DATA.to_sparse())[0], gathered(DATA)[0])
    with pytest.raises(QuantportError, match="meta device"):
        gathered(DATA.to("meta"))


def test_regrouping_fills_the_last_batch():
    (rows,) = gathered(DATA.split(2), (torch.zeros(3, 2, 3),))
    assert torch.equal(rows, DATA[[0, 1, 2, 3, 4, 3]])


@pytest.mark.parametrize("samples", [(DATA, LABELS), list(zip(DATA, range(5), strict=True))])
def test_several_inputs(samples):
    first, second = gathered(samples, TWO)
    assert torch.equal(first, DATA) and second.tolist() == [0, 1, 2, 3, 4]


def test_the_layout_of_the_samples_is_kept():
    images = torch.randn(4, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    (rows,) = gathered(images, (torch.zeros(2, 3, 4, 4),))
    assert rows.stride() == images.stride()


def folder(path):
    path.mkdir()
    (path / "._0.npy").write_bytes(b"macOS metadata")
    for index, sample in enumerate(ARRAY):
        np.save(path / f"{index}.npy", sample)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("données 1.npy", lambda path: np.save(path, ARRAY)),
        ("a.npz", lambda path: np.savez(path, ARRAY, LABELS)),
        ("a.npz", lambda path: np.savez_compressed(path, labels=LABELS, images=ARRAY)),
        ("a.npz", lambda path: np.savez(path, other=-ARRAY, x=ARRAY)),
        ("a.pt", lambda path: torch.save(DATA, path)),
        ("a.pt", lambda path: torch.save([(x, 1) for x in DATA], path)),
        ("a.pt", lambda path: torch.save({"data": DATA, "y": torch.arange(5)}, path)),
        ("clips", folder),
    ],
)
def test_files(tmp_path, name, save):
    save(tmp_path / name)
    assert torch.equal(gathered(tmp_path / name)[0], DATA)


def truncated(path):
    np.save(path, ARRAY)
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npy", lambda path: None, "does not exist"),
        ("a.csv", lambda path: path.touch(), ".npy, .npz or .pt"),
        ("a.npy", lambda path: path.touch(), "empty"),
        ("a.npy", truncated, "truncated"),
        ("a.npy", lambda path: np.save(path, ARRAY[:0]), "empty"),
        ("a.npy", lambda path: np.save(path, ARRAY + np.inf), "non-finite"),
        ("a.npy", lambda path: np.save(path, ARRAY.astype(float) * 1e300), "non-finite"),
        ("a.npy", lambda path: np.save(path, ARRAY.swapaxes(1, 2)), r"\(5, 3, 2\).*\(N, 2, 3\)"),
        ("a.npy", lambda path: np.save(path, ARRAY.astype(np.uint8)), "uint8.*scale"),
        ("a.npy", lambda path: np.save(path, ARRAY.astype(complex)), "real numbers"),
        ("a.npz", lambda path: np.savez(path, train=ARRAY, test=ARRAY), "ambiguous.*train, test"),
        ("a.npz", lambda path: np.savez(path), "empty"),
        ("clips", lambda path: path.mkdir(), "empty"),
    ],
)
def test_bad_files_are_named(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(QuantportError, match=f"{name}.*{message}"):
        gathered(tmp_path / name)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (DATA, "1 of the model's 2 inputs"),
        ((DATA, LABELS[:3]), "5 and 3 samples"),
        ((DATA, LABELS + 0.5), "takes torch.int32"),
    ],
)
def test_inputs_that_do_not_match(samples, message):
    with pytest.raises(QuantportError, match=message):
        gathered(samples, TWO)


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.npy", np.save), ("a.npz", np.savez), ("a.pt", lambda path, x: torch.save(x, path))],
)
def test_nothing_is_unpickled(tmp_path, name, save):
    save(tmp_path / name, np.array([Trap(tmp_path / "ran")]))
    with pytest.raises(QuantportError, match="pickled"):
        gathered(tmp_path / name)
    assert not (tmp_path / "ran").exists()
