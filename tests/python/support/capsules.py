"""A DLPack producer made with ctypes, for the tensors that no framework will export."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, IS_COPIED = 1, 2
TYPE_CODES = {"int": 0, "uint": 1, "float8_e4m3fn": 10, "float8_e5m2": 12, "float": 2}
TYPE_CODES |= {"bfloat": 4, "complex": 5, "bool": 6}

Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", Deleter))


def _python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, c_char_p, ctypes.c_void_p)
_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, c_char_p)
name_of = _python_api("PyCapsule_GetName", c_char_p, ctypes.py_object)


def contents(capsule):
    """The struct in an unused capsule. It lasts only as long as the capsule."""
    name = name_of(capsule)
    kind = {b"dltensor": Legacy, b"dltensor_versioned": Versioned}[name]
    return kind.from_address(_pointer(capsule, name))


def type_code(dtype):
    return next(code for prefix, code in TYPE_CODES.items() if dtype.startswith(prefix))


def _array(dims):
    return None if dims is None else (c_int64 * len(dims))(*dims)


class Producer:
    """Describes memory that the caller keeps alive: float32 on the CPU, unless `fields` differ."""

    def __init__(self, data, shape, strides=None, *, legacy=False, deleter=True, **fields):
        self.deletions = 0
        self.name = b"dltensor" if legacy else b"dltensor_versioned"
        self.managed = Legacy() if legacy else Versioned(major=1)
        defaults = {"device_type": CPU, "ndim": len(shape or ()), "code": 2, "bits": 32, "lanes": 1}
        self.managed.tensor = DLTensor(
            data=data, shape=_array(shape), strides=_array(strides), **defaults | fields
        )
        if deleter:
            self.managed.deleter = Deleter(self._count_deletion)

    def _count_deletion(self, _):
        self.deletions += 1

    def __dlpack__(self, **_):
        self._capsule = _new(ctypes.addressof(self.managed), self.name, None)
        return self._capsule

    def was_given_back(self):
        """Whether the last capsule was deleted once, or left unused for its own destructor."""
        if name_of(self._capsule) == self.name:
            return self.deletions == 0 and sys.getrefcount(self._capsule) == 2
        return self.deletions == 1

    def __dlpack_device__(self):
        return self.managed.tensor.device_type, self.managed.tensor.device_id
