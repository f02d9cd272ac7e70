"""What must hold of the parsers on any bytes, and the valid files that mutation starts from.

Nothing here runs a mutated pickle's code: checkpoints are loaded with `weights_only=True`, and a
record is read only up to its graph.
"""

import collections
import contextlib
import io
import pickle
import re
import struct
import warnings
import zipfile
from zlib import crc32

import torch

import fastmove
from fastmove.formats.record.layout import BODY_START, SIGNATURE
from fastmove.formats.record.reader import RecordReader
from fastmove.reading.contents import LoadOptions
from fastmove.tensors.placement import Placement
from fastmove.transfer.media import MemorySource
from fastmove.unpickling.limits import TooLargeError


def objects():
    base = torch.arange(6.0)
    state = collections.OrderedDict(w=base.view(2, 3), t=base[1::2], e=torch.empty(0))
    state._metadata = {"": {"version": 1}}
    parameter = torch.nn.Parameter(base + 1)
    return [
        state,
        {"p": parameter, "u": base.to(torch.uint16), "l": [1.5, None, (2**40, "é", True)]},
        [base, base.long(), torch.Size([2]), torch.device("cpu"), {1}, b"xy", torch.float16],
        [collections.Counter("aab"), bytearray(b"xy"), 1j, torch.device("cpu", 0), {base, "a"}],
        [base, parameter, {1}, torch.device("cpu"), torch.strided],  # a layout is not simple
    ]


def saved(obj, save=torch.save, **keywords):
    file = io.BytesIO()
    save(obj, file, **keywords)
    return file.getvalue()


def legacy_files():
    """With one storage each and a fixed key, where torch puts and sorts by addresses."""
    base = torch.arange(6.0)
    views = collections.OrderedDict(w=base.view(2, 3), t=base[1::2])
    files = [
        saved(obj, _use_new_zipfile_serialization=False)
        for obj in (views, [torch.nn.Parameter(base), torch.Size([2]), 2**40])
    ]
    return [re.sub(rb"X.\0\0\0\d{6,}", b"X\3\0\0\000123", file, flags=re.S) for file in files]


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(records, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"a/{name}"), data, method)
    return file.getvalue()


def with_zip_crcs_repaired(data):
    """Zeros stand for checksums that were not computed, so they match any data."""
    data, at = bytearray(data), 0
    while 0 < (at := data.find(b"PK\1\2", at + 1)) <= len(data) - 20:
        data[at + 16 : at + 20] = bytes(4)
    return bytes(data)


def outcome(load, data):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return load(io.BytesIO(data), "cpu", weights_only=True), None
    except Exception as error:
        return None, error


def described(value, seen):
    """A comparable form of a result, in which sharing shows."""
    if isinstance(value, (torch.Tensor, list, dict)):
        if id(value) in seen:
            return "seen", seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor):
        layout = value.dtype, value.shape, value.stride(), value.storage_offset()
        flags = value.requires_grad, vars(value)
        return type(value), layout, described(flags, seen), described(value.untyped_storage(), seen)
    if isinstance(value, torch.TypedStorage):
        return value.dtype, described(value._untyped_storage, seen)
    if isinstance(value, torch.UntypedStorage):
        return value.tolist(), seen.setdefault(("storage", value.data_ptr()), len(seen))
    if isinstance(value, dict):
        return type(value), described((*value.items(), getattr(value, "__dict__", 0)), seen)
    if isinstance(value, (list, tuple, set)):
        return type(value), [described(item, seen) for item in value]
    # fastmove replaces a device that does not exist here, and torch does not.
    return torch.device if isinstance(value, torch.device) else repr(value)


# Why fastmove may refuse a file that torch loads: the damage is where torch does not look, or
# torch would return memory that it never filled.
_STRICTER = re.compile(
    "its zip64 end record is wrong|of its directory is malformed|it lacks data.pkl or version"
    "|does not unpack|is cut short: record"
    "|its pickle describes a storage wrongly|has no data for one of its storages"
    "|damaged before its data starts|needs a file that was saved with pickle_protocol"
)


def check_file(data):
    """Ours is torch's result, or an error where torch has one too or `_STRICTER` has the reason.
    True if the file loaded."""
    ours, our_error = outcome(fastmove.load, data)
    if isinstance(our_error, TooLargeError):  # torch would allocate all that the file asks for
        return False
    theirs, their_error = outcome(torch.load, data)
    if isinstance(our_error, pickle.UnpicklingError):
        assert their_error or _STRICTER.search(str(our_error)), f"only torch loads it: {our_error}"
        return False
    if "device string" in str(their_error):  # to fastmove it may be a plug-in's, and fall back
        return our_error is None
    if type(our_error) is not type(their_error):
        raise AssertionError(f"fastmove: {our_error!r:.200}, torch: {their_error!r:.200}")
    assert described(ours, {}) == described(theirs, {}), "the results differ"
    return our_error is None


class _StoppingReader(RecordReader):
    def _unpickle(self, graph, own_buffers, options):
        return None


def check_record(data):
    """A record is parsed or gives an UnpicklingError. True if its tensors were built too."""
    with contextlib.suppress(pickle.UnpicklingError):
        reader = _StoppingReader(MemorySource(data, "the record"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reader.load(LoadOptions(Placement("cpu")))
            return True
    return False


def with_header_crc_repaired(data):
    start, end = len(SIGNATURE) + 3, BODY_START - 13
    return data[:end] + struct.pack("<I", crc32(data[start:end])) + data[end + 4 :]


class Targets:
    """Each target is a check and its seeds, and repairs the checksums of what it is given."""

    def __init__(self):
        files = [saved(obj) for obj in objects()]
        self._records = [unzipped(file) for file in files]
        files += [
            saved(objects()[0], fastmove.save),
            zipped(self._records[1], zipfile.ZIP_DEFLATED),
        ]
        self._record = fastmove.pickle.dumps(objects()[0], checksum=False)
        reader = RecordReader(MemorySource(self._record, "the record"))
        self._header = reader.header
        self.all = {
            "zip": (lambda data: check_file(with_zip_crcs_repaired(data)), files),
            "legacy": (check_file, legacy_files()),
            "header": (
                lambda data: check_record(with_header_crc_repaired(data)),
                [self._record, fastmove.pickle.dumps(objects()[1])],
            ),
            "table": (self._check_table, [reader.index.encode()]),
        }
        for number, records in enumerate(self._records):
            self.all[f"graph{number}"] = (
                lambda data, records=records: check_file(zipped({**records, "data.pkl": data})),
                [records["data.pkl"]],
            )

    def _check_table(self, table):
        # Padded with spaces so that the data keeps its alignment.
        table += b" " * ((self._header.table_bytes - len(table)) % 64)
        header = self._header._replace(table_bytes=len(table), table_crc=crc32(table))
        rest = self._record[BODY_START + self._header.table_bytes :]
        return check_record(header.opening() + table + rest)


_WORDS = (
    *(b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"\x8a\x08" + b"\x7f" * 8, b"9" * 19, b"-1"),
    *(b"N", b"\x88", b"\x89", b")", b"]", b"}", b"(", b"K\0", b"h\1", b"[]", b"null", b"0"),
)


def mutated(data, random):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at, other = random.randrange(len(data)), random.randrange(len(data))
        kind = random.randrange(8)
        if kind < 3:
            data[at] ^= 1 << random.randrange(8)
        elif kind < 5:
            word = random.choice(_WORDS)
            data[at : at + random.choice((len(word), 0, 1, 2))] = word
        elif kind < 7:
            data[at : at + random.randrange(4)] = data[other : other + random.randint(1, 12)]
        else:
            del data[at + 1 : at + random.choice((2, 3, len(data)))]
    return bytes(data)
